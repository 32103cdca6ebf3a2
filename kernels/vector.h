// SIMD vectors of LANES float32 numbers, as wide as this build's instruction set allows, and math on them.
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __F16C__
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t total, int64_t size) { return (total + size - 1) / size; }

INLINE vec splat(float value) { return value - (vec){0}; }
// `mask` is the result of a comparison: each lane is all ones or all zeros.
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec max_lanes(vec a, vec b) { return choose(a > b, a, b); }

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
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

// to[k] = the sum of the lanes of vectors[k].
INLINE void sum_each_of_four(const vec vectors[4], float *to) {
    typedef float four __attribute__((vector_size(16)));
    four parts[4][LANES / 4];
    memcpy(parts, vectors, sizeof parts);
    UNROLLED for (int k = 0; k < 4; k++)
        UNROLLED for (int part = 1; part < LANES / 4; part++) parts[k][0] += parts[k][part];
    four a = parts[0][0], b = parts[1][0], c = parts[2][0], d = parts[3][0];
    four left = (four){a[0], b[0], a[1], b[1]} + (four){a[2], b[2], a[3], b[3]};
    four right = (four){c[0], d[0], c[1], d[1]} + (four){c[2], d[2], c[3], d[3]};
    four sums = (four){left[0], left[1], right[0], right[1]} + (four){left[2], left[3], right[2], right[3]};
    memcpy(to, &sums, sizeof sums);
}

// Loads LANES float16 numbers as float32. They must be finite: the portable branch mishandles infinity and NaN.
INLINE vec load_float16(const void *from) {
#if defined(__AVX512F__) && LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(__F16C__) && LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#else
    uint16_t __attribute__((vector_size(2 * LANES))) halves;
    memcpy(&halves, from, sizeof halves);
    // Move the exponent and mantissa to their places in a float32, and change the exponent's bias from 15 to 127.
    // A subnormal has no implicit leading 1, so it is built as a normal number, and that 1 is subtracted.
    uvec bits = __builtin_convertvector(halves, uvec), moved = ((bits & 0x7fff) << 13) + (112 << 23);
    vec magnitude = choose((bits & 0x7c00) == 0, (vec)(moved + (1 << 23)) - 0x1p-14f, (vec)moved);
    return (vec)((uvec)magnitude | (bits & 0x8000) << 16);
#endif
}

// e^x for x <= 0, within 2e-7 of it. It is 0 below -87, and NaN for NaN.
// With x = n ln 2 + r for an integer n, e^x = 2^n e^r, and r is small enough for a short Taylor series.
INLINE vec exp_negative(vec x) {
    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, so that the first product is exact.
    vec series = splat(1.f / 5040);
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    UNROLLED for (int term = 0; term < 7; term++) series = series * r + terms[term];
    return choose(x < -87.f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// Computed from e^-|x|, which cannot overflow.
INLINE vec sigmoid(vec x) {
    ivec negative = x < 0.f;
    vec small = exp_negative(choose(negative, x, -x));
    return choose(negative, small, splat(1)) / (1.f + small);
}
