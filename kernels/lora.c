// LoRA updates, in float32 whatever the precision of the model's own weights.
#include "panel.h"

EXPORT_SIZE(Update);

// y += x up^T for one tile of rows. `up` must be in float32, with no partial panel. Its inputs are only as many as the
// adapter's rank, so the overhead of `multiply_panel` for each tile would dominate. Here the sums start from y, which
// leaves no epilogue, and one call covers all panels.
INLINE void add_up_projection(const Linear *up, const float *x, const int rows, float *y, int64_t width) {
    const float *weights = up->weights;
    for (int64_t column = 0; column < up->outputs; column += PANEL) {
        vec sums[FLOAT_TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++)
            sums[row][0] = load(y + row * width + column), sums[row][1] = load(y + row * width + column + LANES);
        for (int64_t input = 0; input < up->inputs; input++, weights += PANEL) {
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
    for (int64_t panel = 0; panel < ceil_div(up->inputs, PANEL); panel++)
        multiply_panel(update->down, panel, x, 0, rows, NULL, (Output){.y = low_rank, .width = up->inputs});
    y += update->column;
    if (up->format != FLOAT32 || up->outputs % PANEL) {
        for (int64_t panel = 0; panel < ceil_div(up->outputs, PANEL); panel++)
            multiply_panel(up, panel, low_rank, 0, rows, NULL, (Output){.y = y, .add = y, .width = width});
        return;
    }
    for (int64_t row = 0; row < rows; row += FLOAT_TILE_ROWS) {
        WITH_ROWS(min64(rows - row, FLOAT_TILE_ROWS), FLOAT_TILE_ROWS,
                  add_up_projection(up, low_rank + row * up->inputs, ROWS, y + row * width, width))
    }
}
