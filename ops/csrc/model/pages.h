// The layout of the paged cache, and of the rows that `attention` is given.
//
// Attention reads a head's history in blocks of 16 positions: keys as `[head_dim][16]`, so that
// a lane scores one key, and values as `[16][head_dim]`, so that a lane sums one channel. A page
// is a run of such blocks if its size allows. Other pages are gathered into blocks when read.
#pragma once

#include "runtime.h"

constexpr int kBlock = kSumParts;

inline Range rows_of(const Batch& batch, int64_t sequence) {
  return {batch.row_starts[sequence], batch.row_starts[sequence + 1]};
}

// A row reads the positions below its fork from the cache, and the others from its path.
inline int64_t fork_of(const Batch& batch, int64_t row) {
  return batch.forks ? batch.forks[row] : batch.positions[row] + int64_t{1};
}

inline const int32_t* path_of(const Batch& batch, int64_t row) {
  return batch.paths + row * batch.path_width;
}

// The rows before the sequence's first side row.
inline Range cached_rows_of(const Batch& batch, int64_t sequence) {
  const Range rows = rows_of(batch, sequence);
  int64_t end = rows.end;
  while (end > rows.begin && fork_of(batch, end - 1) <= batch.positions[end - 1]) --end;
  return {rows.begin, end};
}

inline const int32_t* pages_of(const Batch& batch, int64_t sequence) {
  return batch.page_table + sequence * batch.table_stride;
}

// Heads are numbered across a row of `qkv`: queries, then keys, then values.
inline float* head_at(const AttentionCall& call, int64_t row, int64_t number) {
  const Spec& spec = call.spec;
  return call.qkv + (row * (spec.heads + 2 * spec.kv_heads) + number) * spec.head_dim;
}
inline float* key_at(const AttentionCall& call, int64_t row, int64_t kv_head) {
  return head_at(call, row, call.spec.heads + kv_head);
}
inline float* value_at(const AttentionCall& call, int64_t row, int64_t kv_head) {
  return key_at(call, row, call.spec.kv_heads + kv_head);
}

inline Range keys_seen_by(const AttentionCall& call, int64_t sequence, int64_t row) {
  const Spec& spec = call.spec;
  const int64_t position = call.batch.positions[row];
  const int64_t later_rows = rows_of(call.batch, sequence).end - 1 - row;
  return {std::max(spec.first_key, position - spec.behind),
          position + 1 + std::min(spec.ahead, later_rows)};
}

template <class T>
struct Block {
  const T *keys, *values;
};

// One KV head of one sequence.
template <class T>
class History {
 public:
  History(const AttentionCall& call, int64_t sequence, int64_t kv_head)
      : pages_(call.pages),
        table_(pages_of(call.batch, sequence)),
        keys_(static_cast<T*>(pages_.keys) + kv_head * pages_.head_stride),
        values_(static_cast<T*>(pages_.values) + kv_head * pages_.head_stride),
        head_dim_(call.spec.head_dim),
        key_stride_(pages_.page_size % kBlock ? pages_.page_size : kBlock) {}

  // The distance between two values in a block: whole vectors, so perhaps above `head_dim`.
  int64_t value_stride() const { return round_up(head_dim_, kLanes); }

  void write(int64_t position, const float* key, const float* value) const {
    const Slot slot = find(position);
    for (int64_t d = 0; d < head_dim_; ++d) narrow(key[d], slot.key[d * key_stride_]);
    for (int64_t d = 0; d < head_dim_; ++d) narrow(value[d], slot.value[d]);
  }

  // Lists the blocks that hold `positions`. Slots outside that range may hold anything.
  void list_blocks(Range positions, Block<T>* out) const {
    static thread_local Scratch scratch;
    const Range blocks = {positions.begin / kBlock, ceil_div(positions.end, kBlock)};
    const int64_t size = kBlock * value_stride();
    const bool in_place = key_stride_ == kBlock && value_stride() == head_dim_;
    T* copies = in_place ? nullptr : scratch.get<T>(2 * size * blocks.size());
    for (int64_t b = blocks.begin; b < blocks.end; ++b) {
      if (in_place) {
        const Slot slot = find(b * kBlock);
        *out++ = {slot.key, slot.value};
      } else {
        gather(positions.overlap({b * kBlock, (b + 1) * kBlock}), copies, copies + size);
        *out++ = {copies, copies + size};
        copies += 2 * size;
      }
    }
  }

 private:
  struct Slot {
    T *key, *value;
  };

  Slot find(int64_t position) const {
    const int64_t page = table_[position / pages_.page_size] * pages_.page_stride;
    const int64_t slot = position % pages_.page_size, lane = slot % key_stride_;
    return {keys_ + page + (slot - lane) * head_dim_ + lane, values_ + page + slot * head_dim_};
  }

  void gather(Range positions, T* keys, T* values) const {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const Slot slot = find(position);
      const int64_t lane = position % kBlock;
      for (int64_t d = 0; d < head_dim_; ++d) keys[d * kBlock + lane] = slot.key[d * key_stride_];
      std::copy_n(slot.value, head_dim_, values + lane * value_stride());
    }
  }

  const Pages& pages_;
  const int32_t* table_;
  T *keys_, *values_;
  int64_t head_dim_, key_stride_;
};
