// Prepares a row of activations for a linear layer: puts it in the order of the weights' columns, and rounds it.
//
// A scale for every group of 16 or 32 keeps an outlier from spoiling more than its own group. One scale for the whole
// row would be cheaper to multiply, but it ruins the output of many models.
#include "panel.h"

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

// Rounds up to LANES groups. Their scales are worked out together, one in each lane.
INLINE void round_groups(const float *x, int groups, const int group_size, int format, char *to) {
    const int64_t stride = group_size + sizeof(Rounding);
    vec lanes[LANES];
    for (int group = 0; group < LANES; group++) {
        vec most = {0};
        if (group < groups)
            UNROLLED for (int column = 0; column < group_size; column += LANES) {
                vec values = load(x + group * group_size + column);
                most = max_magnitude(most, magnitude(values));
                // Without VNNI, `multiply_pairs` adds two products with codes of up to 255, and saturates at 16 bits.
                // It cannot get there if the two activations' sum is within 127 too.
                if (format == INT8 && !HAS_VNNI) most = max_magnitude(most, magnitude(add_partner(values)));
            }
        lanes[group] = most;
    }
    // With infinity or NaN in a group, its scale carries that into the result.
    vec largest = reduce_each(MAX_MAGNITUDE, lanes), scales = largest * (1.f / 127);
    vec factors = choose(largest > 1e-30f, 127.f / largest, splat(0));

    for (int group = 0; group < groups; group++) {
        vec sum = {0};
        UNROLLED for (int column = 0; column < group_size; column += LANES) {
            vec shifted = load(x + group * group_size + column) * factors[group] + ROUNDER;
            store_bytes(to + group * stride + column, (ivec)shifted);
            sum += shifted - ROUNDER;
        }
        lanes[group] = sum;
    }
    vec sums = reduce_each(SUM, lanes);
    ivec corrections = __builtin_convertvector(sums * (format == INT4 ? -8.f : -128.f), ivec);
    sums *= scales;
    for (int group = 0; group < groups; group++)
        *(Rounding *)(to + group * stride + group_size) = (Rounding){scales[group], corrections[group], sums[group]};
}

static void round_row(const Linear *linear, const float *x, char *to) {
    if (!is_integer(linear->format)) {
        store_row_as(linear->format == FLOAT8 ? FLOAT32 : BFLOAT16, to, x, linear->columns);
        return;
    }
    for (int64_t left = linear->columns / linear->group; left > 0; left -= LANES) {
        if (linear->group == 32) round_groups(x, min64(left, LANES), 32, linear->format, to);
        else round_groups(x, min64(left, LANES), 16, linear->format, to);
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
    if (workspace->passes == 1) return;
    for (int64_t column = 0; column < linear->columns; column++) arranged[column] -= read_rounded(linear, to, column);
    round_row(linear, arranged, to + row_bytes(linear));
}

EXPORT int64_t prepared_bytes(const Linear *linear) { return reads_x(linear) ? 0 : row_bytes(linear); }
