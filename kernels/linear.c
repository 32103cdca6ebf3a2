// Linear layers and LoRA updates in float32. Weights that are stored in 16 bits are converted in registers.
//
// The innermost unit of work is a tile: a few rows of x times one panel of the weights (see `Linear`), with the sums
// held in registers.
#include <omp.h>

#include "kernels.h"

EXPORT_SIZE(Linear);
EXPORT_SIZE(Update);

// The most rows in a tile. Two vectors of sums for each row, and the weights, then fill the SIMD registers.
#define TILE_ROWS (LANES == 16 ? 8 : 6)
// x is cut into blocks of rows of about this size, so that a block stays in the L2 cache while every panel reads it.
#define BLOCK_BYTES (192 << 10)
// A dot product is summed in chunks of this many inputs. One running sum over all inputs would have several times the
// rounding error of torch's.
#define INPUT_CHUNK 192

// The size of one panel's weights for one input.
INLINE int64_t bytes_per_input(int64_t format) { return 2 * LANES * (format == FLOAT32 ? 4 : 2); }

// Loads one panel's two vectors of weights for one input, as float32.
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

typedef struct {
    const float *x;     // The tile's first row.
    const char *panel;  // The panel's weights.
    const char *ahead;  // Where the tile starts to prefetch, in the next panel.
    int64_t inputs;     // The width of a row of x.
    int64_t stride;     // How many bytes the prefetch advances for each input.
} Tile;

// out[row] = that row of x times the panel. `rows` and `format` must be compile-time constants.
INLINE void multiply_tile(Tile tile, const int rows, const int format, vec out[][2]) {
    for (int64_t start = 0; start < tile.inputs; start += INPUT_CHUNK) {
        vec sums[TILE_ROWS][2] = {0};
        int64_t stop = min64(start + INPUT_CHUNK, tile.inputs);
        _Pragma("GCC unroll 2") for (int64_t input = start; input < stop; input++) {
            vec first, second;
            load_weights(tile.panel + input * bytes_per_input(format), format, &first, &second);
            __builtin_prefetch(tile.ahead + input * tile.stride, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                float value = tile.x[row * tile.inputs + input];
                sums[row][0] += first * value, sums[row][1] += second * value;
            }
        }
        if (start)
            UNROLLED for (int row = 0; row < rows; row++) sums[row][0] += out[row][0], sums[row][1] += out[row][1];
        UNROLLED for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
    }
}

// Calls a copy of `multiply_tile` that is specialized for the format and the number of rows. The compiler can keep the
// sums in registers only if it knows both.
static __attribute__((noinline)) void dispatch_tile(Tile tile, int rows, int format, vec out[][2]) {
#define ROWS(count)                                                           \
    if (count <= TILE_ROWS && rows == count) {                                \
        if (format == BFLOAT16) multiply_tile(tile, count, BFLOAT16, out);    \
        else if (format == FLOAT16) multiply_tile(tile, count, FLOAT16, out); \
        else multiply_tile(tile, count, FLOAT32, out);                        \
    }
    ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8)
}

// The epilogue for one row and one panel: adds the bias and `add`, applies any gate, and stores the result in y.
INLINE void store_outputs(const Linear *linear, int64_t panel, vec sums[2], const float *add, float *y) {
    int64_t first = panel * (linear->gated ? LANES : 2 * LANES), remaining = linear->outputs - first;
    for (int half = 0; half < 2; half++) {
        if (linear->bias) sums[half] += load(linear->bias + (2 * panel + half) * LANES);
        if (linear->gated) {
            if (add) sums[half] += load_partial(add + half * linear->outputs + first, remaining);
        } else {
            if (add) sums[half] += load_partial(add + first + half * LANES, remaining - half * LANES);
            store_partial(y + first + half * LANES, sums[half], remaining - half * LANES);
        }
    }
    if (linear->gated) store_partial(y + first, sums[0] * sigmoid(sums[0]) * sums[1], remaining);
}

