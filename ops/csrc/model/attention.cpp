// `Backend.attention`: checks the batch, caches its keys and values, and shares out the queries.
#include "attend.h"
#include "kernels.h"

namespace {

// Whether a side row's path holds rows of `side`, one at each position from its fork to its own.
bool has_whole_path(const Batch& batch, int64_t row, Range side) {
  const int64_t fork = fork_of(batch, row), last = batch.positions[row] - fork;
  if (fork < 0 || last < 0 || last >= batch.path_width) return false;
  const int32_t* path = path_of(batch, row);
  for (int64_t i = 0; i < last; ++i) {
    if (path[i] < side.begin || path[i] >= side.end) return false;
    if (batch.positions[path[i]] != fork + i) return false;
  }
  return path[last] == row;
}

Fault check_sequence(const AttentionCall& call, int64_t sequence) {
  const Batch& batch = call.batch;
  const Range rows = rows_of(batch, sequence);
  if (rows.begin < 0 || rows.size() < 0 || rows.end > batch.rows) return kRowStarts;
  if (rows.empty()) return kNone;
  const Range chain = cached_rows_of(batch, sequence);
  int64_t cached = 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t position = batch.positions[row], fork = fork_of(batch, row);
    if (position < 0) return kPositions;
    if (position < call.spec.first_key) return kBeforeFirstKey;
    if (row < chain.end) {
      if (row > rows.begin && position != cached) return kPositions;
      if (fork != position + 1) return kBranches;
    } else if (!has_whole_path(batch, row, {chain.end, rows.end})) {
      return kBranches;
    } else if (!chain.empty() && fork > cached) {
      return kBranches;
    }
    if (position >= call.spec.max_positions) return kPastRotary;
    cached = std::max(cached, fork);
  }
  if (batch.forks && call.spec.ahead) return kSideRowsNotCausal;
  const int64_t used = ceil_div(cached, call.pages.page_size);
  if (used > batch.table_width) return kPastTable;
  const int32_t* table = pages_of(batch, sequence);
  const auto is_bad = [&](int32_t page) { return page < 0 || page >= call.pages.count; };
  return std::any_of(table, table + used, is_bad) ? kPageNumber : kNone;
}

// Some of the queries that read one KV head of one sequence, numbered by row and then by head.
struct Task {
  int64_t sequence, kv_head;
  Range queries;
  bool is_whole;  // It has them all, so no other task reads the keys that this pass adds.
};

Range heads_of(const Spec& spec, int64_t kv_head) {
  return {spec.first_head[kv_head], spec.first_head[kv_head + 1]};
}

void list_tasks(const AttentionCall& call, std::vector<Task>& tasks) {
  tasks.clear();
  for (int64_t sequence = 0; sequence < call.batch.sequences; ++sequence) {
    for (int64_t kv_head = 0; kv_head < call.spec.kv_heads; ++kv_head) {
      const int64_t rows = rows_of(call.batch, sequence).size();
      if (call.spec.only_caches) {
        if (rows) tasks.push_back({sequence, kv_head, {0, 0}, true});
        continue;
      }
      const EvenSplit groups({0, rows * heads_of(call.spec, kv_head).size()}, kGroupQueries);
      // The last queries see the most keys, and long tasks are best started first.
      for (int64_t g = groups.count() - 1; g >= 0; --g) {
        tasks.push_back({sequence, kv_head, groups[g], groups.count() == 1});
      }
    }
  }
}

void norm_and_rotate(const AttentionCall& call, int64_t row, float* head, const Norm& norm,
                     float scale) {
  const int64_t size = call.spec.head_dim, half = size / 2;
  const float *cosines = call.spec.rotary + call.batch.positions[row] * size;
  const float* sines = cosines + half;
  if (norm.weight) apply_norm(norm, head, head);
  for (int64_t d = 0; d < half; d += kLanes) {
    const int64_t left = half - d;
    const Floats low = load_some(head + d, left), high = load_some(head + half + d, left);
    const Floats cosine = load_some(cosines + d, left), sine = load_some(sines + d, left);
    store_some(head + d, (low * cosine - high * sine) * scale, left);
    store_some(head + half + d, (high * cosine + low * sine) * scale, left);
  }
}

