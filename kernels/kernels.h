// What the kernels share with each other and with Python, where `structs.py` mirrors each struct.
//
// Activations are row-major float32 matrices, with a row for each token of the step. A function whose name starts
// with `team_` must be called by every thread of an OpenMP team. They share its work, and none returns before all
// of that work is done.
#pragma once

#include "vector.h"

#define EXPORT __attribute__((visibility("default")))
// For each struct that Python fills. Python compares the size with its mirror's when it loads the library.
#define EXPORT_SIZE(type) EXPORT const int64_t sizeof_##type = sizeof(type)

// How a `Linear` stores its weights. The arithmetic is float32 in every case.
enum { FLOAT32, BFLOAT16, FLOAT16 };

// A linear layer, packed for the kernels. Its outputs are grouped into panels of two SIMD vectors each, and the last
// panel is padded with zeros.
typedef struct {
    // [panel][input][vector][lane]. In bfloat16 it is [panel][input][lane][vector], so that each 32-bit lane holds a
    // weight of both vectors: a shift converts the first to float32, and a mask the second.
    const void *weights;
    const float *bias;  // [panel][vector][lane], or NULL.
    int64_t inputs;     // The width of a row of x: in_features.
    int64_t outputs;    // The width of a row of y, without padding: out_features.
    int64_t format;     // FLOAT32, BFLOAT16 or FLOAT16.
    // If not 0, this is an MLP's gate_proj and up_proj in one. A panel's first vector is gate_proj's, its second is
    // up_proj's, and its output is one vector: silu(gate) * up. `outputs` is then the width of either projection.
    int64_t gated;
} Linear;

// y = x W^T + bias + add, where `add` may be NULL or y itself. For a gated layer, `add` is added before the
// activation, so its rows are twice as wide as those of y: gate_proj's columns, then up_proj's.
void team_linear(const Linear *linear, const float *x, int64_t rows, const float *add, float *y);

// A LoRA adapter's low-rank update of one linear layer.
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
} Run;

// Where the step's tokens are in their sequences and in the paged KV cache. It is the same for every layer.
typedef struct {
    const Run *runs;           // Together they cover every row of the step.
    const int64_t *blocks;     // The block tables of the step's sequences, end to end.
    int64_t run_count;         // The length of `runs`.
    int64_t tokens_per_block;  // Block b is this many slots, from slot b * tokens_per_block on.
    int64_t slots;             // The cache's capacity in tokens, which is also the stride between its KV heads.
} Batch;

// One layer's KV cache, and the shape and options of its attention.
typedef struct {
    float *keys;         // The key cache, as [kv head][slot][key_size].
    float *values;       // The value cache, as [kv head][slot][value_size].
    const float *sinks;  // For each query head, an attention sink: an extra logit in the softmax. NULL for none.
    int64_t heads;       // The number of query heads.
    int64_t kv_heads;    // The number of KV heads. Each serves a group of heads / kv_heads consecutive query heads.
    int64_t key_size;    // The head size of queries and keys.
    int64_t value_size;  // The head size of values, and so of the output.
    int64_t window;      // The sliding window: how many positions a token sees, its own included. 0 for no limit.
    double scaling;      // A score is scaling * (query . key).
    double softcap;      // If not 0, each score becomes softcap * tanh(score / softcap).
} Attention;

// Writes the step's keys and values to the cache, and then attention's result to `output`, as [row][head][value_size].
// A row of `qkv` is one token's queries for all heads, then its keys, then its values.
void team_attention(const Attention *attention, const Batch *batch, const float *qkv, float *output);
