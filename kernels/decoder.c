// A decoder layer of the Llama shape, as two halves that each add to the hidden state.
#include <math.h>
#include <string.h>

#include "kernels.h"

typedef struct {
    const Linear *qkv, *out, *gate_up, *down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // Over each head, or NULL.
    double epsilon;
} Layer;

enum { QUERY, KEY, VALUE, OUT, GATE, UP, DOWN, LINEARS };

// A few rows of the step that run with one adapter.
typedef struct {
    const Update (*updates)[LINEARS];  // For each layer.
    int64_t row, rows;
} Adapted;

typedef struct {
    const Batch *batch;
    const float *cos, *sin;  // [row][key_size]
    float *hidden;
    float *normed, *wide, *attended;  // Scratch. `wide` holds a row of qkv, or of the MLP.
    float *gains;  // Scratch for what adapters add to the gates and values.
    const Adapted *adapted;
    int64_t rows;
    int64_t residual;  // If 0, a half leaves only its own output in `hidden`, to be summed over ranks.
    int64_t adapted_count, layer;
} Step;

EXPORT_SIZE(Layer);
EXPORT_SIZE(Adapted);
EXPORT_SIZE(Step);

static void normalize(const float *x, const float *weight, int64_t size, double epsilon, float *y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t index = 0; index < size; index++) squares += x[index] * x[index];
    float scale = 1 / sqrtf(squares / size + (float)epsilon);
    for (int64_t index = 0; index < size; index++) y[index] = x[index] * scale * weight[index];
}

static void team_normalize(const Step *step, const float *weight, int64_t size, double epsilon) {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < step->rows; row++)
        normalize(step->hidden + row * size, weight, size, epsilon, step->normed + row * size);
}

static void team_rotate(const Layer *layer, const Attention *attention, const Step *step) {
    int64_t size = attention->key_size, half = size / 2;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < step->rows; row++) {
        const float *cos = step->cos + row * size, *sin = step->sin + row * size;
        for (int64_t head = 0; head < attention->heads + attention->kv_heads; head++) {
            float *x = step->wide + row * layer->qkv->outputs + head * size;
            const float *norm = head < attention->heads ? layer->query_norm : layer->key_norm;
            if (norm) normalize(x, norm, size, layer->epsilon, x);
#pragma omp simd
            for (int64_t index = 0; index < half; index++) {
                float a = x[index], b = x[half + index];
                x[index] = a * cos[index] - b * sin[index], x[half + index] = b * cos[index] + a * sin[index];
            }
        }
    }
}

// Adds the adapters' updates of the linears `first` to `last`, which share x and write to different columns of y.
static void team_adapt(const Step *step, int first, int last, const float *x, float *y, int64_t width) {
    if (!step->adapted_count) return;
    int linears = last - first + 1;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < step->adapted_count * linears; task++) {
        const Adapted *rows = step->adapted + task / linears;
        const Update *update = &rows->updates[step->layer][first + task % linears];
        if (update->down) add_update(update, x + rows->row * update->down->inputs, rows->rows, y + rows->row * width, width);
    }
}

EXPORT void attention_half(const Layer *layer, const Attention *attention, const Step *step) {
#pragma omp parallel
    {
        team_normalize(step, layer->attention_norm, layer->qkv->inputs, layer->epsilon);
        team_linear(layer->qkv, step->normed, step->rows, NULL, step->wide);
        team_adapt(step, QUERY, VALUE, step->normed, step->wide, layer->qkv->outputs);
        team_rotate(layer, attention, step);
        team_attention(attention, step->batch, step->wide, step->attended);
        team_linear(layer->out, step->attended, step->rows, step->residual ? step->hidden : NULL, step->hidden);
        team_adapt(step, OUT, OUT, step->attended, step->hidden, layer->out->outputs);
    }
}

EXPORT void mlp_half(const Layer *layer, const Step *step) {
#pragma omp parallel
    {
        int64_t both = 2 * layer->gate_up->outputs;
        if (step->adapted_count) {
#pragma omp for schedule(static) nowait
            for (int64_t row = 0; row < step->rows; row++) memset(step->gains + row * both, 0, both * sizeof(float));
        }
        team_normalize(step, layer->mlp_norm, layer->gate_up->inputs, layer->epsilon);
        team_adapt(step, GATE, UP, step->normed, step->gains, both);
        team_linear(layer->gate_up, step->normed, step->rows, step->adapted_count ? step->gains : NULL, step->wide);
        team_linear(layer->down, step->wide, step->rows, step->residual ? step->hidden : NULL, step->hidden);
        team_adapt(step, DOWN, DOWN, step->wide, step->hidden, layer->down->outputs);
    }
}
