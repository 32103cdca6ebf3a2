// Writes new rows of floats into a packed matrix, for a weight update. `panel.h` gives the layouts.
#include "panel.h"

#define INT8_GROUP 32  // The columns that share a scale.

// Consecutive rows of the matrix that a layer was packed from.
typedef struct {
    const char *values;      // [row][input]
    const int64_t *sources;  // [panel][vector][lane]: the row of `values` for each output, or -1 to leave it as it is.
    int64_t panels;
    int64_t format;  // Of `values`: FLOAT32, BFLOAT16 or FLOAT16. They are rounded if the layer's is narrower.
} NewRows;

EXPORT_SIZE(NewRows);

// Each round puts the even lanes of two vectors into one, and their odd lanes into another.
INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
        UNROLLED for (int k = 0; k < LANES / 2; k++)
            split_lanes(square[2 * k], square[2 * k + 1], next + k, next + LANES / 2 + k);
        UNROLLED for (int k = 0; k < LANES; k++) square[k] = next[k];
    }
}

INLINE void store_bits(char *to, uvec bits, uvec mask) { store(to, (vec)((bits & mask) | ((uvec)load(to) & ~mask))); }

// Stores `count` columns of one of a panel's two vectors, in the lanes that are `given`. `to` is their first group.
INLINE void store_columns(int format, char *to, int half, const vec *columns, int64_t count, ivec given) {
    UNROLLED for (int column = 0; column < LANES; column++) {
        if (column >= count) break;
        if (format == FLOAT32) {
            store_bits(to + (2 * column + half) * sizeof(vec), (uvec)columns[column], (uvec)given);
        } else if (format == FLOAT16) {
            char *own = to + (2 * column + half) * sizeof(halves);
            store_float16(own, choose(given, columns[column], load_float16(own)));
        } else {  // A lane has two numbers: those of the two vectors, or in pairs, those of two columns.
            int is_pairs = format == BFLOAT16_PAIRS, shift = (is_pairs ? column % 2 : half) ? 0 : 16;
            store_bits(to + (is_pairs ? column / 2 * 2 + half : column) * sizeof(vec),
                       (uvec)round_to_bfloat16(columns[column]) >> shift, ((uvec)given & 0xffff0000) >> shift);
        }
    }
}

// A panel's rows of `values`, by [vector][lane].
typedef struct {
    const char *from[2][LANES];
    ivec given[2];  // All ones in the lanes that have a row.
    int has_rows[2];
} PanelRows;

INLINE PanelRows find_rows(const NewRows *rows, int64_t panel, int64_t row_bytes) {
    PanelRows found = {0};
    for (int half = 0; half < 2; half++)
        for (int lane = 0; lane < LANES; lane++) {
            int64_t row = rows->sources[(2 * panel + half) * LANES + lane];
            found.from[half][lane] = rows->values + max64(row, 0) * row_bytes;
            found.has_rows[half] |= found.given[half][lane] = -(row >= 0);
        }
    return found;
}

// Reads `count` columns of one of a panel's vectors, from the column `first` on. Those past `count` are 0.
INLINE void load_columns(int source, const Linear *linear, const char *const from[LANES], int64_t first, int64_t count,
                         vec columns[LANES]) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        const char *start = from[lane] + first * size_of(source);
        prefetch(start + PANEL * linear->inputs * size_of(source), 1);  // For the next panel.
        columns[lane] = count > 0 ? load_partial_as(source, start, count) : splat(0);
    }
    transpose(columns);
}

INLINE void store_floats(int source, int format, const Linear *linear, const PanelRows *rows, int64_t panel,
                         int64_t first, int64_t count) {
    char *to = (char *)linear->weights + (panel * linear->columns + first) * PANEL * size_of(format);
    UNROLLED for (int half = 0; half < 2; half++) {
        if (!rows->has_rows[half]) continue;
        vec columns[LANES];
        load_columns(source, linear, rows->from[half], first, count, columns);
        store_columns(format, to, half, columns, count, rows->given[half]);
    }
}

