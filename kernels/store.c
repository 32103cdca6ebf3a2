// Writes new rows of floats into a packed matrix, for a weight update. `panel.h` gives the layouts.
#include "panel.h"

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
    for (int column = 0; column < count; column++) {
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

static void store_panel(const Linear *linear, const NewRows *rows, int64_t panel) {
    int64_t size = size_of(rows->format), column_bytes = PANEL * size_of(linear->format);
    const char *from[2][LANES];
    ivec given[2];
    int has_rows[2] = {0};
    for (int half = 0; half < 2; half++)
        for (int lane = 0; lane < LANES; lane++) {
            int64_t row = rows->sources[(2 * panel + half) * LANES + lane];
            from[half][lane] = rows->values + max64(row, 0) * linear->inputs * size;
            has_rows[half] |= given[half][lane] = -(row >= 0);
        }
    for (int64_t first = 0; first < linear->inputs; first += LANES)
        for (int half = 0; half < 2; half++) {
            if (!has_rows[half]) continue;
            int64_t count = min64(LANES, linear->inputs - first);
            char *to = (char *)linear->weights + (panel * linear->columns + first) * column_bytes;
            vec square[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++) {
                prefetch(from[half][lane] + first * size + PANEL * linear->inputs * size, 1);
                square[lane] = load_partial_as(rows->format, from[half][lane] + first * size, count);
            }
            prefetch(to + linear->columns * column_bytes + half * LANES * column_bytes / 2, LANES * column_bytes / 2);
            transpose(square);
            store_columns(linear->format, to, half, square, count, given[half]);
        }
}

// The layer's format must be FLOAT32, BFLOAT16, FLOAT16 or BFLOAT16_PAIRS.
EXPORT void store_rows(const Linear *linear, const NewRows *rows) {
    WITH_TEAM(SHARED(team, panel, rows->panels, rows->panels) store_panel(linear, rows, panel));
}