// Gives a side row's key or value the precision that it would have in the cache.
template <class T>
void round_as_cached(float* head, int64_t size) {
  for (int64_t d = 0; d < size; d += kLanes) {
    T cached[kLanes] = {};
    const int64_t count = std::min<int64_t>(kLanes, size - d);
    for (int64_t i = 0; i < count; ++i) narrow(head[d + i], cached[i]);
    store_some(head + d, load(cached), count);
  }
}

template <class T>
void cache_rows(const AttentionCall& call, int64_t sequence, int64_t kv_head) {
  const Spec& spec = call.spec;
  const History<T> history(call, sequence, kv_head);
  const Range rows = rows_of(call.batch, sequence), cached = cached_rows_of(call.batch, sequence);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float *key = key_at(call, row, kv_head), *value = value_at(call, row, kv_head);
    norm_and_rotate(call, row, key, spec.k_norm, 1.0f);
    if (row < cached.end) {
      history.write(call.batch.positions[row], key, value);
    } else {
      round_as_cached<T>(key, spec.head_dim), round_as_cached<T>(value, spec.head_dim);
    }
  }
}

template <class T>
void attend(const AttentionCall& call, const Task& task) {
  const Spec& spec = call.spec;
  const Range heads = heads_of(spec, task.kv_head);
  Query queries[kGroupQueries];
  for (int64_t q = task.queries.begin; q < task.queries.end; ++q) {
    const int64_t row = call.batch.row_starts[task.sequence] + q / heads.size();
    const int64_t head = heads.begin + q % heads.size();
    norm_and_rotate(call, row, head_at(call, row, head), spec.q_norm, spec.scale);
    float* out = call.out + (row * spec.heads + head) * spec.head_dim;
    const Range keys = keys_seen_by(call, task.sequence, row);
    Query& query = queries[q - task.queries.begin];
    query = {head_at(call, row, head), out, keys, keys.end, nullptr};
    if (const int64_t fork = fork_of(call.batch, row); fork <= call.batch.positions[row]) {
      query.fork = std::max(fork, keys.begin);
      query.path = path_of(call.batch, row) + (query.fork - fork);
    }
  }
  const History<T> history(call, task.sequence, task.kv_head);
  const SideRows side{key_at(call, 0, task.kv_head), value_at(call, 0, task.kv_head),
                      (spec.heads + 2 * spec.kv_heads) * spec.head_dim};
  Group<T>(history, side, queries, task.queries.size(), spec.head_dim).attend();
}

template <class T>
void run(const AttentionCall& call, const std::vector<Task>& tasks, const Team& team) {
  int64_t shared_heads = 0;
  for (const Task& task : tasks) {
    if (task.is_whole || task.queries.begin > 0) continue;
    if (shared_heads++ % team.size == team.index) cache_rows<T>(call, task.sequence, task.kv_head);
  }
  if (shared_heads) team.wait();
  team.claim(tasks.size(), 1, [&](Range claimed) {
    for (int64_t t = claimed.begin; t < claimed.end; ++t) {
      if (tasks[t].is_whole) cache_rows<T>(call, tasks[t].sequence, tasks[t].kv_head);
      if (!call.spec.only_caches) attend<T>(call, tasks[t]);
    }
  });
}

}  // namespace

Fault check_attention(const AttentionCall& call) {
  if (call.batch.row_starts[0] != 0) return kRowStarts;
  for (int64_t sequence = 0; sequence < call.batch.sequences; ++sequence) {
    if (const Fault fault = check_sequence(call, sequence)) return fault;
  }
  return kNone;
}

void run_attention(const AttentionCall& call, const Team& team) {
  static thread_local std::vector<Task> tasks;
  list_tasks(call, tasks);
  with_float_type(call.pages.dtype, [&](auto type) { run<decltype(type)>(call, tasks, team); });
  if (team.index > 0) return;
  // Rows without an output go on through the model, where leftover subnormals would be slow.
  const Batch& batch = call.batch;
  const int64_t width = call.spec.heads * call.spec.head_dim;
  const int64_t written = call.spec.only_caches ? 0 : batch.row_starts[batch.sequences];
  std::fill(call.out + written * width, call.out + batch.rows * width, 0);
}
