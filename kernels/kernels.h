// What the kernels share with each other and with Python, where `structs.py` mirrors each struct.
//
// Activations are row-major float32 matrices, with a row for each token of the step. A function that takes a `Team`
// must be called by each of its threads. They share its work, and none returns before all of that work is done.
#pragma once

#include "team.h"
#include "vector.h"

#define EXPORT __attribute__((visibility("default")))
// For each struct that Python fills. Python compares the size with its mirror's when it loads the library.
#define EXPORT_SIZE(type) EXPORT const int64_t sizeof_##type = sizeof(type)

// How weights are stored. The first three are also the formats of the KV cache.
enum {
    FLOAT32,
    BFLOAT16,
    FLOAT16,
    FLOAT8,          // e4m3, with a scale for each group. Up to here, weights are widened and the math is float32.
    BFLOAT16_PAIRS,  // Activations are rounded to bfloat16 too. Only for builds with a bfloat16 dot product.
    INT8,            // Activations are rounded to int8, with a scale for each group, and multiplied as integers.
    INT4,            // The same, with weights of 4 bits.
};

// A linear layer, packed for the kernels. Its outputs are grouped into panels of two SIMD vectors each, and the last
// panel is padded with zeros. `panel.h` gives a panel's layout in each format.
typedef struct {
    const void *weights;  // One panel after another.
    const float *bias;    // [panel][vector][lane], or NULL.
    // For each column, the input that it multiplies, or -1 for none. NULL if column i multiplies input i.
    const int32_t *order;
    int64_t inputs;       // The width of a row of x: in_features.
    int64_t columns;      // The weights for each output: `inputs`, and padding up to whole groups.
    int64_t outputs;      // The width of a row of y, without padding: out_features.
    int64_t format;       // From the enum above.
    int64_t group;        // Columns that are stored together: 1 for plain floats, 2 for pairs, 16 or 32 with a scale.
    int64_t has_offsets;  // Whether each group of integer weights has an offset as well as a scale.
    // If not 0, this is an MLP's gate_proj and up_proj in one. A panel's first vector is gate_proj's, its second is
    // up_proj's, and its output is one vector: silu(gate) * up. `outputs` is then the width of either projection.
    int64_t gated;
    // If not 0, the gate is gpt-oss's. `gate` is clamped from above and `up` from both sides, and the output is
    // gate * sigmoid(alpha * gate) * (up + 1).
    double limit;
    double alpha;
} Linear;

// Where a linear layer keeps the rows of x in the form in which it multiplies them.
typedef struct {
    char *prepared;  // Room for `passes` times the layer's `prepared_bytes`, for each row.
    // Usually 1. With 2, a second pass rounds and multiplies the residual that the first one left. The result is then
    // nearly float32's, which lets the check at load tell a small fault from rounding.
    int64_t passes;
} Workspace;

// Where a linear layer's result goes: y = x W^T + bias + add.
typedef struct {
    float *y;
    float *const *rows;  // If not NULL, the address of each row of y.
    // NULL, or another matrix, or y itself. For a gated layer it is added before the activation, so its rows are twice
    // as wide as those of y: gate_proj's columns, then up_proj's.
    const float *add;
    int64_t width;  // How many floats apart the rows of y are.
} Output;

// Puts one row of x into the workspace, if the layer's format needs it there.
void prepare_row(const Linear *linear, const float *x_row, const Workspace *workspace, int64_t row);
// Needs every row prepared.
void team_multiply(Team *team, const Linear *linear, const float *x, int64_t rows, const Workspace *workspace,
                   Output output);
// Both of the above.
void team_linear(Team *team, const Linear *linear, const float *x, int64_t rows, const Workspace *workspace,
                 Output output);
// One panel of `team_multiply`, for the rows from `first` up to `stop`, on the calling thread alone.
void multiply_panel(const Linear *linear, int64_t panel, const float *x, int64_t first, int64_t stop,
                    const Workspace *workspace, Output output);