// Computes one panel's outputs for all rows, in tiles of nearly equal height. The rows of y are `width` floats apart.
// Each tile prefetches an equal part of the next panel, so that reading memory overlaps with the arithmetic.
static void multiply_panel(const Linear *linear, int64_t panel, const float *x, int64_t rows, const float *add,
                           float *y, int64_t width) {
    int64_t inputs = linear->inputs, input_bytes = bytes_per_input(linear->format), tiles = ceil_div(rows, TILE_ROWS);
    int64_t add_width = width * (linear->gated ? 2 : 1);
    const char *weights = (const char *)linear->weights + panel * inputs * input_bytes;
    Tile tile = {x, weights, weights + inputs * input_bytes, inputs, ceil_div(input_bytes, tiles)};
    for (int64_t row = 0; tiles; tiles--) {
        vec sums[TILE_ROWS][2];
        int count = ceil_div(rows - row, tiles);
        dispatch_tile(tile, count, linear->format, sums);
        for (int index = 0; index < count; index++, row++)
            store_outputs(linear, panel, sums[index], add ? add + row * add_width : NULL, y + row * width);
        tile.x += count * inputs, tile.ahead += inputs * tile.stride;
    }
}

void team_linear(const Linear *linear, const float *x, int64_t rows, const float *add, float *y) {
    if (!rows) return;
    int64_t panels = ceil_div(linear->outputs, linear->gated ? LANES : 2 * LANES);
    int64_t add_width = linear->outputs * (linear->gated ? 2 : 1);
    int64_t blocks = ceil_div(rows, max64(BLOCK_BYTES / (4 * linear->inputs), 8 * TILE_ROWS));
    int64_t block_rows = ceil_div(ceil_div(rows, blocks), TILE_ROWS) * TILE_ROWS;
    blocks = ceil_div(rows, block_rows);
    // A guided schedule first gives each thread many consecutive panels, which suits prefetching, and then ever
    // fewer, so that the threads finish together.
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t row = task / panels * block_rows;
        multiply_panel(linear, task % panels, x + row * linear->inputs, min64(block_rows, rows - row),
                       add ? add + row * add_width : NULL, y + row * linear->outputs, linear->outputs);
    }
}

// y += x up^T for one tile of rows. `up` must be in float32, with no partial panel. Its inputs are only as many as the
// adapter's rank, so the overhead of `multiply_panel` for each tile would dominate. Here the sums start from y, which
// leaves no epilogue, and one call covers all panels.
INLINE void add_up_projection(const Linear *up, const float *x, const int rows, float *y, int64_t width) {
    const float *weights = up->weights;
    for (int64_t column = 0; column < up->outputs; column += 2 * LANES) {
        vec sums[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++)
            sums[row][0] = load(y + row * width + column), sums[row][1] = load(y + row * width + column + LANES);
        for (int64_t input = 0; input < up->inputs; input++, weights += 2 * LANES) {
            vec first = load(weights), second = load(weights + LANES);
            __builtin_prefetch(weights + 1024, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                float value = x[row * up->inputs + input];
                sums[row][0] += first * value, sums[row][1] += second * value;
            }
        }
        UNROLLED for (int row = 0; row < rows; row++)
            for (int half = 0; half < 2; half++)
                store_partial(y + row * width + column + half * LANES, sums[row][half], LANES);
    }
}

void add_update(const Update *update, const float *x, int64_t rows, float *y, int64_t width) {
    const Linear *up = update->up;
    float low_rank[rows * up->inputs];
    for (int64_t panel = 0; panel < ceil_div(up->inputs, 2 * LANES); panel++)
        multiply_panel(update->down, panel, x, rows, NULL, low_rank, up->inputs);
    y += update->column;
    if (up->format != FLOAT32 || up->outputs % (2 * LANES)) {
        for (int64_t panel = 0; panel < ceil_div(up->outputs, 2 * LANES); panel++)
            multiply_panel(up, panel, low_rank, rows, y, y, width);
        return;
    }
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
#define UP_ROWS(count)                                               \
    if (count <= TILE_ROWS && min64(rows - row, TILE_ROWS) == count) \
        add_up_projection(up, low_rank + row * up->inputs, count, y + row * width, width);
        UP_ROWS(1) UP_ROWS(2) UP_ROWS(3) UP_ROWS(4) UP_ROWS(5) UP_ROWS(6) UP_ROWS(7) UP_ROWS(8)
    }
}

EXPORT void linear(const Linear *linear, const float *x, int64_t rows, float *y) {
#pragma omp parallel
    team_linear(linear, x, rows, NULL, y);
}

EXPORT int64_t lanes(void) { return LANES; }

// How many of the builds this CPU can run, in the order portable, AVX2, AVX-512. Call it in the portable build, which
// is the only one that is safe on every CPU.
EXPORT int64_t instruction_sets(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? 3 : 2;
#endif
    return 1;
}
