// Dot products of narrow numbers within each 32-bit lane: four bytes, or two bfloat16. Here the builds differ most.
#pragma once

#include "vector.h"

// VNNI multiplies four pairs of bytes and adds them to 32 bits in one instruction. Without it, neighbouring products
// are first summed in 16 bits. A build may bring its own `add_quad_products` or `add_pair_products`, as tests do.
#if defined(__AVX512VNNI__)
#define add_quad_products(sums, codes, inputs) \
    (ivec) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), (__m512i)(inputs))
#elif defined(__AVXVNNI__)
#define add_quad_products(sums, codes, inputs) \
    (ivec) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(codes), (__m256i)(inputs))
#endif
#ifdef __AVX512BF16__
#define add_pair_products(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#endif

#ifdef add_quad_products
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#define add_quad_products(sums, codes, inputs) ((sums) + widen_pairs(multiply_pairs(codes, inputs)))
#endif

#ifdef add_pair_products
#define HAS_BFLOAT16 1
#else
#define HAS_BFLOAT16 0
#define add_pair_products(sums, a, b) (sums)  // Only so that the code for it compiles.
#endif

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t ushorts __attribute__((vector_size(4 * LANES)));
typedef long long x86_integers __attribute__((vector_size(4 * LANES)));

// Unsigned bytes times signed bytes, with neighbouring products added. Each such sum must fit in 16 bits.
INLINE shorts multiply_pairs(ivec codes, ivec inputs) {
#ifdef X86_LANES
    return (shorts)X86(maddubs_epi16)((x86_integers)codes, (x86_integers)inputs);
#else
    shorts low = (shorts)((ushorts)inputs << 8) >> 8, high = (shorts)inputs >> 8;
    return ((shorts)codes & 255) * low + (shorts)((ushorts)codes >> 8) * high;
#endif
}

// The sum of each lane's two halves.
INLINE ivec widen_pairs(shorts pairs) {
#ifdef X86_LANES
    return (ivec)X86(madd_epi16)((x86_integers)pairs, X86(set1_epi16)(1));
#else
    return ((ivec)((uvec)pairs << 16) >> 16) + ((ivec)pairs >> 16);
#endif
}

// Makes the compiler finish `value` here. It would otherwise reorder a long integer sum, and run out of registers.
#ifdef X86_LANES
#define SETTLE(value) __asm__("" : "+v"(value))
#else
#define SETTLE(value)
#endif
