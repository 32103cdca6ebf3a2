// What a build and the CPU can do.
#include "kernels.h"
#include "products.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

EXPORT int64_t lanes(void) { return LANES; }

EXPORT int64_t multiplies_bfloat16(void) { return HAS_BFLOAT16; }

// A bit for each member of Python's `Feature`. Call it in the portable build, the only one that is safe on every CPU.
EXPORT int64_t cpu_features(void) {
#ifdef __x86_64__
    // The compiler's check includes the operating system's support. Not all compilers know the newer instructions.
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    unsigned first[4] = {0}, second[4] = {0};  // eax, ebx, ecx and edx, for the two parts of the extended features.
    __get_cpuid_count(7, 0, first, first + 1, first + 2, first + 3);
    if (first[0]) __get_cpuid_count(7, 1, second, second + 1, second + 2, second + 3);
    int avx_vnni = second[0] >> 4 & 1, avx512_vnni = first[2] >> 11 & 1, avx512_bf16 = second[0] >> 5 & 1;
    int amx = first[3] >> 22 & 1;
    return avx2 | avx_vnni << 1 | avx512 << 2 | avx512_vnni << 3 | avx512_bf16 << 4 | amx << 5;
#else
    return 0;
#endif
}
