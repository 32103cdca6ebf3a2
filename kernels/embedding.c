// Reads rows of a packed matrix. An embedding that is tied to the output head then needs no copy of its own.
#include "panel.h"

// One number in FLOAT32, BFLOAT16 or FLOAT16.
INLINE float read_float(const int format, const char *numbers, int64_t index) {
    vec padded = {0};
    memcpy(&padded, numbers + index * size_of(format), size_of(format));
    return load_as(format, &padded)[0];
}

// Writes the weights that one of a panel's outputs has in one group.
static void read_group(const Linear *linear, const char *group, int output, float *weights) {
    int format = linear->format, half = output / LANES, lane = output % LANES;
    const char *scales = group + code_bytes(format, linear->group);
    if (format == FLOAT32) *weights = read_float(FLOAT32, group, output);
    else if (format == FLOAT16) *weights = read_float(FLOAT16, group, output);
    else if (format == BFLOAT16) *weights = read_float(BFLOAT16, group, 2 * lane + half);
    else if (format == BFLOAT16_PAIRS)
        for (int column = 0; column < 2; column++) weights[column] = read_float(BFLOAT16, group, 2 * output + column);
    else if (format == FLOAT8)
        for (int column = 0; column < linear->group; column++) {
            float value = load_float8(group + column * PANEL + half * LANES)[lane] * FLOAT8_FACTOR;
            weights[column] = value * read_float(FLOAT32, scales, output);
        }
    else {
        float scale = read_float(FLOAT16, scales, output);
        float offset = linear->has_offsets ? read_float(FLOAT16, scales, PANEL + output) : 0;
        for (int column = 0; column < linear->group; column++) {
            const uint8_t *codes = (const uint8_t *)group + code_bytes(format, column / 4 * 4) + column % 4;
            int value = format == INT4 ? (codes[4 * lane] >> 4 * half & 15) - 8 : codes[4 * output] - 128;
            weights[column] = value * scale + offset;
        }
    }
}

// y[row] = the weights of output tokens[row]. The layer must not be gated.
EXPORT void embed(const Linear *linear, const int64_t *tokens, int64_t rows, float *y) {
    int64_t groups = linear->columns / linear->group, bytes = group_bytes(linear);
#pragma omp parallel for if (rows > 4)
    for (int64_t row = 0; row < rows; row++) {
        const char *panel = (const char *)linear->weights + tokens[row] / PANEL * groups * bytes;
        float weights[linear->columns];
        for (int64_t group = 0; group < groups; group++)
            read_group(linear, panel + group * bytes, tokens[row] % PANEL, weights + group * linear->group);
        for (int64_t column = 0; column < linear->columns; column++) {
            int64_t input = linear->order ? linear->order[column] : column;
            if (input >= 0 && input < linear->inputs) y[row * linear->inputs + input] = weights[column];
        }
    }
}
