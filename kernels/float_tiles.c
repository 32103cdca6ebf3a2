// Tiles for weights that are floats. Those of fewer than 32 bits are widened in registers, unless they are in pairs.
#include "panel.h"

// A dot product is summed in chunks of this many inputs. One running sum over all inputs would have several times the
// rounding error of torch's.
#define INPUT_CHUNK 192

// Loads one group of plain floats, or of pairs. Pairs stay as they are.
INLINE void load_weights(const char *from, int format, vec *first, vec *second) {
    if (format == BFLOAT16) {
        uvec pairs = (uvec)load(from);
        *first = (vec)(pairs << 16), *second = (vec)(pairs & 0xffff0000);
    } else if (format == FLOAT16) {
        *first = load_float16(from), *second = load_float16(from + 2 * LANES);
    } else {
        *first = load(from), *second = load(from + 4 * LANES);
    }
}

// In each of these formats, a group takes four bytes of a row of x.
INLINE void multiply_plain(Tile tile, const int rows, const int format, vec out[][2]) {
    const int bytes = PANEL * (format == BFLOAT16_PAIRS ? 4 : size_of(format));
    for (int64_t start = 0; start < tile.groups; start += INPUT_CHUNK) {
        vec sums[FLOAT_TILE_ROWS][2] = {0};
        int64_t stop = min64(start + INPUT_CHUNK, tile.groups);
        _Pragma("GCC unroll 2") for (int64_t group = start; group < stop; group++) {
            vec first, second;
            load_weights(tile.panel + group * bytes, format, &first, &second);
            prefetch(tile.ahead + group * tile.ahead_step, rows < 3 ? bytes : 1);
            UNROLLED for (int row = 0; row < rows; row++) {
                vec value = splat(((const float *)(tile.x + row * tile.x_stride))[group]);
                if (format == BFLOAT16_PAIRS) {
                    sums[row][0] = add_pair_products(sums[row][0], first, value);
                    sums[row][1] = add_pair_products(sums[row][1], second, value);
                } else {
                    sums[row][0] += first * value, sums[row][1] += second * value;
                }
            }
        }
        if (start)
            UNROLLED for (int row = 0; row < rows; row++) sums[row][0] += out[row][0], sums[row][1] += out[row][1];
        UNROLLED for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
    }
}

INLINE void multiply_float8(Tile tile, const int rows, int64_t columns, vec out[][2]) {
    memset(out, 0, rows * sizeof *out);
    for (int64_t group = 0; group < tile.groups; group++) {
        vec sums[FLOAT_TILE_ROWS][2] = {0};
        prefetch(tile.ahead + group * tile.ahead_step, tile.ahead_step);
        for (int64_t column = 0; column < columns; column++, tile.panel += PANEL, tile.x += sizeof(float)) {
            vec first = load_float8(tile.panel), second = load_float8(tile.panel + LANES);
            UNROLLED for (int row = 0; row < rows; row++) {
                float value = *(const float *)(tile.x + row * tile.x_stride);
                sums[row][0] += first * value, sums[row][1] += second * value;
            }
        }
        UNROLLED for (int half = 0; half < 2; half++, tile.panel += sizeof(vec))
            UNROLLED for (int row = 0; row < rows; row++)
                out[row][half] += sums[row][half] * (load(tile.panel) * FLOAT8_FACTOR);
    }
}

INLINE void multiply(const Linear *linear, const Tile *tile, const int rows, vec out[][2]) {
    if (linear->format == BFLOAT16) multiply_plain(*tile, rows, BFLOAT16, out);
    else if (linear->format == FLOAT16) multiply_plain(*tile, rows, FLOAT16, out);
    else if (linear->format == FLOAT32) multiply_plain(*tile, rows, FLOAT32, out);
    else if (linear->format == FLOAT8) multiply_float8(*tile, rows, linear->group, out);
    else if (HAS_BFLOAT16) multiply_plain(*tile, rows, BFLOAT16_PAIRS, out);
}

void multiply_float_tile(const Linear *linear, const Tile *tile, int rows, vec out[][2]) {
    WITH_ROWS(rows, FLOAT_TILE_ROWS, multiply(linear, tile, ROWS, out))
}
