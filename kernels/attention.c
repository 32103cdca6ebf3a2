// Fills the KV cache, and shares attention's work among the threads. `attention.h` explains the method.
#include "attention.h"

EXPORT_SIZE(Run);
EXPORT_SIZE(Batch);
EXPORT_SIZE(Attention);

void cache_run(const Attention *a, const Batch *batch, const Run *run, const float *qkv) {
    int64_t size = size_of(a->format);
    for (int64_t position = run->start; position < run->stop; position++) {
        const float *keys = qkv + (run->row + position - run->start) * qkv_width(a) + a->heads * a->key_size;
        const float *values = keys + a->kv_heads * a->key_size;
        int64_t cache_row = slot(batch, run, position);
        for (int64_t head = 0; head < a->kv_heads; head++, cache_row += batch->slots) {
            store_row_as(a->format, a->keys + cache_row * a->key_size * size, keys + head * a->key_size, a->key_size);
            store_row_as(a->format, a->values + cache_row * a->value_size * size, values + head * a->value_size,
                         a->value_size);
        }
    }
}

INLINE int is_decode(const Attention *a, const Run *run) {
    return run->stop - run->start == 1 && !run->sees_until && a->key_size % LANES == 0 &&
           a->value_size % LANES == 0;
}

void team_attend(Team *team, const Attention *a, const Batch *batch, const float *qkv, float *output) {
    // The last runs of a prompt have the most keys, so they go first. A thread's next task is then likely to have the
    // same KV head, whose keys are in its cache.
    int64_t runs = batch->run_count, tasks = runs * a->kv_heads;
    SHARED(team, index, tasks, 1) {
        Task task = {a, batch, batch->runs + runs - 1 - index % runs, index / runs, qkv, output};
        if (is_decode(a, task.run)) attend_decode(&task);
        else if (!task.run->piece) attend_prefill(&task);
    }
    if (!batch->partials) return;
    SHARED(team, index, tasks, tasks) {
        Task task = {a, batch, batch->runs + index / a->kv_heads, index % a->kv_heads, qkv, output};
        if (is_decode(a, task.run) && task.run->pieces > 1 && !task.run->piece) merge_pieces(&task);
    }
}

EXPORT void attention(const Attention *attention, const Batch *batch, const float *qkv, float *output) {
    WITH_TEAM({
        SHARED(team, index, batch->run_count, RUNS_AT_ONCE)
            if (!batch->runs[index].piece) cache_run(attention, batch, batch->runs + index, qkv);
        team_attend(team, attention, batch, qkv, output);
    });
}
