// Mirrors `ops/sampling/interface.py`, which says what each field means.
#pragma once

#include "lanes.h"

constexpr int32_t kPlaceholder = -1;

enum Rule : int32_t { kGreedy, kCoupled, kRejection, kBlock };
enum Flag : int32_t { kSeeded = 1, kFinalDrafts = 2, kNoBonus = 4 };
enum Status : int32_t { kOk, kNotFinite, kNoToken };

struct Filters {
  float scale = 1, log_min_p = -kInfinity, top_p = 1;
  int32_t top_k = 0;
};

// A table is only aligned as its words are.
using Unaligned64 __attribute__((aligned(4))) = uint64_t;

struct Entry {
  Filters filters;
  int32_t first_row;
  Rule rule;
  int32_t flags;
  uint32_t stream;
  Unaligned64 seed, context;
  int32_t num_drafts, first_draft, draft_stride;
  Unaligned64 draft_address;
};
static_assert(sizeof(Entry) == 68);

constexpr int size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

struct Logits {
  const char* data;
  Dtype dtype;
  int64_t stride, vocab;

  const char* row(int64_t index) const { return data + index * stride * size_of(dtype); }
};
