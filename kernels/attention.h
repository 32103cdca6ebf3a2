// Causal paged attention, which reads keys and values in place in the KV cache.
//
// As in FlashAttention, keys are taken a tile at a time, with an online softmax. Each query keeps the maximum of its
// scores so far, the sum of exp(score - maximum), and the values weighted likewise. When a tile raises the maximum,
// the other two are multiplied by `rescale`, which is exp(old maximum - new maximum).
//
// There are two ways to fill a SIMD vector. In `prefill.c`, each lane is one query: a token, and one of the query heads
// that share a KV head. Elements of keys and values are broadcast, so nothing is summed across lanes, and a head may
// have any size. A single token seldom has enough queries to fill a vector, so in `decode.c` the lanes are consecutive
// elements of a head instead.
#pragma once

#include <math.h>

#include "narrow.h"

#define TILE_KEYS 32   // Keys in a tile. It must be a multiple of LANES.
#define LOWEST -3e38f  // The initial running maximum. With -infinity, subtracting it from a masked score gives NaN.

// A run's tokens, and the query heads of one KV head: the work of one thread.
typedef struct {
    const Attention *a;
    const Batch *batch;
    const Run *run;
    int64_t kv_head;
    const float *qkv;
    float *output;
} Task;

void attend_prefill(const Task *task);
// For a run of one token. Both head sizes must be multiples of LANES.
void attend_decode(const Task *task);
// Combines what `attend_decode` left for each piece of a token. `task` has the run of its first piece.
void merge_pieces(const Task *task);

// The cache slot of a position in the run's sequence.
INLINE int64_t slot(const Batch *batch, const Run *run, int64_t position) {
    int64_t size = batch->tokens_per_block;
    return batch->blocks[run->table + position / size] * size + position % size;
}

// The addresses of a tile's keys and values in the cache.
typedef struct {
    const char *keys[TILE_KEYS], *values[TILE_KEYS];
} Located;

// Locates the positions from `start` up to `stop`, or as many as fit. Further entries repeat the last address, so loops
// may read the whole tile. With no positions, as for the tile after the last, all entries point to the cache's start.
INLINE void locate_tile(const Task *task, int64_t start, int64_t stop, Located *tile) {
    const Attention *a = task->a;
    const Batch *batch = task->batch;
    int64_t key_bytes = a->key_size * size_of(a->format), value_bytes = a->value_size * size_of(a->format);
    int64_t count = min64(TILE_KEYS, stop - start), cache_row = 0, key = 0;
    while (key < count) {
        int64_t block_end = min64(count, key + batch->tokens_per_block - (start + key) % batch->tokens_per_block);
        cache_row = task->kv_head * batch->slots + slot(batch, task->run, start + key) - 1;
        for (; key < block_end; key++) {
            cache_row++;
            tile->keys[key] = a->keys + cache_row * key_bytes, tile->values[key] = a->values + cache_row * value_bytes;
        }
    }
    for (; key < TILE_KEYS; key++)
        tile->keys[key] = a->keys + cache_row * key_bytes, tile->values[key] = a->values + cache_row * value_bytes;
}

// softcap * tanh(scores / softcap), by way of tanh(x) = 2 sigmoid(2x) - 1.
INLINE vec apply_softcap(const Attention *a, vec scores) {
    return a->softcap ? (2.f * sigmoid(scores * (float)(2 / a->softcap)) - 1.f) * (float)a->softcap : scores;
}
