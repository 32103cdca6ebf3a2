// Runs the kernels for a test in another process, which may have another architecture. See `builds.py`.
//
// The test writes a function's number and its arguments. This program asks for the memory that they point to, runs the
// function on its copies, and sends back what changed.
#include <stdio.h>
#include <stdlib.h>

#include "experts.h"
#include "panel.h"

void linear(const Linear *, const float *, int64_t, const Workspace *, float *);
void embed(const Linear *, const int64_t *, int64_t, float *);
void attention(const Attention *, const Batch *, const float *, float *);
void run_experts(const Experts *, const Choices *, const float *, const Workspace *, float *);
int64_t experts_row_bytes(const Experts *, int64_t);

enum { DONE, FETCH, PUT };

static void send(int64_t request, const void *address, const void *data, int64_t size) {
    fwrite((int64_t[]){request, (int64_t)address, size}, 8, 3, stdout);
    if (data) fwrite(data, 1, size, stdout);
    fflush(stdout);
}

static void *fetched[256];
static int fetched_count;

static void *fetch(const void *address, int64_t size) {
    if (!address) return NULL;
    void *copy = fetched[fetched_count++] = malloc(size);
    send(FETCH, address, NULL, size);
    if (size && !fread(copy, size, 1, stdin)) exit(1);
    return copy;
}

static Linear *fetch_linears(const void *address, int64_t count) {
    Linear *layers = fetch(address, count * sizeof *layers);
    for (Linear *layer = layers; layer < layers + count; layer++) {
        int64_t panels = ceil_div(layer->outputs, layer->gated ? LANES : PANEL);
        layer->weights = fetch(layer->weights, panels * layer->columns / layer->group * group_bytes(layer));
        layer->bias = fetch(layer->bias, panels * PANEL * 4);
        layer->order = fetch(layer->order, layer->columns * 4);
    }
    return layers;
}

static void run_linear(void **arguments) {
    Linear *layer = fetch_linears(arguments[0], 1);
    int64_t rows = (int64_t)arguments[2], size = rows * layer->outputs * 4;
    Workspace *workspace = fetch(arguments[3], sizeof *workspace);
    workspace->prepared = fetch(workspace->prepared, reads_x(layer) ? 0 : rows * workspace->passes * row_bytes(layer));
    float *y = fetch(arguments[4], size);
    linear(layer, fetch(arguments[1], rows * layer->inputs * 4), rows, workspace, y);
    send(PUT, arguments[4], y, size);
}

static void run_embed(void **arguments) {
    Linear *layer = fetch_linears(arguments[0], 1);
    int64_t rows = (int64_t)arguments[2], size = rows * layer->inputs * 4;
    float *y = fetch(arguments[3], size);
    embed(layer, fetch(arguments[1], rows * 8), rows, y);
    send(PUT, arguments[3], y, size);
}

static void run_attention(void **arguments) {
    Attention *a = fetch(arguments[0], sizeof *a), theirs = *a;
    Batch *batch = fetch(arguments[1], sizeof *batch);
    batch->runs = fetch(batch->runs, batch->run_count * sizeof(Run));
    const Run *last = batch->runs + batch->run_count - 1;
    int64_t rows = last->row + last->stop - last->start, output_size = rows * a->heads * a->value_size * 4;
    int64_t per_element = a->kv_heads * batch->slots * size_of(a->format);
    batch->blocks = fetch(batch->blocks, (last->table + ceil_div(last->stop, batch->tokens_per_block)) * 8);
    batch->partials = fetch(batch->partials, batch->run_count * a->heads * (a->value_size + 2) * 4);
    a->keys = fetch(a->keys, per_element * a->key_size), a->values = fetch(a->values, per_element * a->value_size);
    a->sinks = fetch(a->sinks, a->heads * 4);
    float *output = fetch(arguments[3], output_size);
    attention(a, batch, fetch(arguments[2], rows * qkv_width(a) * 4), output);
    send(PUT, arguments[3], output, output_size);
    send(PUT, theirs.keys, a->keys, per_element * a->key_size);
    send(PUT, theirs.values, a->values, per_element * a->value_size);
}

static void run_mixture(void **arguments) {
    Experts *experts = fetch(arguments[0], sizeof *experts);
    experts->gate_up = fetch_linears(experts->gate_up, experts->count);
    experts->down = fetch_linears(experts->down, experts->count);
    Choices *choices = fetch(arguments[1], sizeof *choices);
    int64_t rows = choices->rows, top_k = choices->top_k, size = rows * experts->down->outputs * 4;
    choices->experts = fetch(choices->experts, rows * top_k * 8);
    choices->weights = fetch(choices->weights, rows * top_k * 4);
    Workspace *workspace = fetch(arguments[3], sizeof *workspace);
    workspace->prepared = fetch(workspace->prepared, rows * workspace->passes * experts_row_bytes(experts, top_k));
    float *y = fetch(arguments[4], size);
    run_experts(experts, choices, fetch(arguments[2], size), workspace, y);
    send(PUT, arguments[4], y, size);
}

int main(void) {
    void (*functions[])(void **) = {run_linear, run_embed, run_attention, run_mixture};
    for (void *call[6]; fread(call, sizeof call, 1, stdin);) {
        functions[(int64_t)call[0]](call + 1);
        while (fetched_count) free(fetched[--fetched_count]);
        send(DONE, NULL, NULL, 0);
    }
}
