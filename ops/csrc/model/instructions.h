// The instructions of the opt-in paths, and nothing else: the tests put a software model in this
// file's place. They are assembly, so that the compiler can use none of them on another path.
#pragma once

#include <cerrno>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "model/vector.h"

// Adds to each lane the products of its two bfloat16 values in `a` with those in `b`.
INLINE void add_product(Floats& sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Linux kills a process that touches AMX's registers without having asked for them.
inline int request_amx() {
#if defined(__linux__)
  constexpr long kRequestState = 0x1023, kTileData = 18;  // `ARCH_REQ_XCOMP_PERM`
  return syscall(SYS_arch_prctl, kRequestState, kTileData) == 0 ? 0 : errno;
#else
  return ENOSYS;
#endif
}

INLINE void amx_configure(const void* shapes) {
  asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory");
}

INLINE void amx_release() { asm volatile("tilerelease"); }

template <int To>
INLINE void amx_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}

template <int To>
INLINE void amx_load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
}

template <int From>
INLINE void amx_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(From) : "memory");
}

// `Sums += A B`, for bfloat16 values in pairs.
template <int Sums, int A, int B>
INLINE void amx_dot_pairs() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

// `Sums += A B`, for bytes in fours: signed in `A` and unsigned in `B`.
template <int Sums, int A, int B>
INLINE void amx_dot_bytes() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}
