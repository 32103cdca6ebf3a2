// What the kernels share with each other and with Python, where `structs.py` mirrors each struct.
// Matrices are float32, row after row. A `team_` function is called by every thread of an OpenMP team.
#pragma once

#include "vector.h"

#define EXPORT __attribute__((visibility("default")))
// For each struct that Python fills. Python compares the size with its mirror's when it loads the library.
#define EXPORT_SIZE(type) EXPORT const int64_t sizeof_##type = sizeof(type)

enum { FLOAT32, BFLOAT16, FLOAT16 };

// A weight matrix in panels of two vectors of outputs, as [panel][input][vector][lane], padded with zeros.
// In bfloat16 it is [panel][input][lane][vector], so that a shift and a mask widen both vectors.
typedef struct {
    const void *weights;
    const float *bias;  // [panel][vector][lane], or NULL.
    int64_t inputs, outputs, format;
    int64_t gated;  // A panel is a vector of gates and one of values, and its output silu(gate) * value.
} Linear;

// y = x W^T + bias + add. `add` may be y, or NULL; where gated, a row of it is the gates, then the values.
void team_linear(const Linear *linear, const float *x, int64_t rows, const float *add, float *y);

// A low-rank update of some of a layer's outputs, from `column` on. `down` is NULL for none.
typedef struct {
    const Linear *down, *up;
    int64_t column;
} Update;

// Adds x down^T up^T to rows of y that are `width` apart. One thread calls it, for at most a few dozen rows.
void add_update(const Update *update, const float *x, int64_t rows, float *y, int64_t width);

// A run of one sequence's tokens in the step.
typedef struct {
    int64_t row, start, stop;  // Its first row in the step, and its positions.
    int64_t table;             // Where its sequence's blocks begin in `blocks`.
} Run;

typedef struct {
    const Run *runs;  // Each is at most a few dozen tokens.
    const int64_t *blocks;
    int64_t run_count, tokens_per_block, slots;
} Batch;

typedef struct {
    float *keys, *values;  // The cache, as [kv head][slot][size].
    const float *sinks;    // One for each head, or NULL.
    int64_t heads, kv_heads, key_size, value_size;
    int64_t window;  // 0 for none, like softcap.
    double scaling, softcap;
} Attention;

// A row of `qkv` is a token's queries, keys and values. Caches the last two, and writes [row][head][value_size].
void team_attention(const Attention *attention, const Batch *batch, const float *qkv, float *output);
