// The entry points that `ops/sampling/cpu.py` calls: one for each method of `SamplingKernels`.

#include "round.h"

namespace {

// Waking threads costs more than a little work does.
int threads_for(const SamplingCall& rows) {
  return rows.logits.vocab * rows.count < 8192 ? 1 : rows.max_threads;
}

// Calls `body(index, distribution)` for each entry's first row, which may be bad.
template <class Body>
void for_first_rows(const SamplingCall& rows, Body body) {
  const KernelTimer timer;
  parallel_for(rows.count, threads_for(rows), [&](int64_t i) {
    Distribution p(rows.logits, rows.entries[i].first_row, rows.entries[i].filters);
    p.prepare(Need::kTotal);
    body(i, p);
  });
}

// The place of `token` in the row's order, from 1.
int32_t rank_of(const Row& row, int64_t token) {
  const Cut cut = {row[token], int32_t(token)};
  const float floor = std::max(cut.value, kLowest);
  Sum count;
  row.for_groups(floor, [&](int64_t first, const float* logits) {
    count.add<kGroupSize>([&](int i) {
      const Floats x = load(logits + i);
      return cut.drop_ties(x >= floor ? splat(1) : Floats{}, x, first + i);
    });
  });
  int32_t rank = count.total();
  if (cut.value < kLowest) {
    for (int64_t earlier = 0; earlier <= token; ++earlier) rank += row[earlier] < kLowest;
  }
  return rank;
}

// Writes the first `n` tokens in the row's order.
void list_first(const Row& row, int64_t n, int32_t* out) {
  if (n == 0) return;
  const Cut cut = top_k_cut(row, n);
  std::vector<std::pair<float, int32_t>> found;
  row.for_groups(cut.value, [&](int64_t first, const float* logits) {
    for (int i = 0; i < kGroupSize; ++i) {
      if (cut.keeps(logits[i], first + i)) found.emplace_back(-logits[i], first + i);
    }
  });
  std::sort(found.begin(), found.end());
  for (int32_t token = 0; int64_t(found.size()) < n; ++token) {
    if (row[token] < kLowest) found.emplace_back(kInfinity, token);
  }
  for (int64_t i = 0; i < n; ++i) out[i] = found[i].second;
}

}  // namespace

SPECSTEP_EXPORT int64_t native_nanoseconds() { return KernelTimer::total_nanoseconds; }

SPECSTEP_EXPORT void sampling_draw(const SamplingCall* rows, const DrawCall* call) {
  for_first_rows(*rows, [&](int64_t i, const Distribution& p) {
    const Entry& entry = rows->entries[i];
    const Purpose purpose = entry.rule == kCoupled ? kCoupledNoise : kDraftNoise;
    const int64_t* earlier = call->earlier + i * call->entry_stride;
    const Noise noise(entry, *call->key, purpose, call->step, earlier, call->step_stride);
    const bool good = p.row().is_good();
    call->tokens[i] = !good ? 0 : entry.rule == kGreedy ? p.row().argmax() : draw(p, noise);
    call->confidence[i] = good ? 1 / p.total() : 0;
  });
}

SPECSTEP_EXPORT void sampling_verify(const SamplingCall* rows, const VerifyCall* call) {
  const KernelTimer timer;
  // Threads share out the requests, or each request's rows when the requests are too few.
  const int threads = threads_for(*rows);
  const bool by_row = 2 * rows->count <= threads;
  parallel_for(rows->count, by_row ? 1 : threads, [&](int64_t i) {
    Round(rows->logits, rows->entries[i], *call->key, call->drafts, call->draft_dtype,
          by_row ? threads : 1)
        .run(call->out + i * (3 + call->max_drafts), call->max_drafts);
  });
}

SPECSTEP_EXPORT void sampling_probs(const SamplingCall* rows, float* out) {
  const int64_t vocab = rows->logits.vocab;
  for_first_rows(*rows, [&](int64_t i, const Distribution& p) {
    float* probs = out + i * vocab;
    std::fill_n(probs, vocab, 0);
    if (!p.row().is_good()) return;
    const float total = p.total();
    p.row().for_groups(p.floor(), [&](int64_t first, const float*) {
      float weights[kGroupSize];
      p.group_weights(first, weights);
      for (int j = 0; j < kGroupSize && first + j < vocab; j += kLanes) {
        store_some(probs + first + j, load(weights + j) / total, vocab - first - j);
      }
    });
  });
}

SPECSTEP_EXPORT void sampling_logprobs(const SamplingCall* rows, const LogprobsCall* call) {
  for_first_rows(*rows, [&](int64_t i, const Distribution& p) {
    const int64_t n = call->n, token = call->tokens[i];
    int32_t* ids = call->token_ids + i * (1 + n);
    float* values = call->logprobs + i * (1 + n);
    call->ranks[i] = 0;
    std::fill_n(ids, 1 + n, 0);
    std::fill_n(values, 1 + n, -kInfinity);
    if (!p.row().is_good() || token < 0 || token >= rows->logits.vocab) return;
    call->ranks[i] = rank_of(p.row(), token);
    ids[0] = token;
    list_first(p.row(), n, ids + 1);
    for (int64_t j = 0; j <= n; ++j) values[j] = p.logprob(ids[j]);
  });
}
