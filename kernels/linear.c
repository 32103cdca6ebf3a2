// Linear layers: how the work is cut into tiles and shared among threads, and what follows each tile.
#include "panel.h"

EXPORT_SIZE(Linear);
EXPORT_SIZE(Workspace);

#define BLOCK_BYTES (192 << 10)  // x is cut into blocks of rows of about this size.

INLINE int64_t tile_rows(const Linear *linear) {
    return is_integer(linear->format) ? INTEGER_TILE_ROWS : FLOAT_TILE_ROWS;
}

INLINE int64_t panel_count(const Linear *linear) { return ceil_div(linear->outputs, linear->gated ? LANES : PANEL); }

int64_t block_rows(const Linear *linear) { return max64(BLOCK_BYTES / row_bytes(linear), 8 * tile_rows(linear)); }

INLINE void multiply_tile(const Linear *linear, const Tile *tile, int rows, vec out[][2]) {
    (is_integer(linear->format) ? multiply_integer_tile : multiply_float_tile)(linear, tile, rows, out);
}

static void add_second_pass(const Linear *linear, Tile tile, int rows, vec sums[][2]) {
    vec more[FLOAT_TILE_ROWS][2];
    tile.x += row_bytes(linear);
    multiply_tile(linear, &tile, rows, more);
    for (int row = 0; row < rows; row++) sums[row][0] += more[row][0], sums[row][1] += more[row][1];
}

INLINE float *row_of_y(const Output *output, int64_t row) {
    return output->rows ? output->rows[row] : output->y + row * output->width;
}

INLINE vec apply_gate(const Linear *linear, vec gate, vec up) {
    float limit = linear->limit, alpha = linear->alpha;
    if (!limit) return gate * sigmoid(gate) * up;
    gate = choose(gate > limit, splat(limit), gate);
    up = choose(up > limit, splat(limit), choose(up < -limit, splat(-limit), up));
    return gate * sigmoid(alpha * gate) * (up + 1.f);
}

// The epilogue of a tile: adds the bias and `add`, applies any gate, and stores the result in y. `first` is the panel's
// first output, and `count` how many outputs it has.
INLINE void store_outputs(const Linear *linear, const int gated, int64_t first, int64_t count, vec sums[][2],
                          const Output *output, int64_t first_row, int rows) {
    const float *bias = linear->bias ? linear->bias + first * (1 + gated) : NULL;
    int64_t second = gated ? linear->outputs : LANES, second_count = gated ? count : count - LANES;
    for (int row = 0; row < rows; row++) {
        float *y = row_of_y(output, first_row + row) + first;
        vec a = sums[row][0], b = sums[row][1];
        if (bias) a += load(bias), b += load(bias + LANES);
        if (output->add) {
            const float *add = output->add + (first_row + row) * output->width * (1 + gated) + first;
            a += load_partial(add, count), b += load_partial(add + second, second_count);
        }
        store_partial(y, gated ? apply_gate(linear, a, b) : a, count);
        if (!gated) store_partial(y + LANES, b, second_count);
    }
}

INLINE void store_tile(const Linear *linear, int64_t panel, vec sums[][2], const Output *output, int64_t first_row,
                       int rows) {
    int64_t width = linear->gated ? LANES : PANEL, column = panel * width, left = linear->outputs - column;
    // A constant width lets the compiler drop the partial stores, which only the last panel needs.
    if (left >= width && linear->gated) store_outputs(linear, 1, column, LANES, sums, output, first_row, rows);
    else if (left >= width) store_outputs(linear, 0, column, PANEL, sums, output, first_row, rows);
    else store_outputs(linear, !!linear->gated, column, left, sums, output, first_row, rows);
}

