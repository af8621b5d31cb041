// A software model of `ops/csrc/model/instructions.h`, after the instructions' descriptions in
// Intel's Software Developer's Manual. Where the processor would fault, it aborts.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "export.h"
#include "model/vector.h"

namespace software {

constexpr int kCount = 8, kHeight = 16, kWidth = 64;

struct Register {
  int rows, row_bytes;
  Words data[kHeight];
};

struct Thread {
  bool is_configured;
  Register registers[kCount];
};

inline thread_local Thread thread;
inline std::atomic<bool> is_allowed;
inline std::atomic<int> configured_threads;

inline void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "AMX would fault: %s\n", fault);
  std::abort();
}

inline Register& use(int number) {
  require(is_allowed, "the process has not asked Linux for the registers");
  require(thread.is_configured && thread.registers[number].rows, "a register has no shape");
  return thread.registers[number];
}

// Subnormal operands and results all count as zero.
INLINE Floats flush(Floats x) {
  return Floats((Words(x) & 0x7f800000) == 0 ? Words(x) & 0x80000000 : Words(x));
}
INLINE Floats even(Words pairs) { return flush(Floats(pairs << 16)); }
INLINE Floats odd(Words pairs) { return flush(Floats(pairs & 0xffff0000)); }

// Calls `body(a row of sums, that row of A, B)` for each row, if the three shapes agree.
template <int Sums, int A, int B, class Body>
void for_each_row(Body body) {
  static_assert(Sums != A && Sums != B && A != B);
  Register &sums = use(Sums), &a = use(A), &b = use(B);
  require(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows &&
              b.row_bytes % 4 == 0,
          "the shapes of a product do not agree");
  for (int row = 0; row < sums.rows; ++row) body(sums.data[row], a.data[row], b);
}

}  // namespace software

SPECSTEP_EXPORT int amx_configured_threads() { return software::configured_threads; }

// VDPBF16PS: two fused multiply-adds, the odd halves' first.
INLINE void add_product(Floats& sum, Words a, Words b) {
  using namespace software;
  sum = flush(madd(odd(a), odd(b), flush(sum)));
  sum = flush(madd(even(a), even(b), sum));
}

inline int request_amx() { return software::is_allowed = true, 0; }

// TILERELEASE
inline void amx_release() {
  software::configured_threads -= software::thread.is_configured;
  software::thread = {};
}

// LDTILECFG, which also zeroes the registers.
inline void amx_configure(const void* shapes) {
  using namespace software;
  const auto* bytes = static_cast<const uint8_t*>(shapes);
  const auto are_zero = [&](int i, int end) { return !*std::max_element(bytes + i, bytes + end); };
  require(bytes[0] == 1, "the palette is not 1");
  require(are_zero(1, 16) && are_zero(32, 48) && are_zero(56, 64), "a reserved byte is set");
  amx_release();
  for (int number = 0; number < kCount; ++number) {
    const int rows = bytes[48 + number], row_bytes = read<uint16_t>(bytes + 16 + 2 * number);
    require(rows <= kHeight && row_bytes <= kWidth && !rows == !row_bytes, "a shape is invalid");
    thread.registers[number] = {rows, row_bytes, {}};
  }
  thread.is_configured = true;
  ++configured_threads;
}

// Leaves each thread's registers in other shapes, as another library may.
SPECSTEP_EXPORT void amx_configure_otherwise(int threads) {
  uint8_t shapes[64] = {1};
  for (int number = 0; number < software::kCount; ++number) {
    shapes[16 + 2 * number] = 8, shapes[48 + number] = 2;
  }
#pragma omp parallel num_threads(threads)
  amx_configure(shapes);
}

// TILEZERO
template <int To>
void amx_zero() {
  std::fill_n(software::use(To).data, software::kHeight, Words{});
}

// TILELOADD
template <int To>
void amx_load(const void* from, int64_t stride) {
  amx_zero<To>();
  software::Register& to = software::use(To);
  for (int row = 0; row < to.rows; ++row) {
    std::memcpy(to.data + row, static_cast<const char*>(from) + row * stride, to.row_bytes);
  }
}

// TILESTORED
template <int From>
void amx_store(void* to, int64_t stride) {
  const software::Register& from = software::use(From);
  for (int row = 0; row < from.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, from.data + row, from.row_bytes);
  }
}

// TDPBF16PS: the even and the odd halves are summed apart from zero, joined, and then added.
template <int Sums, int A, int B>
void amx_dot_pairs() {
  using namespace software;
  for_each_row<Sums, A, B>([](Words& sums, Words a, const Register& b) {
    const Floats a_even = even(a), a_odd = odd(a);
    Floats evens = {}, odds = {};
    for (int k = 0; k < b.rows; ++k) {
      evens = flush(madd(splat(a_even[k]), even(b.data[k]), evens));
      odds = flush(madd(splat(a_odd[k]), odd(b.data[k]), odds));
    }
    sums = Words(flush(flush(Floats(sums)) + flush(evens + odds)));
  });
}

// TDPBSUD
template <int Sums, int A, int B>
void amx_dot_bytes() {
  software::for_each_row<Sums, A, B>([](Words& sums, Words a, const software::Register& b) {
    for (int k = 0; k < b.rows; ++k) {
      for (int shift = 0; shift < 32; shift += 8) {
        sums += uint32_t(int8_t(a[k] >> shift)) * (b.data[k] >> shift & 0xff);
      }
    }
  });
}
