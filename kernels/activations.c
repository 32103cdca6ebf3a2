// Prepares a row of activations for a linear layer: puts it in the order of the weights' columns, and rounds it.
//
// A scale for every group of 16 or 32 keeps an outlier from spoiling more than its own group. One scale for the whole
// row would be cheaper to multiply, but it ruins the output of many models.
#include <math.h>

#include "panel.h"

// The bits of |value|. They compare as the magnitudes do, and NaN is the largest.
INLINE int32_t magnitude_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & 0x7fffffff;
}

INLINE void round_group(const float *restrict x, const int columns, const int format, int8_t *restrict values) {
    int32_t most = 0;
    _Pragma("GCC unroll 1") for (int column = 0; column < columns; column++) {
        int32_t bits = magnitude_bits(x[column]);
        most = bits > most ? bits : most;
    }
    // Without VNNI, two neighbours times codes of up to 255 must sum within 16 bits. They do if their own sum is in range.
    if (format == INT8 && !HAS_VNNI)
        _Pragma("GCC unroll 1") for (int column = 0; column < columns; column += 2) {
            int32_t bits = magnitude_bits(x[column] + x[column + 1]);
            most = bits > most ? bits : most;
        }
    float largest;
    memcpy(&largest, &most, sizeof largest);

    // With infinity or NaN in the group, its scale carries that into the result.
    float factor = largest > 1e-30f ? 127 / largest : 0;
    int32_t sum = 0;
    _Pragma("GCC unroll 1") for (int column = 0; column < columns; column++) {
        int32_t value = magnitude_bits(x[column] * factor + 0x1.8p23f) - magnitude_bits(0x1.8p23f);  // The nearest integer.
        values[column] = value, sum += (int8_t)value;
    }
    Rounding rounding = {largest / 127, sum * (format == INT4 ? -8 : -128), sum * (largest / 127)};
    memcpy(values + columns, &rounding, sizeof rounding);
}

static void round_row(const Linear *linear, const float *x, char *to) {
    if (!is_integer(linear->format)) {
        store_row_as(linear->format == FLOAT8 ? FLOAT32 : BFLOAT16, to, x, linear->columns);
        return;
    }
    for (const float *end = x + linear->columns; x < end; x += linear->group, to += linear->group + sizeof(Rounding))
        if (linear->group == 32) round_group(x, 32, linear->format, (int8_t *)to);
        else round_group(x, 16, linear->format, (int8_t *)to);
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
