// SIMD vectors of LANES float32 numbers, as wide as this build's instruction set allows, and math on them.
#pragma once

#include <stdint.h>
#include <string.h>

// X86_LANES says which intrinsics may be used. Without any, LANES can be set to test the code at another width.
#if defined(__AVX512BW__)
#define X86_LANES 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define X86_LANES 8
#define X86(name) _mm256_##name
#endif

#ifdef X86_LANES
#include <immintrin.h>
#define LANES X86_LANES
#elif !defined(LANES)
#define LANES 4
#endif

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define OUT_OF_LINE __attribute__((noinline))
#define CACHE_LINE 64
#define ROUNDER 0x1.8p23f  // Adding it to a small float leaves the nearest integer in the low bits.
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t total, int64_t size) { return (total + size - 1) / size; }
INLINE int64_t round_up(int64_t total, int64_t size) { return ceil_div(total, size) * size; }

// Into the L2 cache. The address need not be valid.
INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch((const char *)start + line, 0, 2);
}

INLINE vec splat(float value) { return value - (vec){0}; }
// `mask` is the result of a comparison: each lane is all ones or all zeros.
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// Gives b where either is NaN.
INLINE vec max_lanes(vec a, vec b) {
#ifdef X86_LANES
    return X86(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, vec value) { memcpy(to, &value, sizeof value); }

// Four bytes, in every lane.
INLINE ivec load_splat(const void *from) {
    int32_t bits;
    memcpy(&bits, from, sizeof bits);
    return bits + (ivec){0};
}

// A partial load or store touches only the first `count` floats in memory, and none if `count` is 0 or negative.
INLINE vec load_partial(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec value = {0};
    for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
    return value;
}

INLINE void store_partial(float *to, vec value, int64_t count) {
    if (count >= LANES) memcpy(to, &value, sizeof value);
    else for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE float sum_of_lanes(vec value) {
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

INLINE float max_of_lanes(vec value) {
    float most = value[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) most = value[lane] > most ? value[lane] : most;
    return most;
}

INLINE vec magnitude(vec value) { return (vec)((uvec)value & 0x7fffffff); }

// The larger of two numbers that have no sign. They compare as their bits do, and NaN is then the largest.
INLINE vec max_magnitude(vec a, vec b) {
#if X86_LANES == 16
    return (vec)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif X86_LANES == 8
    return (vec)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return choose((ivec)a > (ivec)b, a, b);
#endif
}

enum Reduction { SUM, MAX_MAGNITUDE };

INLINE vec combine(enum Reduction how, vec a, vec b) { return how == SUM ? a + b : max_magnitude(a, b); }

// The even lanes and the odd lanes: a's in the first half of each result, and b's in the second.
INLINE void split_lanes(vec a, vec b, vec *even, vec *odd) {
#if X86_LANES == 16
    *even = _mm512_permutex2var_ps(a, (__m512i)(lane_numbers() * 2), b);
    *odd = _mm512_permutex2var_ps(a, (__m512i)(lane_numbers() * 2 + 1), b);
#elif X86_LANES == 8
    *even = (vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0x88), 0xd8);
    *odd = (vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0xdd), 0xd8);
#else
    UNROLLED for (int lane = 0; lane < LANES / 2; lane++) {
        (*even)[lane] = a[2 * lane], (*even)[LANES / 2 + lane] = b[2 * lane];
        (*odd)[lane] = a[2 * lane + 1], (*odd)[LANES / 2 + lane] = b[2 * lane + 1];
    }
#endif
}

// Combines neighbouring lanes, in the order of `split_lanes`.
INLINE vec combine_neighbours(enum Reduction how, vec a, vec b) {
#if X86_LANES == 8  // One permutation serves both.
    vec by_halves = combine(how, _mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
    return (vec)_mm256_permute4x64_pd((__m256d)by_halves, 0xd8);
#else
    vec even, odd;
    split_lanes(a, b, &even, &odd);
    return combine(how, even, odd);
#endif
}

// Lane k of the result combines all the lanes of vectors[k].
INLINE vec reduce_each(enum Reduction how, const vec vectors[LANES]) {
    vec parts[LANES];
    UNROLLED for (int k = 0; k < LANES; k++) parts[k] = vectors[k];
    UNROLLED for (int count = LANES / 2; count; count /= 2)
        UNROLLED for (int k = 0; k < count; k++) parts[k] = combine_neighbours(how, parts[2 * k], parts[2 * k + 1]);
    return parts[0];
}

// e^x for x <= 0, within 2e-7 of it. It is 0 below -87, and NaN for NaN.
// With x = n ln 2 + r for an integer n, e^x = 2^n e^r, and r is small enough for a short Taylor series.
INLINE vec exp_negative(vec x) {
    vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, so that the first product is exact.
    vec series = splat(1.f / 5040);
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    UNROLLED for (int term = 0; term < 7; term++) series = series * r + terms[term];
#if X86_LANES == 16
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-87), _CMP_NLT_UQ), series, n);
#else
    return choose(x < -87.f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
#endif
}

// The same within 1e-4, which is enough for a result that is then rounded to bfloat16. It has half the multiplications.
INLINE vec rough_exp_negative(vec x) {
#if X86_LANES == 16
    vec power = x * 1.44269504f;
    vec fraction = power - _mm512_roundscale_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vec series = ((fraction * 0.0780245f + 0.226067f) * fraction + 0.695834f) * fraction + 0.999925f;  // 2^fraction.
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-87), _CMP_NLT_UQ), series, power);
#else
    return exp_negative(x);
#endif
}

// Computed from e^-|x|, which cannot overflow.
INLINE vec sigmoid(vec x) {
    ivec negative = x < 0.f;
    vec small = exp_negative((vec)((uvec)x | 0x80000000));
    return choose(negative, small, splat(1)) / (1.f + small);
}
