// Loops that find this machine's limits, and the running total of time in the kernels.
#include "runtime.h"

namespace {

constexpr int64_t kPrefetchBytes = 8192;

// Keeps a result from being optimised away.
void keep(Floats value) { asm volatile("" : : "m"(value)); }

}  // namespace

SPECSTEP_EXPORT bool fuses_multiply_add() { return kFusedMadd; }

SPECSTEP_EXPORT int64_t native_nanoseconds() { return KernelTimer::total_nanoseconds; }

SPECSTEP_EXPORT int64_t read_memory(const char* data, int64_t bytes, int64_t streams,
                                    int64_t threads) {
  const int64_t ahead = kPrefetchBytes / streams;
  // Streams start at different places within a page, as a packed matrix's planes do.
  const int64_t length = (bytes / (threads * streams) / 4096 - 1) * 4096 + 512;
#pragma omp parallel for num_threads(threads)
  for (int64_t share = 0; share < threads; ++share) {
    const char* start = data + share * streams * length;
    Words seen = {};
    for (int64_t offset = 0; offset < length; offset += kCacheLine) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        const char* line = start + stream * length + offset;
        prefetch(line + ahead);
        UNROLL for (int i = 0; i < kCacheLine; i += sizeof seen) seen |= read<Words>(line + i);
      }
    }
    keep(Floats(seen));
  }
  return length * streams * threads;
}

SPECSTEP_EXPORT int64_t multiply_and_add(int64_t rounds, int64_t threads) {
  constexpr int kChains = 12;
#pragma omp parallel for num_threads(threads)
  for (int64_t share = 0; share < threads; ++share) {
    const Floats factor = splat(1.0f / (threads + 1));
    Floats sums[kChains], total = {};
    UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(i);
    for (int64_t round = 0; round < rounds; ++round) {
      UNROLL for (int i = 0; i < kChains; ++i) sums[i] = madd(sums[i], factor, factor);
    }
    UNROLL for (int i = 0; i < kChains; ++i) total += sums[i];
    keep(total);
  }
  return 2 * kLanes * kChains * rounds * threads;
}