INLINE vec clamp_lanes(vec value, float low, float high) {
    return -max_lanes(-max_lanes(value, splat(low)), splat(-high));
}

// Rounds 32 columns of LANES rows to INT8, with a scale for each row. It gives the bits of `quantize` in rounding.py.
INLINE void store_int8_group(char *to, int half, const vec columns[INT8_GROUP], ivec given) {
    vec largest = {0};
    UNROLLED for (int column = 0; column < INT8_GROUP; column++)
        largest = max_magnitude(largest, magnitude(columns[column]));
    char *scales = to + code_bytes(INT8, INT8_GROUP) + half * sizeof(halves);
    store_float16(scales, choose(given, largest / 127, load_float16(scales)));
    vec scale = load_float16(scales), factor = choose(scale == 0, scale, 1 / scale);
    for (int quad = 0; quad < INT8_GROUP / 4; quad++) {
        uvec codes = {0};
        UNROLLED for (int k = 0; k < 4; k++) {
            vec value = clamp_lanes(columns[4 * quad + k] * factor, -128, 127);
            codes |= ((uvec)(value + (ROUNDER + 128)) & 0xff) << 8 * k;
        }
        store_bits(to + (2 * quad + half) * sizeof(vec), codes, (uvec)given);
    }
}

INLINE void store_int8(int source, const Linear *linear, const PanelRows *rows, int64_t panel, int64_t first,
                       int64_t count) {
    char *to = (char *)linear->weights + (panel * linear->columns + first) / INT8_GROUP * group_bytes(linear);
    for (int half = 0; half < 2; half++) {
        if (!rows->has_rows[half]) continue;
        vec columns[INT8_GROUP];
        for (int done = 0; done < INT8_GROUP; done += LANES)
            load_columns(source, linear, rows->from[half], first + done, min64(count - done, LANES), columns + done);
        store_int8_group(to, half, columns, rows->given[half]);
    }
}

// Stores `count` columns of a panel, from the column `first` on: at most a group in INT8, and LANES otherwise.
INLINE void store_step(int source, int format, const Linear *linear, const PanelRows *rows, int64_t panel,
                       int64_t first, int64_t count) {
    if (format == INT8) store_int8(source, linear, rows, panel, first, count);
    else store_floats(source, format, linear, rows, panel, first, count);
}

// `source` is the format of the new values, and `format` is the layer's.
INLINE void store_panel_as(int source, int format, const Linear *linear, const NewRows *new_rows, int64_t panel) {
    Linear own = *linear;  // The compiler would read the original's fields again after every store.
    PanelRows rows = find_rows(new_rows, panel, own.inputs * size_of(source));
    int64_t step = format == INT8 ? INT8_GROUP : LANES, whole = own.inputs / step * step, rest = own.inputs - whole;
    for (int64_t first = 0; first < whole; first += step) store_step(source, format, &own, &rows, panel, first, step);
    if (rest) store_step(source, format, &own, &rows, panel, whole, rest);
}

// A trainer's usual formats are passed as constants. That takes the branches out of the loops, and halves their time.
static void store_panel(const Linear *linear, const NewRows *rows, int64_t panel) {
    if (rows->format == FLOAT32 && linear->format == FLOAT32) store_panel_as(FLOAT32, FLOAT32, linear, rows, panel);
    else if (rows->format == FLOAT32 && linear->format == INT8) store_panel_as(FLOAT32, INT8, linear, rows, panel);
    else if (rows->format == BFLOAT16 && linear->format == BFLOAT16)
        store_panel_as(BFLOAT16, BFLOAT16, linear, rows, panel);
    else store_panel_as(rows->format, linear->format, linear, rows, panel);
}

// The layer's format must be FLOAT32, BFLOAT16, FLOAT16, BFLOAT16_PAIRS, or INT8 with no offsets and no order.
EXPORT void store_rows(const Linear *linear, const NewRows *rows) {
    WITH_TEAM(SHARED(team, panel, rows->panels, rows->panels) store_panel(linear, rows, panel));
}
