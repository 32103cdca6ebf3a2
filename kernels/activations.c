// Prepares a row of activations for a linear layer: puts it in the order of the weights' columns, and rounds it.
//
// A scale for every group of 16 or 32 keeps an outlier from spoiling more than its own group. One scale for the whole
// row would be cheaper to multiply, but it ruins the output of many models.
#include "panel.h"

INLINE vec magnitude(vec value) { return (vec)((uvec)value & 0x7fffffff); }

// Each lane's value plus that of the other lane in its pair.
INLINE vec add_partner(vec value) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof(vec))));
    return value + (vec)((pairs)value << 32 | (pairs)value >> 32);
}

// Stores the lowest byte of each lane.
INLINE void store_bytes(char *to, ivec values) {
#if X86_LANES == 8  // The compiler would do it a lane at a time.
    __m256i bytes = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
    __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
    _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(low, high));
#else
    typedef int8_t narrow __attribute__((vector_size(LANES)));
    narrow bytes = __builtin_convertvector(values, narrow);
    memcpy(to, &bytes, sizeof bytes);
#endif
}

// The sum of the first two lanes of every four (half 0), or of the other two (half 1). Without VNNI, the products of
// those columns share a sum of 16 bits.
INLINE float sum_of_half(vec values, int half) {
    typedef float quad __attribute__((vector_size(16)));
    quad quads[LANES / 4];
    memcpy(quads, &values, sizeof values);
    UNROLLED for (int index = 1; index < LANES / 4; index++) quads[0] += quads[index];
    return quads[0][2 * half] + quads[0][2 * half + 1];
}

// The magnitude that becomes 127 when a span is rounded; the caller takes the largest lane. That is the largest
// activation, unless the products must fit in 16 bits, for which it can be up to four times as much.
INLINE vec span_range(const float *x, const int span, const int fits_16_bits) {
    vec most = {0}, total = {0};
    UNROLLED for (int column = 0; column < span; column += LANES) {
        vec values = load(x + column);
        most = max_magnitude(most, magnitude(values)), total += magnitude(values);
        // `multiply_pairs` adds two products with codes of up to 255, and saturates at 16 bits. It cannot get there if
        // the two activations, and their sum, are within 127.
        if (fits_16_bits) most = max_magnitude(most, magnitude(add_partner(values)));
    }
    // Each 16-bit sum ends as eight activations times weights of -128 to 127. That fits if the activations' magnitudes
    // add up to at most 255. Rounding can add 0.5 to each of the eight, which leaves 251.
    if (fits_16_bits)
        UNROLLED for (int half = 0; half < 2; half++)
            most = max_magnitude(most, splat(sum_of_half(total, half) * (127.f / 251)));
    return most;
}

// Rounds up to LANES groups. Their scales are worked out together, one in each lane.
INLINE void round_groups(const float *x, int groups, const int group_size, const int format, char *to) {
    const int64_t stride = group_size + sizeof(Rounding);
    const int span = span_of(format, group_size), fits_16_bits = format == INT8 && !HAS_VNNI;
    vec lanes[LANES];
    for (int group = 0; group < LANES; group++) {
        vec most = {0};
        if (group < groups)
            UNROLLED for (int first = 0; first < group_size; first += span)
                most = max_magnitude(most, span_range(x + group * group_size + first, span, fits_16_bits));
        lanes[group] = most;
    }
    // With infinity or NaN in a group, its scale carries that into the result.
    vec largest = reduce_each(MAX_MAGNITUDE, lanes), scales = largest * (1.f / 127);
    vec factors = choose(largest > 1e-30f, 127.f / largest, splat(0));

    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    for (int group = 0; group < groups; group++) {
        Rounding *rounding = (Rounding *)(to + group * stride + group_size);
        lanes[group] = splat(0);
        UNROLLED for (int first = 0; first < group_size; first += span) {
            vec sum = {0};
            UNROLLED for (int column = first; column < first + span; column += LANES) {
                vec shifted = load(x + group * group_size + column) * factors[group] + rounder;
                store_bytes(to + group * stride + column, (ivec)shifted);
                sum += shifted - rounder;
            }
            lanes[group] += sum;
            if (!fits_16_bits) continue;
            int32_t low = -128 * sum_of_half(sum, 0), high = -128 * sum_of_half(sum, 1);
            rounding->corrections[first / span] = (uint16_t)low | (uint32_t)high << 16;
        }
    }
    vec sums = reduce_each(SUM, lanes);
    ivec corrections = __builtin_convertvector(sums * (format == INT4 ? -8.f : -128.f), ivec);
    // int4's products are small, so the lower of a lane's two 16-bit sums has room for the whole correction.
    if (!HAS_VNNI) corrections &= 0xffff;
    sums *= scales;
    for (int group = 0; group < groups; group++) {
        Rounding *rounding = (Rounding *)(to + group * stride + group_size);
        rounding->scale = scales[group], rounding->sum = sums[group];
        if (!fits_16_bits) rounding->corrections[0] = corrections[group];
    }
}

static void round_row(const Linear *linear, const float *x, char *to) {
    if (!is_integer(linear->format)) {
        store_row_as(linear->format == FLOAT8 ? FLOAT32 : BFLOAT16, to, x, linear->columns);
        return;
    }
    for (int64_t left = linear->columns / linear->group; left > 0; left -= LANES) {
        int groups = min64(left, LANES), is_int4 = linear->format == INT4;
        if (linear->group == 32 && is_int4) round_groups(x, groups, 32, INT4, to);
        else if (linear->group == 32) round_groups(x, groups, 32, INT8, to);
        else if (is_int4) round_groups(x, groups, 16, INT4, to);
        else round_groups(x, groups, 16, INT8, to);
        x += LANES * linear->group, to += LANES * (linear->group + sizeof(Rounding));
    }
}

// The activation that `round_row` left in a column.
static float read_rounded(const Linear *linear, const char *row, int64_t column) {
    if (linear->format == FLOAT8) return ((const float *)row)[column];
    if (linear->format == BFLOAT16_PAIRS) return load_partial_as(BFLOAT16, row + 2 * column, 1)[0];
    const char *group = row + column / linear->group * (linear->group + sizeof(Rounding));
    return (int8_t)group[column % linear->group] * ((const Rounding *)(group + linear->group))->scale;
}

void prepare_row(const Linear *linear, const float *x, const Workspace *workspace, int64_t row) {
    if (reads_x(linear)) return;
    char *to = workspace->prepared + row * workspace->passes * row_bytes(linear);
    if (!linear->order && linear->columns == linear->inputs && workspace->passes == 1) {
        round_row(linear, x, to);
        return;
    }
    float arranged[linear->columns];
    for (int64_t column = 0; column < linear->columns; column++) {
        int64_t input = linear->order ? linear->order[column] : column;
        arranged[column] = input >= 0 && input < linear->inputs ? x[input] : 0;
    }
    round_row(linear, arranged, to);
    for (int64_t pass = 1; pass < workspace->passes; pass++, to += row_bytes(linear)) {
        for (int64_t column = 0; column < linear->columns; column++)
            arranged[column] -= read_rounded(linear, to, column);
        round_row(linear, arranged, to + row_bytes(linear));
    }
}

EXPORT int64_t prepared_bytes(const Linear *linear) { return reads_x(linear) ? 0 : row_bytes(linear); }
