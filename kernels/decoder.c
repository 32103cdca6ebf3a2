// A Llama-shaped model, for the fused route. A decoder layer is two halves, attention and the MLP, and each adds its
// output to the hidden state. With tensor parallelism, Python all-reduces that state after each.
#include <math.h>
#include <string.h>

#include "experts.h"

// One decoder layer's weights and KV cache.
typedef struct {
    const Attention *attention;
    const Linear *qkv;            // q_proj, k_proj and v_proj, merged in that order.
    const Linear *out;            // o_proj.
    const Linear *gate_up;        // gate_proj and up_proj, as one gated layer.
    const Linear *down;           // down_proj.
    const Router *router;         // If not NULL, the MLP is a mixture of experts, and has no `gate_up` or `down`.
    const Experts *experts;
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
    const Workspace *workspace;
    const float *rotations;  // RoPE's factors, as [position][key_size]: half of them cosines, then as many sines.
    float *hidden;           // The hidden state, as [row][hidden size]. Each half updates it in place.
    float *normed;           // Scratch: `hidden` after the half's RMSNorm.
    float *wide;             // Scratch: the output of `qkv` in the attention half, and of `gate_up` or the router after.
    float *attended;         // Scratch: attention's result, which is the input of `out`.
    float *gains;            // Scratch: for each row, what adapters add to gate_proj's output, then to up_proj's.
    int64_t *chosen;         // Scratch: for each row, the experts that a router chose.
    float *chosen_weights;   // Scratch: their weights.
    const Adapted *adapted;  // The rows that use an adapter. Any other row runs the base model.
    int64_t rows;            // The number of rows in `hidden`.
    // If 0, a half overwrites `hidden` with its output rather than adding to it. The tensor-parallel ranks' results
    // are summed, so only one rank may include the residual.
    int64_t residual;
    int64_t adapted_count;  // The length of `adapted`.
    int64_t rotates_by_row;  // If not 0, `rotations` has an entry for each row, and not for each position.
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

// Fills `step->normed`, and prepares it for the linear layer that reads it.
static void team_rms_norm(Team *team, const Step *step, const float *weight, double epsilon, const Linear *reader) {
    int64_t size = reader->inputs;
    SHARED(team, row, step->rows, step->rows) {
        rms_norm(step->hidden + row * size, weight, size, epsilon, step->normed + row * size);
        prepare_row(reader, step->normed + row * size, step->workspace, row);
    }
}

// Applies RoPE in place to one token's queries and keys, after their per-head norms if the model has them.
static void rotate(const Layer *layer, const float *rotations, float *x) {
    const Attention *attention = layer->attention;
    int64_t size = attention->key_size, half = size / 2;
    const float *cos = rotations, *sin = rotations + half;
    for (int64_t head = 0; head < attention->heads + attention->kv_heads; head++, x += size) {
        const float *norm = head < attention->heads ? layer->query_norm : layer->key_norm;
        if (norm) rms_norm(x, norm, size, layer->epsilon, x);
#pragma omp simd
        for (int64_t index = 0; index < half; index++) {
            float a = x[index], b = x[half + index];
            x[index] = a * cos[index] - b * sin[index], x[half + index] = b * cos[index] + a * sin[index];
        }
    }
}

static void team_rotate_and_cache(Team *team, const Layer *layer, const Step *step) {
    SHARED(team, index, step->batch->run_count, RUNS_AT_ONCE) {
        const Run *run = step->batch->runs + index;
        if (run->piece) continue;
        for (int64_t position = run->start, row = run->row; position < run->stop; position++, row++)
            rotate(layer, step->rotations + (step->rotates_by_row ? row : position) * layer->attention->key_size,
                   step->wide + row * layer->qkv->outputs);
        cache_run(layer->attention, step->batch, run, step->wide);
    }
}

// Adds the LoRA updates of the linear layers from `first` to `last`, inclusive. Those layers all read x, and write to
// different columns of y, so their updates can run in parallel.
static void team_add_updates(Team *team, const Step *step, int64_t layer, int first, int last, const float *x, float *y,
                             int64_t width) {
    if (!step->adapted_count) return;
    int linears = last - first + 1;
    SHARED(team, task, step->adapted_count * linears, 1) {
        const Adapted *range = step->adapted + task / linears;
        const Update *update = &range->updates[layer][first + task % linears];
        if (update->down)
            add_update(update, x + range->row * update->down->inputs, range->rows, y + range->row * width, width);
    }
}

// The last linear layer of a half, which adds to the hidden state. `name` is OUT or DOWN.
static void team_project(Team *team, const Linear *linear, int64_t layer, int name, const float *x, const Step *step) {
    Output output = {.y = step->hidden, .add = step->residual ? step->hidden : NULL, .width = linear->outputs};
    team_linear(team, linear, x, step->rows, step->workspace, output);
    team_add_updates(team, step, layer, name, name, x, step->hidden, linear->outputs);
}

static void team_attention_half(Team *team, const Layer *layer, int64_t index, const Step *step) {
    Output qkv = {.y = step->wide, .width = layer->qkv->outputs};
    team_rms_norm(team, step, layer->attention_norm, layer->epsilon, layer->qkv);
    team_multiply(team, layer->qkv, step->normed, step->rows, step->workspace, qkv);
    team_add_updates(team, step, index, QUERY, VALUE, step->normed, qkv.y, qkv.width);
    team_rotate_and_cache(team, layer, step);
    team_attend(team, layer->attention, step->batch, qkv.y, step->attended);
    team_project(team, layer->out, index, OUT, step->attended, step);
}

static void team_experts_half(Team *team, const Layer *layer, const Step *step) {
    Choices choices = {step->chosen, step->chosen_weights, step->rows, layer->router->top_k};
    team_rms_norm(team, step, layer->mlp_norm, layer->epsilon, layer->router->linear);
    team_choose(team, layer->router, step->normed, step->wide, &choices);
    const float *residual = step->residual ? step->hidden : NULL;
    team_experts(team, layer->experts, &choices, step->normed, step->workspace, residual, step->hidden);
}

static void team_mlp_half(Team *team, const Layer *layer, int64_t index, const Step *step) {
    Output gated = {.y = step->wide, .add = step->adapted_count ? step->gains : NULL, .width = layer->gate_up->outputs};
    // The activation is fused into `gate_up`, so LoRA updates cannot be added to its output. They are collected
    // in `gains` first.
    if (step->adapted_count)
        SHARED(team, row, step->rows, step->rows)
            memset(step->gains + row * 2 * gated.width, 0, 2 * gated.width * sizeof(float));
    team_rms_norm(team, step, layer->mlp_norm, layer->epsilon, layer->gate_up);
    team_add_updates(team, step, index, GATE, UP, step->normed, step->gains, 2 * gated.width);
    team_multiply(team, layer->gate_up, step->normed, step->rows, step->workspace, gated);
    team_project(team, layer->down, index, DOWN, gated.y, step);
}

// Runs the halves from `first` up to `stop`. Half 2n is the attention of layers[n], and half 2n + 1 its MLP.
EXPORT void run_halves(const Layer *layers, int64_t first, int64_t stop, const Step *step) {
    WITH_TEAM({
        for (int64_t half = first; half < stop; half++) {
            const Layer *layer = layers + half / 2;
            if (half % 2 == 0) team_attention_half(team, layer, half / 2, step);
            else if (layer->router) team_experts_half(team, layer, step);
            else team_mlp_half(team, layer, half / 2, step);
        }
    });
}

// The final norm and the output head. Each row's logits go to its own address.
EXPORT void run_head(const Linear *head, const float *norm, double epsilon, const Step *step, float *const *logits) {
    WITH_TEAM({
        team_rms_norm(team, step, norm, epsilon, head);
        team_multiply(team, head, step->normed, step->rows, step->workspace, (Output){.rows = logits});
    });
}
