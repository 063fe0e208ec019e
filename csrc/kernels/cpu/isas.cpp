// Which builds of tasks.cpp this processor can run.
#include "cpu/launch.h"

#ifdef LAPA2_AVX2_VNNI
#include <cpuid.h>
#endif
#ifdef LAPA2_NEON_DOTPROD
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace lapa2::cpu {

extern const Isa baseline, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, neon_dotprod,
    neon_bf16;

const std::vector<Isa>& isas() {
  static const std::vector<Isa> found = [] {
    std::vector<Isa> list{baseline};
#ifdef LAPA2_AVX2
    // Every processor with these two also has F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return list;
    list.push_back(avx2);
#endif
#ifdef LAPA2_AVX2_VNNI
    unsigned a, b, c, d;  // older Clangs know the flag, but not its name in the builtin
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) list.push_back(avx2_vnni);
#endif
#ifdef LAPA2_AVX512
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl")) {
      return list;
    }
    list.push_back(avx512);
#endif
#ifdef LAPA2_AVX512_VNNI
    if (!__builtin_cpu_supports("avx512vnni")) return list;
    list.push_back(avx512_vnni);
#endif
#ifdef LAPA2_AVX512_BF16
    if (__builtin_cpu_supports("avx512bf16")) list.push_back(avx512_bf16);
#endif
#ifdef LAPA2_NEON_DOTPROD
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return list;
    list.push_back(neon_dotprod);
#endif
#ifdef LAPA2_NEON_BF16
    if (getauxval(AT_HWCAP2) & HWCAP2_BF16) list.push_back(neon_bf16);
#endif
    return list;
  }();
  return found;
}

}  // namespace lapa2::cpu
