// A decoder layer of a Llama-shaped model, for the fused route. It is two calls, `attention_half` and `mlp_half`,
// and each adds its output to the hidden state. With tensor parallelism, Python all-reduces that state after each.
#include <math.h>
#include <string.h>

#include "kernels.h"

// One decoder layer's weights.
typedef struct {
    const Linear *qkv;            // q_proj, k_proj and v_proj, merged in that order.
    const Linear *out;            // o_proj.
    const Linear *gate_up;        // gate_proj and up_proj, as one gated layer.
    const Linear *down;           // down_proj.
    const float *attention_norm;  // The weight of the RMSNorm before attention.
    const float *mlp_norm;        // The weight of the RMSNorm before the MLP.
    const float *query_norm;      // The weight of an RMSNorm over each query head, before RoPE. NULL for none.
    const float *key_norm;        // The same for each key head.
    double epsilon;               // Of all four norms.
} Layer;

// The linear layers of a decoder layer that a LoRA adapter can update, in the order of Python's `linear_names`.
enum { QUERY, KEY, VALUE, OUT, GATE, UP, DOWN, LINEARS };

// Consecutive rows of the step that use the same LoRA adapter.
typedef struct {
    const Update (*updates)[LINEARS];  // The adapter's weights, as [decoder layer][linear layer].
    int64_t row;                       // The first of the rows.
    int64_t rows;                      // How many there are: at most a few dozen, as `add_update` requires.
} Adapted;

// The inputs and buffers of one forward pass. The caller owns all the memory.
typedef struct {
    const Batch *batch;      // Where each row is in its sequence and in the KV cache.
    const float *cos, *sin;  // RoPE's factors for each row's position, as [row][key_size].
    float *hidden;           // The hidden state, as [row][hidden size]. Each half updates it in place.
    float *normed;           // Scratch: `hidden` after the half's RMSNorm.
    float *wide;             // Scratch: the output of `qkv` in the attention half, and of `gate_up` in the MLP half.
    float *attended;         // Scratch: attention's result, which is the input of `out`.
    float *gains;            // Scratch: for each row, what adapters add to gate_proj's output, then to up_proj's.
    const Adapted *adapted;  // The rows that use an adapter. Any other row runs the base model.
    int64_t rows;            // The number of rows in `hidden`.
    // If 0, a half overwrites `hidden` with its output rather than adding to it. The tensor-parallel ranks' results
    // are summed, so only one rank may include the residual.
    int64_t residual;
    int64_t adapted_count;  // The length of `adapted`.
    int64_t layer;          // The index of the decoder layer to run, for `Adapted.updates`.
} Step;

EXPORT_SIZE(Layer);
EXPORT_SIZE(Adapted);
EXPORT_SIZE(Step);

static void rms_norm(const float *x, const float *weight, int64_t size, double epsilon, float *y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t index = 0; index < size; index++) squares += x[index] * x[index];
    float scale = 1 / sqrtf(squares / size + (float)epsilon);
    for (int64_t index = 0; index < size; index++) y[index] = x[index] * scale * weight[index];
}

static void team_rms_norm(const Step *step, const float *weight, int64_t size, double epsilon) {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < step->rows; row++)
        rms_norm(step->hidden + row * size, weight, size, epsilon, step->normed + row * size);
}

// Applies RoPE in place to the queries and keys in `step->wide`, after their per-head norms if the model has them.
static void team_rope(const Layer *layer, const Attention *attention, const Step *step) {
    int64_t size = attention->key_size, half = size / 2;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < step->rows; row++) {
        const float *cos = step->cos + row * size, *sin = step->sin + row * size;
        for (int64_t head = 0; head < attention->heads + attention->kv_heads; head++) {
            float *x = step->wide + row * layer->qkv->outputs + head * size;
            const float *norm = head < attention->heads ? layer->query_norm : layer->key_norm;
            if (norm) rms_norm(x, norm, size, layer->epsilon, x);
#pragma omp simd
            for (int64_t index = 0; index < half; index++) {
                float a = x[index], b = x[half + index];
                x[index] = a * cos[index] - b * sin[index], x[half + index] = b * cos[index] + a * sin[index];
            }
        }
    }
}

// Adds the LoRA updates of the linear layers from `first` to `last`, inclusive. Those layers all read x, and write to
// different columns of y, so their updates can run in parallel.
static void team_add_updates(const Step *step, int first, int last, const float *x, float *y, int64_t width) {
    if (!step->adapted_count) return;
    int linears = last - first + 1;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < step->adapted_count * linears; task++) {
        const Adapted *range = step->adapted + task / linears;
        const Update *update = &range->updates[step->layer][first + task % linears];
        if (update->down)
            add_update(update, x + range->row * update->down->inputs, range->rows, y + range->row * width, width);
    }
}

EXPORT void attention_half(const Layer *layer, const Attention *attention, const Step *step) {
#pragma omp parallel
    {
        team_rms_norm(step, layer->attention_norm, layer->qkv->inputs, layer->epsilon);
        team_linear(layer->qkv, step->normed, step->rows, NULL, step->wide);
        team_add_updates(step, QUERY, VALUE, step->normed, step->wide, layer->qkv->outputs);
        team_rope(layer, attention, step);
        team_attention(attention, step->batch, step->wide, step->attended);
        team_linear(layer->out, step->attended, step->rows, step->residual ? step->hidden : NULL, step->hidden);
        team_add_updates(step, OUT, OUT, step->attended, step->hidden, layer->out->outputs);
    }
}

EXPORT void mlp_half(const Layer *layer, const Step *step) {
#pragma omp parallel
    {
        int64_t gains_width = 2 * layer->gate_up->outputs;
        // The activation is fused into `gate_up`, so LoRA updates cannot be added to its output. They are collected
        // in `gains` first. Zeroing that needs no barrier of its own, as the norm ends in one.
        if (step->adapted_count) {
#pragma omp for schedule(static) nowait
            for (int64_t row = 0; row < step->rows; row++)
                memset(step->gains + row * gains_width, 0, gains_width * sizeof(float));
        }
        team_rms_norm(step, layer->mlp_norm, layer->gate_up->inputs, layer->epsilon);
        team_add_updates(step, GATE, UP, step->normed, step->gains, gains_width);
        team_linear(layer->gate_up, step->normed, step->rows, step->adapted_count ? step->gains : NULL, step->wide);
        team_linear(layer->down, step->wide, step->rows, step->residual ? step->hidden : NULL, step->hidden);
        team_add_updates(step, DOWN, DOWN, step->wide, step->hidden, layer->down->outputs);
    }
}
