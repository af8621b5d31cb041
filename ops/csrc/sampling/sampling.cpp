// The entry points that `ops/sampling/cpu.py` calls: one for each method of `SamplingKernels`.

#include "round.h"

namespace {

// What every call has. Python packs it as seven 64-bit words.
struct Call {
  Logits logits;
  const Entry* entries;
  int64_t count, max_threads;

  // Waking threads costs more than a little work does.
  int threads() const { return logits.vocab * count < 8192 ? 1 : max_threads; }

  // Calls `body(index, distribution)` for each entry's first row, which may be bad.
  template <class Body>
  void for_first_rows(Body body) const {
    parallel_for(count, threads(), [&](int64_t i) {
      Distribution p(logits, entries[i].first_row, entries[i].filters);
      p.prepare(Need::kTotal);
      body(i, p);
    });
  }
};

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

SPECSTEP_EXPORT void sampling_draw(const void* packed, const uint64_t* key, const int64_t* earlier,
                                   int64_t step, int64_t entry_stride, int64_t step_stride,
                                   int64_t* tokens, float* confidence) {
  const auto call = read<Call>(packed);
  call.for_first_rows([&](int64_t i, const Distribution& p) {
    const Entry& entry = call.entries[i];
    const Purpose purpose = entry.rule == kCoupled ? kCoupledNoise : kDraftNoise;
    const Noise noise(entry, *key, purpose, step, earlier + i * entry_stride, step_stride);
    const bool good = p.row().is_good();
    tokens[i] = !good ? 0 : entry.rule == kGreedy ? p.row().argmax() : draw(p, noise);
    confidence[i] = good ? 1 / p.total() : 0;
  });
}

SPECSTEP_EXPORT void sampling_verify(const void* packed, const uint64_t* key, const int64_t* drafts,
                                     Dtype draft_dtype, int64_t max_drafts, int32_t* out) {
  const auto call = read<Call>(packed);
  // Threads share out the requests, or each request's rows when the requests are too few.
  const int threads = call.threads();
  const bool by_row = 2 * call.count <= threads;
  parallel_for(call.count, by_row ? 1 : threads, [&](int64_t i) {
    Round(call.logits, call.entries[i], *key, drafts, draft_dtype, by_row ? threads : 1)
        .run(out + i * (3 + max_drafts), max_drafts);
  });
}

SPECSTEP_EXPORT void sampling_probs(const void* packed, float* out) {
  const auto call = read<Call>(packed);
  const int64_t vocab = call.logits.vocab;
  call.for_first_rows([&](int64_t i, const Distribution& p) {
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

SPECSTEP_EXPORT void sampling_logprobs(const void* packed, const int64_t* tokens, int64_t n,
                                       int32_t* token_ids, float* logprobs, int32_t* ranks) {
  const auto call = read<Call>(packed);
  call.for_first_rows([&](int64_t i, const Distribution& p) {
    int32_t* ids = token_ids + i * (1 + n);
    float* values = logprobs + i * (1 + n);
    ranks[i] = 0;
    std::fill_n(ids, 1 + n, 0);
    std::fill_n(values, 1 + n, -kInfinity);
    if (!p.row().is_good() || tokens[i] < 0 || tokens[i] >= call.logits.vocab) return;
    ranks[i] = rank_of(p.row(), tokens[i]);
    ids[0] = tokens[i];
    list_first(p.row(), n, ids + 1);
    for (int64_t j = 0; j <= n; ++j) values[j] = p.logprob(ids[j]);
  });
}
