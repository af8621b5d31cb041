// Attention for a group of queries that read one KV head: scores, softmax, weighted values.
#pragma once

#include "pages.h"

// A group's queries share each read of the cache.
constexpr int kGroupQueries = 48;
// A register tile is this many queries by this many vectors of keys, or of channels.
constexpr int kTileQueries = 6, kTileVectors = kRegisters / 8;
// Blocks are taken a span at a time, while the next span's are prefetched as parallel streams.
constexpr int kSpanBlocks = 4, kSpan = kSpanBlocks * kBlock;

struct Query {
  const float* channels;  // Rotated and scaled.
  float* out;
  Range keys;
  // The keys from `fork` on are not the cache's, but those of the side rows that `path` lists.
  int64_t fork;
  const int32_t* path;
};

// One KV head's keys and values in the rows of the pass, rounded as the cache would round them.
struct SideRows {
  const float *keys, *values;
  int64_t stride;
};

// Scores queries against the keys of side rows, several at once to hide each sum's latency. A sum
// goes in the order of a lane of `Product`, so that the bits are those of a cached key.
class SideScorer {
  static constexpr int kPairs = 6;

 public:
  explicit SideScorer(int64_t head_dim) : head_dim_(head_dim) {}

  // `*score` is written by the next `finish` at the latest.
  void add(const float* query, const float* key, float* score) {
    pairs_[count_++] = {query, key, score};
    if (count_ == kPairs) finish();
  }

  void finish() {
    if (!count_) return;
    std::fill(pairs_ + count_, pairs_ + kPairs, pairs_[0]);
    Floats sums[kPairs] = {};
    for (int64_t d = 0; d < head_dim_; ++d) {
      UNROLL for (int i = 0; i < kPairs; ++i) {
        add_product(sums[i], splat(pairs_[i].key[d]), splat(pairs_[i].query[d]));
      }
    }
    UNROLL for (int i = 0; i < kPairs; ++i) *pairs_[i].score = sums[i][0];
    count_ = 0;
  }

 private:
  struct Pair {
    const float *query, *key;
    float* score;
  };

  Pair pairs_[kPairs];
  int64_t head_dim_, count_ = 0;
};

struct Prefetcher {
  const char* streams[kSpanBlocks];
  int64_t bytes = 0, done = 0;
  // Spreads the fetches over all of a span's arithmetic. Bunched together, they would stall it.
  int64_t stride = kCacheLine;

  // Fetches a line of each stream, and returns the new `done`.
  INLINE int64_t fetch(int64_t offset) const {
    if (offset >= bytes) return offset;
    UNROLL for (const char* stream : streams) prefetch(stream + offset);
    return offset + stride;
  }
};

// `sums[q][v] += left[q][i] * right[v][i]`, for each `i` of `terms` in turn.
template <class T>
struct Product {
  const float* left;
  int64_t left_stride;
  const T* right[kTileVectors];
  int64_t right_stride;
  float* sums;
  int64_t sums_stride;
  bool from_zero;

  // Runs the queries of `queries`, at most `kTileQueries`.
  void run(Range queries, Range terms, Prefetcher& ahead) const {
    if (terms.empty()) return;
    with_constant<kTileQueries>(queries.size(),
                                [&](auto size) { run<size()>(queries.begin, terms, ahead); });
  }

  template <int Queries>
  __attribute__((noinline)) void run(int64_t first, Range terms, Prefetcher& ahead) const {
    int64_t done = ahead.done;
    Floats tile[Queries][kTileVectors];
    float* out = sums + first * sums_stride;
    const float* factors = left + first * left_stride;
    const float* in = out;
    UNROLL for (int q = 0; q < Queries; ++q, in = opaque(in + sums_stride)) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        tile[q][v] = from_zero ? Floats{} : load(in + v * kLanes);
      }
    }
    int64_t i = terms.begin;
    do {
      done = opaque(&ahead)->fetch(done);  // Its pointers would crowd the registers.
      Floats vectors[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) vectors[v] = load(right[v] + i * right_stride);
      UNROLL for (int q = 0; q < Queries; ++q) {
        const Floats factor = splat(factors[q * left_stride + i]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) add_product(tile[q][v], vectors[v], factor);
      }
    } while (++i < terms.end);
    const int64_t stride = sums_stride;
    UNROLL for (int q = 0; q < Queries; ++q, out = opaque(out + stride)) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) store(out + v * kLanes, tile[q][v]);
    }
    ahead.done = done;
  }
};

