// Conversions between float32 and the narrower floats: bfloat16, float16 and float8.
#pragma once

#include "kernels.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

// Of one number in FLOAT32, BFLOAT16 or FLOAT16.
INLINE int64_t size_of(int64_t format) { return format == FLOAT32 ? 4 : 2; }

// LANES numbers of 16 bits, each in the low half of its lane.
INLINE uvec load_halves(const void *from) {
#if X86_LANES == 16
    return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
#elif X86_LANES == 8
    return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
#else
    halves bits;
    memcpy(&bits, from, sizeof bits);
    return __builtin_convertvector(bits, uvec);
#endif
}

INLINE void store_halves(void *to, uvec bits) {
    halves narrow = __builtin_convertvector(bits, halves);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE vec load_float16(const void *from) {
#if X86_LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif X86_LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#else
    // Move the exponent and mantissa to their places in a float32, and change the exponent's bias from 15 to 127.
    // A subnormal has no implicit leading 1, so it is built as a normal number, and that 1 is subtracted.
    uvec bits = load_halves(from), moved = ((bits & 0x7fff) << 13) + (112 << 23);
    vec magnitude = choose((bits & 0x7c00) == 0, (vec)(moved + (1 << 23)) - 0x1p-14f, (vec)moved);
    magnitude = choose((bits & 0x7c00) == 0x7c00, (vec)(moved | 0x7f800000), magnitude);  // Infinity or NaN.
    return (vec)((uvec)magnitude | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest, ties to even. What is too large for float16 becomes its largest number, not infinity.
INLINE void store_float16(void *to, vec value) {
    value = choose(value > 65504.f, splat(65504), choose(value < -65504.f, splat(-65504), value));
#if X86_LANES == 16
    _mm256_storeu_si256(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif X86_LANES == 8
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
    uvec bits = (uvec)value & 0x7fffffff;
    uvec normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)((vec)bits + 0.5f) & 0x7ff;  // The last bit of 0.5 is worth as much as a subnormal's.
    vec rounded = choose((vec)bits < 0x1p-14f, (vec)subnormal, (vec)normal);
    store_halves(to, (uvec)rounded | ((uvec)(value != value) & 0x7e00) | ((uvec)value >> 16 & 0x8000));
#endif
}

// The nearest bfloat16, ties to even, as a float32.
INLINE vec round_to_bfloat16(vec value) {
    uvec bits = (uvec)value;
    return (vec)((uvec)choose(value == value, (vec)(bits + 0x7fff + (bits >> 16 & 1)), value) & 0xffff0000);
}

// LANES numbers in e4m3, each divided by FLOAT8_FACTOR. They are read as float16, whose exponent has a larger bias.
#define FLOAT8_FACTOR 256
INLINE vec load_float8(const void *from) {
    int8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
#if X86_LANES == 16
    halves extended = (halves)_mm256_cvtepi8_epi16((__m128i)bytes);
#elif X86_LANES == 8
    halves extended = (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    halves extended = __builtin_convertvector(bytes, halves);
#endif
    halves bits = extended << 7 & 0xbf80;
    return load_float16(&bits);
}

// `format` is FLOAT32, BFLOAT16 or FLOAT16 in all that follows.
INLINE vec load_as(int format, const void *from) {
    return format == BFLOAT16 ? (vec)(load_halves(from) << 16) : format == FLOAT16 ? load_float16(from) : load(from);
}

// Reads only the first `count` numbers, from 1 to LANES. The other lanes are 0.
INLINE vec load_partial_as(int format, const void *from, int64_t count) {
    if (count >= LANES) return load_as(format, from);
    vec padded = {0};
    memcpy(&padded, from, count * size_of(format));
    return load_as(format, &padded);
}

INLINE void store_as(int format, void *to, vec value) {
    if (format == BFLOAT16) store_halves(to, (uvec)round_to_bfloat16(value) >> 16);
    else if (format == FLOAT16) store_float16(to, value);
    else store(to, value);
}

INLINE void store_row_as(int format, char *to, const float *from, int64_t count) {
    for (; count >= LANES; count -= LANES, from += LANES, to += LANES * size_of(format))
        store_as(format, to, load(from));
    if (!count) return;
    vec rest;
    store_as(format, &rest, load_partial(from, count));
    memcpy(to, &rest, count * size_of(format));
}