// The most rows that should meet the panels at once. They then stay in the L2 cache while every panel reads them.
int64_t block_rows(const Linear *linear);
// A bundle is a few panels: as many as are best read side by side when x has one row.
int64_t bundle_count(const Linear *linear);
// One bundle of `team_multiply`, on the calling thread alone. Which panels it has depends on `rows`.
void multiply_bundle(const Linear *linear, int64_t bundle, const float *x, int64_t rows, const Workspace *workspace,
                     Output output);

// A LoRA adapter's low-rank update of one linear layer. Its weights are plain floats.
typedef struct {
    const Linear *down;  // lora_A, from the layer's inputs to the rank. NULL if the adapter leaves this layer alone.
    const Linear *up;    // lora_B times the adapter's scale, from the rank to the layer's outputs.
    int64_t column;      // The first column of y that it changes. Merged layers, such as q, k and v, share one y.
} Update;

// y += x down^T up^T, where the rows of y are `width` floats apart. It runs on the calling thread alone, and keeps
// x down^T on the stack, so `rows` must be at most a few dozen.
void add_update(const Update *update, const float *x, int64_t rows, float *y, int64_t width);

// Consecutive tokens of one sequence in the step, at most a few dozen. Threads share attention's work by runs.
typedef struct {
    int64_t row;    // The step's row for its first token.
    int64_t start;  // The position of its first token in the sequence.
    int64_t stop;   // One past the position of its last token.
    int64_t table;  // The index in `Batch.blocks` at which its sequence's block table begins.
    // One token with many keys is repeated in several runs, so that threads can share its keys.
    int64_t piece;   // Which part of the keys this run attends to, from 0.
    int64_t pieces;  // How many parts there are. Their runs are consecutive.
    // If not 0, its tokens also see the later ones up to this position, as those of an image do in Gemma 3.
    int64_t sees_until;
} Run;

// Where the step's tokens are in their sequences and in the paged KV cache. It is the same for every layer.
typedef struct {
    const Run *runs;           // Together they cover every row of the step.
    const int64_t *blocks;     // The block tables of the step's sequences, end to end.
    // Scratch for runs in several pieces, as [run][head][value_size + 2]. NULL if there are none.
    float *partials;
    int64_t run_count;         // The length of `runs`.
    int64_t tokens_per_block;  // Block b is this many slots, from slot b * tokens_per_block on.
    int64_t slots;             // The cache's capacity in tokens, which is also the stride between its KV heads.
} Batch;

// One layer's KV cache, and the shape and options of its attention.
typedef struct {
    char *keys;          // The key cache, as [kv head][slot][key_size].
    char *values;        // The value cache, as [kv head][slot][value_size].
    const float *sinks;  // For each query head, an attention sink: an extra logit in the softmax. NULL for none.
    int64_t format;      // Of the cache: FLOAT32, BFLOAT16 or FLOAT16.
    int64_t heads;       // The number of query heads.
    int64_t kv_heads;    // The number of KV heads. Each serves a group of heads / kv_heads consecutive query heads.
    int64_t key_size;    // The head size of queries and keys.
    int64_t value_size;  // The head size of values, and so of the output.
    int64_t window;      // The sliding window: how many positions a token sees, its own included. 0 for no limit.
    double scaling;      // A score is scaling * (query . key).
    double softcap;      // If not 0, each score becomes softcap * tanh(score / softcap).
} Attention;

// A row of `qkv` is one token's queries for all heads, then its keys, then its values.
INLINE int64_t qkv_width(const Attention *a) {
    return (a->heads + a->kv_heads) * a->key_size + a->kv_heads * a->value_size;
}

#define RUNS_AT_ONCE 4  // For `SHARED` loops that do little for each run. Runs differ in length.

// Writes a run's keys and values to the cache.
void cache_run(const Attention *attention, const Batch *batch, const Run *run, const float *qkv);
// Writes attention's result to `output`, as [row][head][value_size]. A run attends to the earlier runs of its sequence,
// so all of them must be cached first.
void team_attend(Team *team, const Attention *attention, const Batch *batch, const float *qkv, float *output);
