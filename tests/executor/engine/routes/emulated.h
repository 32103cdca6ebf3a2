// Included before each source file, this gives any CPU the code paths of the avx512bf16 build: 16 lanes, VNNI and the
// bfloat16 dot product. The two instructions are written out as Intel's manual defines them.
#define LANES 16
#define INLINE static inline  // Specializing and unrolling these wide vectors would take the compiler minutes.
#define UNROLLED
#include "vector.h"

static inline ivec emulate_vpdpbusd(ivec sums, ivec unsigned_bytes, ivec signed_bytes) {
    for (int byte = 0; byte < 4 * LANES; byte++)
        sums[byte / 4] += ((uint8_t *)&unsigned_bytes)[byte] * ((int8_t *)&signed_bytes)[byte];
    return sums;
}

static inline vec emulate_vdpbf16ps(vec sums, vec a, vec b) {
    sums += (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
    return sums + (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
}

#define add_quad_products emulate_vpdpbusd
#define add_pair_products emulate_vdpbf16ps
