// Reports which kernel paths this processor and operating system can run.
#include <cstring>

#include "export.h"

SPECSTEP_EXPORT int can_run(const char* path) {
  const auto is = [path](const char* name) { return std::strcmp(path, name) == 0; };
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (is("avx2")) return avx2;
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
#endif
  return is("portable");
}
