// Matrix products in float32, with weights that are widened in registers.
#include <omp.h>

#include "kernels.h"

EXPORT_SIZE(Linear);
EXPORT_SIZE(Update);

#define TILE_ROWS (LANES == 16 ? 8 : 6)  // Two sums for each row, and the weights, fill the registers.
#define BLOCK_BYTES (192 << 10)          // Of x. It stays in the second-level cache while the panels pass.
#define STRETCH 192                      // Inputs that are summed apart.

// Bytes of a panel for one input.
INLINE int64_t line_bytes(int64_t format) { return 2 * LANES * (format == FLOAT32 ? 4 : 2); }

INLINE void widen(const char *line, int format, vec *first, vec *second) {
    if (format == BFLOAT16) {
        uvec pairs = (uvec)load(line);
        *first = (vec)(pairs << 16), *second = (vec)(pairs & 0xffff0000);
    } else if (format == FLOAT16) {
        *first = load_float16(line), *second = load_float16(line + 2 * LANES);
    } else {
        *first = load(line), *second = load(line + 4 * LANES);
    }
}

// Some rows of x against one panel. For each input it also asks for `stride` more bytes at `ahead`.
typedef struct {
    const float *x;
    const char *panel, *ahead;
    int64_t inputs, stride;
} Tile;

// One running sum over all inputs would round several times as much as torch does, so each stretch has its own.
INLINE void multiply(Tile tile, const int rows, const int format, vec out[][2]) {
    for (int64_t start = 0; start < tile.inputs; start += STRETCH) {
        vec sums[TILE_ROWS][2] = {0};
        int64_t stop = least(start + STRETCH, tile.inputs);
        _Pragma("GCC unroll 2") for (int64_t input = start; input < stop; input++) {
            vec first, second;
            widen(tile.panel + input * line_bytes(format), format, &first, &second);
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

// A copy of the loop for each format and number of rows keeps the sums in registers.
static __attribute__((noinline)) void multiply_any(Tile tile, int rows, int format, vec out[][2]) {
#define ROWS(count)                                                        \
    if (count <= TILE_ROWS && rows == count) {                             \
        if (format == BFLOAT16) multiply(tile, count, BFLOAT16, out);      \
        else if (format == FLOAT16) multiply(tile, count, FLOAT16, out);   \
        else multiply(tile, count, FLOAT32, out);                          \
    }
    ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8)
}

// Writes one row's share of a panel.
INLINE void finish(const Linear *linear, int64_t panel, vec sums[2], const float *add, float *y) {
    int64_t first = panel * (linear->gated ? LANES : 2 * LANES), left = linear->outputs - first;
    for (int half = 0; half < 2; half++) {
        if (linear->bias) sums[half] += load(linear->bias + (2 * panel + half) * LANES);
        if (linear->gated) {
            if (add) sums[half] += load_some(add + half * linear->outputs + first, left);
        } else {
            if (add) sums[half] += load_some(add + first + half * LANES, left - half * LANES);
            store_some(y + first + half * LANES, sums[half], left - half * LANES);
        }
    }
    if (linear->gated) store_some(y + first, sums[0] * sigmoid(sums[0]) * sums[1], left);
}

// All rows against one panel. Each tile fetches its share of the next panel, so memory and arithmetic overlap.
static void run_panel(const Linear *linear, int64_t panel, const float *x, int64_t rows, const float *add, float *y,
                      int64_t width) {
    int64_t inputs = linear->inputs, line = line_bytes(linear->format), tiles = pieces(rows, TILE_ROWS);
    int64_t add_width = width * (linear->gated ? 2 : 1);
    const char *weights = (const char *)linear->weights + panel * inputs * line;
    Tile tile = {x, weights, weights + inputs * line, inputs, pieces(line, tiles)};
    for (int64_t row = 0; tiles; tiles--) {
        vec sums[TILE_ROWS][2];
        int count = pieces(rows - row, tiles);
        multiply_any(tile, count, linear->format, sums);
        for (int index = 0; index < count; index++, row++)
            finish(linear, panel, sums[index], add ? add + row * add_width : NULL, y + row * width);
        tile.x += count * inputs, tile.ahead += inputs * tile.stride;
    }
}

void team_linear(const Linear *linear, const float *x, int64_t rows, const float *add, float *y) {
    if (!rows) return;
    int64_t panels = pieces(linear->outputs, linear->gated ? LANES : 2 * LANES);
    int64_t add_width = linear->outputs * (linear->gated ? 2 : 1);
    int64_t blocks = pieces(rows, most(BLOCK_BYTES / (4 * linear->inputs), 8 * TILE_ROWS));
    int64_t block_rows = pieces(pieces(rows, blocks), TILE_ROWS) * TILE_ROWS;
    blocks = pieces(rows, block_rows);
    // Guided: long runs of panels suit the prefetcher, and the last short ones even the threads out.
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t row = task / panels * block_rows;
        run_panel(linear, task % panels, x + row * linear->inputs, least(block_rows, rows - row),
                  add ? add + row * add_width : NULL, y + row * linear->outputs, linear->outputs);
    }
}

// An update has so few inputs that a tile is over at once. So its sums start from y, and one call does all panels.
INLINE void raise_rows(const Linear *up, const float *x, const int rows, float *y, int64_t width) {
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
            for (int half = 0; half < 2; half++) store_some(y + row * width + column + half * LANES, sums[row][half], LANES);
    }
}

void add_update(const Update *update, const float *x, int64_t rows, float *y, int64_t width) {
    const Linear *up = update->up;
    float narrow[rows * up->inputs];
    for (int64_t panel = 0; panel < pieces(up->inputs, 2 * LANES); panel++)
        run_panel(update->down, panel, x, rows, NULL, narrow, up->inputs);
    y += update->column;
    if (up->format != FLOAT32 || up->outputs % (2 * LANES)) {
        for (int64_t panel = 0; panel < pieces(up->outputs, 2 * LANES); panel++)
            run_panel(up, panel, narrow, rows, y, y, width);
        return;
    }
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
#define RAISE(count) \
    if (count <= TILE_ROWS && least(rows - row, TILE_ROWS) == count) raise_rows(up, narrow + row * up->inputs, count, y + row * width, width);
        RAISE(1) RAISE(2) RAISE(3) RAISE(4) RAISE(5) RAISE(6) RAISE(7) RAISE(8)
    }
}

EXPORT void linear(const Linear *linear, const float *x, int64_t rows, float *y) {
#pragma omp parallel
    team_linear(linear, x, rows, NULL, y);
}

EXPORT int64_t lanes(void) { return LANES; }

// How many of portable, AVX2 and AVX-512 this CPU can run. Ask the portable build.
EXPORT int64_t instruction_sets(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return __builtin_cpu_supports("avx512f") ? 3 : 2;
#endif
    return 1;
}
