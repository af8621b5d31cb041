// Reads the logits and entries that `calls.h` lays out.
#pragma once

#include "lanes.h"

constexpr int32_t kPlaceholder = -1;
constexpr Filters kNoFilters = {1, -kInfinity, 1, 0};

constexpr uint64_t join(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

constexpr int size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

inline const char* row_of(const Logits& logits, int64_t index) {
  return logits.data + index * logits.stride * size_of(logits.dtype);
}