// Replaces the scores of `keys` with their unnormalised weights, and returns the total.
inline float exponentiate(float* scores, Range keys) {
  const int64_t begin = keys.begin / kBlock * kBlock, end = round_up(keys.end, kBlock);
  // Whatever stale slots scored, these add exactly nothing.
  std::fill(scores + begin, scores + keys.begin, -INFINITY);
  std::fill(scores + keys.end, scores + end, -INFINITY);
  Floats peaks = splat(-INFINITY);
  for (int64_t i = begin; i < end; i += kLanes) peaks = kLarger(load(scores + i), peaks);
  const float peak = reduce(peaks, kLarger);
  return ordered_sum(begin, end, [&](int64_t i) INLINE_LAMBDA {
    const Floats weights = exponential(load(scores + i) - peak);
    store(scores + i, weights);
    return weights;
  });
}

template <class T>
class Group {
  static constexpr int kTileWidth = kTileVectors * kLanes;

 public:
  Group(const History<T>& history, SideRows side, const Query* queries, int64_t count,
        int64_t head_dim)
      : side_(side),
        queries_(queries),
        count_(count),
        head_dim_(head_dim),
        value_stride_(history.value_stride()),
        width_(round_up(head_dim, kTileWidth)),
        tiles_({0, count}, kTileQueries) {
    static thread_local Scratch floats, blocks;
    Range cached = {queries[0].keys.begin, 0};
    int64_t end = 0;
    for (const Query* query = queries; query < queries + count; ++query) {
      cached.begin = std::min(cached.begin, query->keys.begin);
      if (query->fork > query->keys.begin) cached.end = std::max(cached.end, query->fork);
      end = std::max(end, query->keys.end);
    }
    origin_ = cached.begin / kBlock * kBlock;
    block_count_ = cached.empty() ? 0 : ceil_div(cached.end - origin_, kBlock);
    score_stride_ = round_up(end - origin_, kSpan) + kBlock;
    blocks_ = blocks.get<Block<T>>(block_count_);
    if (block_count_) history.list_blocks(cached, blocks_);
    for (int64_t t = 0; t < tiles_.count(); ++t) reaches_[t] = find_reach(tiles_[t]);
    channels_ = floats.get<float>(count * (2 * width_ + score_stride_));
    sums_ = channels_ + count * width_;
    scores_ = sums_ + count * width_;
  }

  void attend() {
    for (int64_t q = 0; q < count_; ++q) {
      std::copy_n(queries_[q].channels, head_dim_, channels_ + q * width_);
    }
    for (int64_t first = 0; first < block_count_; first += kSpanBlocks) score_span(first);
    score_side_keys();
    float totals[kGroupQueries];
    for (int64_t q = 0; q < count_; ++q) {
      totals[q] = exponentiate(scores_ + q * score_stride_, keys_of(q));
    }
    std::fill_n(sums_, count_ * width_, 0.0f);
    for (int64_t b = 0; b < block_count_; ++b) {
      if (b % kSpanBlocks == 0) aim_prefetcher(b + kSpanBlocks, &Block<T>::values);
      add_values(b);
    }
    for (int64_t q = 0; q < count_; ++q) {
      const Query& query = queries_[q];
      const float* weights = side_scores(q);
      for (int64_t d = 0; d < head_dim_; d += kLanes) {
        Floats sum = load(sums_ + q * width_ + d);
        for (int64_t i = 0; i < query.keys.end - query.fork; ++i) {
          const float* value = side_.values + query.path[i] * side_.stride;
          add_product(sum, load_some(value + d, head_dim_ - d), splat(weights[i]));
        }
        store_some(query.out + d, sum / totals[q], head_dim_ - d);
      }
    }
  }

 private:
  // The cached keys that some query of a tile sees, and those that all of them see.
  struct Reach {
    Range some, all;
  };

  // From here on, positions count from the first block.
  Range keys_of(int64_t q) const {
    return {queries_[q].keys.begin - origin_, queries_[q].keys.end - origin_};
  }

  Range cached_keys_of(int64_t q) const { return {keys_of(q).begin, queries_[q].fork - origin_}; }

