// Linear layers: how the work is cut into tiles and shared among threads, and what follows each tile.
#include "panel.h"

EXPORT_SIZE(Linear);
EXPORT_SIZE(Workspace);

// x is cut into blocks of rows of about this size, so that a block stays in the L2 cache while every panel reads it.
#define BLOCK_BYTES (192 << 10)

INLINE int64_t tile_rows(const Linear *linear) {
    return is_integer(linear->format) ? INTEGER_TILE_ROWS : FLOAT_TILE_ROWS;
}

INLINE void multiply_tile(const Linear *linear, const Tile *tile, int rows, vec out[][2]) {
    (is_integer(linear->format) ? multiply_integer_tile : multiply_float_tile)(linear, tile, rows, out);
}

static void add_second_pass(const Linear *linear, Tile tile, int rows, vec sums[][2]) {
    vec more[FLOAT_TILE_ROWS][2];
    tile.x += row_bytes(linear);
    multiply_tile(linear, &tile, rows, more);
    for (int row = 0; row < rows; row++) sums[row][0] += more[row][0], sums[row][1] += more[row][1];
}

// The epilogue for one row and one panel: adds the bias and `add`, applies any gate, and stores the result in y.
INLINE void store_outputs(const Linear *linear, int64_t panel, vec sums[2], const float *add, float *y) {
    int64_t first = panel * (linear->gated ? LANES : PANEL), remaining = linear->outputs - first;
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

// The tiles are of nearly equal height. Each prefetches an equal part of the next panel, so that reading memory overlaps
// with the arithmetic.
void multiply_panel(const Linear *linear, int64_t panel, const float *x, int64_t first, int64_t stop,
                    const Workspace *workspace, Output output) {
    int64_t tiles = ceil_div(stop - first, tile_rows(linear)), passes = reads_x(linear) ? 1 : workspace->passes;
    int64_t add_width = output.width * (linear->gated ? 2 : 1);
    Tile tile = {
        .x_stride = passes * row_bytes(linear),
        .groups = linear->columns / linear->group,
        .stride = ceil_div(group_bytes(linear), tiles),
    };
    tile.x = (reads_x(linear) ? (const char *)x : workspace->prepared) + first * tile.x_stride;
    tile.panel = (const char *)linear->weights + panel * tile.groups * group_bytes(linear);
    tile.ahead = tile.panel + tile.groups * group_bytes(linear);
    for (int64_t row = first; tiles; tiles--) {
        vec sums[FLOAT_TILE_ROWS][2];
        int count = ceil_div(stop - row, tiles);
        multiply_tile(linear, &tile, count, sums);
        if (passes == 2) add_second_pass(linear, tile, count, sums);
        for (int index = 0; index < count; index++, row++) {
            float *y = output.rows ? output.rows[row] : output.y + row * output.width;
            store_outputs(linear, panel, sums[index], output.add ? output.add + row * add_width : NULL, y);
        }
        tile.x += count * tile.x_stride, tile.ahead += tile.groups * tile.stride;
    }
}

void team_multiply(const Linear *linear, const float *x, int64_t rows, const Workspace *workspace, Output output) {
    if (!rows) return;
    int64_t panels = ceil_div(linear->outputs, linear->gated ? LANES : PANEL);
    int64_t blocks = ceil_div(rows, max64(BLOCK_BYTES / row_bytes(linear), 8 * tile_rows(linear)));
    int64_t block_rows = round_up(ceil_div(rows, blocks), tile_rows(linear));
    blocks = ceil_div(rows, block_rows);
    // A guided schedule first gives each thread many consecutive panels, which suits prefetching, and then ever
    // fewer, so that the threads finish together.
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t first = task / panels * block_rows;
        multiply_panel(linear, task % panels, x, first, min64(first + block_rows, rows), workspace, output);
    }
}

void team_linear(const Linear *linear, const float *x, int64_t rows, const Workspace *workspace, Output output) {
    if (!reads_x(linear)) {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < rows; row++) prepare_row(linear, x + row * linear->inputs, workspace, row);
    }
    team_multiply(linear, x, rows, workspace, output);
}

EXPORT void linear(const Linear *linear, const float *x, int64_t rows, const Workspace *workspace, float *y) {
#pragma omp parallel
    team_linear(linear, x, rows, workspace, (Output){.y = y, .width = linear->outputs});
}
