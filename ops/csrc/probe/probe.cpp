// Reports which kernel paths this processor and operating system can run.
#include <cstring>

#include "export.h"

#if defined(__x86_64__)
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

// These two read CPUID themselves, since older compilers do not know the features' names.
static bool has_avx512_bf16() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
}

static bool has_amx() {
#if defined(__linux__)
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kGetSupportedState = 0x1021, kTileData = 18;  // `ARCH_GET_XCOMP_SUPP`
  unsigned a, b, c, d;
  unsigned long long supported = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kGetSupportedState, &supported) == 0 &&
         (supported >> kTileData & 1);
#else
  return false;
#endif
}
#endif

SPECSTEP_EXPORT bool can_run(const char* path) {
  const auto is = [path](const char* name) { return std::strcmp(path, name) == 0; };
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (is("avx2")) return avx2;
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return vnni;
  if (is("avx512_bf16")) return vnni && has_avx512_bf16();
  if (is("amx")) return vnni && has_amx();
#endif
  return is("portable");
}

SPECSTEP_EXPORT bool is_amd() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}