  Reach find_reach(Range tile) const {
    Range some = cached_keys_of(tile.begin), all = some;
    for (int64_t q = tile.begin + 1; q < tile.end; ++q) {
      const Range keys = cached_keys_of(q);
      some = {std::min(some.begin, keys.begin), std::max(some.end, keys.end)};
      all = {std::max(all.begin, keys.begin), std::min(all.end, keys.end)};
    }
    return {some, {all.begin, std::max(all.begin, all.end)}};
  }

  float* side_scores(int64_t q) const {
    return scores_ + q * score_stride_ + cached_keys_of(q).end;
  }

  void score_side_keys() {
    SideScorer scorer(head_dim_);
    for (int64_t q = 0; q < count_; ++q) {
      const Query& query = queries_[q];
      for (int64_t i = 0; i < query.keys.end - query.fork; ++i) {
        scorer.add(query.channels, side_.keys + query.path[i] * side_.stride, side_scores(q) + i);
      }
    }
    scorer.finish();
  }

  // Past the end the last block stands in, and its scores are never read.
  const Block<T>& block(int64_t b) const { return blocks_[std::min(b, block_count_ - 1)]; }

  void aim_prefetcher(int64_t first, const T* Block<T>::*side) {
    for (int i = 0; i < kSpanBlocks; ++i) {
      ahead_.streams[i] = reinterpret_cast<const char*>(block(first + i).*side);
    }
    ahead_.bytes = first < block_count_ ? kBlock * head_dim_ * sizeof(T) : 0;
    ahead_.done = 0;
    const int64_t terms = tiles_.count() * head_dim_ * kSpan / kTileWidth;
    ahead_.stride = std::clamp<int64_t>(ceil_div(ahead_.bytes, terms), kCacheLine / 4, kCacheLine);
  }

  void score_span(int64_t first) {
    if (first + kSpanBlocks < block_count_) {
      aim_prefetcher(first + kSpanBlocks, &Block<T>::keys);
    } else {
      aim_prefetcher(0, &Block<T>::values);
    }
    const int64_t end = std::min(first + kSpanBlocks, block_count_) * kBlock;
    for (int64_t start = first * kBlock; start < end; start += kTileWidth) {
      Product<T> product{channels_, width_, {}, kBlock, scores_ + start, score_stride_, true};
      for (int v = 0; v < kTileVectors; ++v) {
        const int64_t key = start + v * kLanes;
        product.right[v] = block(key / kBlock).keys + key % kBlock;
      }
      for (int64_t t = 0; t < tiles_.count(); ++t) product.run(tiles_[t], {0, head_dim_}, ahead_);
    }
  }

  void add_values(int64_t b) {
    const float* weights = scores_ + b * kBlock;
    for (int64_t d = 0; d < head_dim_; d += kTileWidth) {
      Product<T> product{weights, score_stride_, {}, value_stride_, sums_ + d, width_, false};
      for (int v = 0; v < kTileVectors; ++v) {
        product.right[v] = blocks_[b].values + std::min(d + v * kLanes, value_stride_ - kLanes);
      }
      for (int64_t t = 0; t < tiles_.count(); ++t) add_tile(product, t, b * kBlock);
    }
  }

  // A value that a query must not see may be NaN, so a weight of zero would not hide it. The
  // slots that the whole tile sees go together, and those before and after query by query.
  void add_tile(const Product<T>& product, int64_t t, int64_t start) {
    const auto slots_of = [&](Range keys) {
      return Range{std::clamp<int64_t>(keys.begin - start, 0, kBlock),
                   std::clamp<int64_t>(keys.end - start, 0, kBlock)};
    };
    const Range tile = tiles_[t], some = slots_of(reaches_[t].some), all = slots_of(reaches_[t].all);
    for (int64_t q = tile.begin; some.begin < all.begin && q < tile.end; ++q) {
      product.run({q, q + 1}, slots_of(cached_keys_of(q)).overlap({0, all.begin}), ahead_);
    }
    product.run(tile, all, ahead_);
    for (int64_t q = tile.begin; some.end > all.end && q < tile.end; ++q) {
      product.run({q, q + 1}, slots_of(cached_keys_of(q)).overlap({all.end, kBlock}), ahead_);
    }
  }

  SideRows side_;
  const Query* queries_;
  int64_t count_, head_dim_, value_stride_, width_, origin_, block_count_, score_stride_;
  EvenSplit tiles_;
  Reach reaches_[kGroupQueries / kTileQueries];
  Block<T>* blocks_;
  float *channels_, *sums_, *scores_;  // One row for each query.
  Prefetcher ahead_;
};