// The tiles are of nearly equal height. Each prefetches an equal part of the next panel, so that reading memory
// overlaps with the arithmetic.
void multiply_panel(const Linear *linear, int64_t panel, const float *x, int64_t first, int64_t stop,
                    const Workspace *workspace, Output output) {
    int64_t tiles = ceil_div(stop - first, tile_rows(linear)), passes = reads_x(linear) ? 1 : workspace->passes;
    int64_t width = linear->gated ? LANES : PANEL, column = panel * width;
    Tile tile = {
        .x_stride = passes * row_bytes(linear),
        .groups = linear->columns / linear->group,
        .ahead_step = ceil_div(group_bytes(linear), tiles),
    };
    tile.x = (reads_x(linear) ? (const char *)x : workspace->prepared) + first * tile.x_stride;
    tile.panel = (const char *)linear->weights + panel * tile.groups * group_bytes(linear);
    tile.ahead = tile.panel + tile.groups * group_bytes(linear);
    for (int64_t row = first; tiles; tiles--) {
        vec sums[FLOAT_TILE_ROWS][2];
        int count = ceil_div(stop - row, tiles);
        for (int index = 0; index < count; index++)
            prefetch(row_of_y(&output, row + index) + column, width * sizeof(float));
        multiply_tile(linear, &tile, count, sums);
        if (passes == 2) add_second_pass(linear, tile, count, sums);
        store_tile(linear, panel, sums, &output, row, count);
        row += count, tile.x += count * tile.x_stride, tile.ahead += tile.groups * tile.ahead_step;
    }
}

// One row of x times STREAMS panels of integer weights: `first`, and each `apart` after the last.
//
// With one row, the time goes to reading the weights. A core reads faster from two distant places at once than from
// one, since its prefetcher runs ahead in each. On Zen 3, prefetch instructions take that gain away.
static void multiply_streams(const Linear *linear, int64_t first, int64_t apart, const Workspace *workspace,
                             Output output) {
    Tile tile = {.x = workspace->prepared, .groups = linear->columns / linear->group};
    int64_t panel_bytes = tile.groups * group_bytes(linear);
    tile.panel = (const char *)linear->weights + first * panel_bytes;
    vec sums[STREAMS][2], more[STREAMS][2];
    multiply_integer_streams(linear, &tile, apart * panel_bytes, sums);
    if (workspace->passes == 2) {
        tile.x += row_bytes(linear);
        multiply_integer_streams(linear, &tile, apart * panel_bytes, more);
        for (int s = 0; s < STREAMS; s++) sums[s][0] += more[s][0], sums[s][1] += more[s][1];
    }
    for (int s = 0; s < STREAMS; s++) store_tile(linear, first + s * apart, sums + s, &output, 0, 1);
}

int64_t bundle_count(const Linear *linear) { return ceil_div(panel_count(linear), STREAMS); }

void multiply_bundle(const Linear *linear, int64_t bundle, const float *x, int64_t rows, const Workspace *workspace,
                     Output output) {
    int64_t panels = panel_count(linear), apart = panels / STREAMS;
    if (rows == 1 && is_integer(linear->format) && bundle < apart) {
        multiply_streams(linear, bundle, apart, workspace, output);
        return;
    }
    for (int64_t panel = bundle * STREAMS; panel < min64((bundle + 1) * STREAMS, panels); panel++)
        multiply_panel(linear, panel, x, 0, rows, workspace, output);
}

void team_multiply(Team *team, const Linear *linear, const float *x, int64_t rows, const Workspace *workspace,
                   Output output) {
    if (!rows) return;
    int64_t panels = panel_count(linear);
    // Bundles are larger tasks than panels, so the threads finish together only if each gets a few.
    if (rows == 1 && is_integer(linear->format) && panels / STREAMS >= 4 * team->threads) {
        SHARED(team, bundle, bundle_count(linear), panels) multiply_bundle(linear, bundle, x, 1, workspace, output);
        return;
    }
    int64_t blocks = ceil_div(rows, block_rows(linear)), height = round_up(ceil_div(rows, blocks), tile_rows(linear));
    blocks = ceil_div(rows, height);
    SHARED(team, task, blocks * panels, panels) {
        int64_t first = task / panels * height;
        multiply_panel(linear, task % panels, x, first, min64(first + height, rows), workspace, output);
    }
}

void team_linear(Team *team, const Linear *linear, const float *x, int64_t rows, const Workspace *workspace,
                 Output output) {
    if (!reads_x(linear)) SHARED(team, row, rows, rows) prepare_row(linear, x + row * linear->inputs, workspace, row);
    team_multiply(team, linear, x, rows, workspace, output);
}

EXPORT void linear(const Linear *linear, const float *x, int64_t rows, const Workspace *workspace, float *y) {
    Output output = {.y = y, .width = linear->outputs};
    WITH_TEAM(team_linear(team, linear, x, rows, workspace, output));
}
