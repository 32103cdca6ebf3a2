// The scan of a recurrent layer: the gated delta rule, or Mamba 2. Python's `ScanInput` gives the formula.
//
// Tokens are taken one by one, so the result does not depend on where a prompt is cut into chunks. The columns of a
// head's state do not affect each other, so a task takes only as many as stay in the first-level cache.
#include <math.h>
#include <string.h>

#include "kernels.h"

#define COLUMNS (4 * LANES)

typedef struct {
    const float *query;      // [row][key head][key_size]
    const float *key;        // The same.
    const float *value;      // [row][head][value_size]
    const float *log_decay;  // [row][head]
    const float *gain;       // The same.
    float *output;           // [row][head][value_size]
    float *states;           // The cache: [block][head][key_size][value_size], after the last token of each block.
    int64_t heads;
    int64_t key_heads;  // Each serves a group of consecutive heads.
    int64_t key_size;
    int64_t value_size;
    int64_t subtracts;  // If not 0, it is the delta rule.
} Scan;

EXPORT_SIZE(Scan);

// Updates and reads `width` columns of one head's state, from column `first` on, for one token.
INLINE void scan_token(const Scan *s, int64_t row, int64_t head, int64_t first, const int64_t width,
                       float *restrict state) {
    int64_t place = row * s->heads + head, key_place = place / (s->heads / s->key_heads);
    const float *query = s->query + key_place * s->key_size, *key = s->key + key_place * s->key_size;
    const float *value = s->value + place * s->value_size + first;
    float decay = expf(s->log_decay[place]), update[COLUMNS] = {0}, output[COLUMNS] = {0};
    if (s->subtracts)
        for (int64_t k = 0; k < s->key_size; k++)
            for (int64_t c = 0; c < width; c++) update[c] += key[k] * state[k * s->value_size + c];
    for (int64_t c = 0; c < width; c++) update[c] = s->gain[place] * (value[c] - decay * update[c]);
    for (int64_t k = 0; k < s->key_size; k++, state += s->value_size)
        for (int64_t c = 0; c < width; c++) {
            state[c] = decay * state[c] + key[k] * update[c];
            output[c] += query[k] * state[c];
        }
    memcpy(s->output + place * s->value_size + first, output, width * sizeof(float));
}

static void scan_run(const Scan *s, const Batch *batch, const Run *run, int64_t head, int64_t first) {
    int64_t width = min64(COLUMNS, s->value_size - first), head_size = s->key_size * s->value_size;
    float *states = s->states + head * head_size + first;
    for (int64_t position = run->start, row = run->row; position < run->stop; position++, row++) {
        const int64_t *block = batch->blocks + run->table + position / batch->tokens_per_block;
        float *state = states + block[0] * s->heads * head_size;
        // A new block goes on from the one before, which keeps its state.
        if (position % batch->tokens_per_block == 0) {
            for (int64_t at = 0; at < head_size; at += s->value_size)
                if (position) memcpy(state + at, states + block[-1] * s->heads * head_size + at, width * sizeof(float));
                else memset(state + at, 0, width * sizeof(float));
        }
        if (width == COLUMNS) scan_token(s, row, head, first, COLUMNS, state);
        else scan_token(s, row, head, first, width, state);
    }
}

// Here a run is all that the step has of a sequence, however long.
EXPORT void scan(const Scan *s, const Batch *batch) {
    int64_t tiles = ceil_div(s->value_size, COLUMNS), per_run = s->heads * tiles;
    WITH_TEAM({
        SHARED(team, task, batch->run_count * per_run, tiles)
            scan_run(s, batch, batch->runs + task / per_run, task % per_run / tiles, task % tiles * COLUMNS);
    });
}
