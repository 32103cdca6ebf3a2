// Causal attention that reads the cache's pages in place, with a running softmax.
//
// Each lane of a vector is one query: a token and one of the heads that share a key head. Keys and values
// are broadcast, so nothing is summed across lanes, and a head may have any size.
#include <math.h>

#include "kernels.h"

#define KEYS 48         // Scored at a time.
#define LOWEST -3e38f   // Where the running maximum starts. It is finite, so that differences are no NaN.

INLINE int64_t slot(const Batch *batch, const Run *run, int64_t position) {
    int64_t size = batch->tokens_per_block;
    return batch->blocks[run->table + position / size] * size + position % size;
}

INLINE void fetch(const float *row, int64_t size) {
    for (int64_t index = 0; index < size; index += 16) __builtin_prefetch(row + index, 0, 2);
}

// scores[key] = key . query, for `count` keys rounded up to 6.
INLINE void score(const int width, const float **keys, int count, int64_t size, vec queries[][2], vec scores[][2]) {
    for (int key = 0; key < count; key += 6) {
        vec sums[6][2] = {0};
        for (int64_t index = 0; index < size; index++)
            UNROLLED for (int k = 0; k < 6; k++)
                UNROLLED for (int w = 0; w < width; w++) sums[k][w] += queries[index][w] * keys[key + k][index];
        UNROLLED for (int k = 0; k < 6; k++)
            UNROLLED for (int w = 0; w < width; w++) scores[key + k][w] = sums[k][w];
    }
}

// out = out * kept + the weighted values, for `span` elements of a head from `first` on.
INLINE void gather(const int width, const int span, int64_t first, const float **values, int count, vec weights[][2],
                   vec kept[2], vec out[][2]) {
    vec sums[8][2];
    UNROLLED for (int e = 0; e < span; e++)
        UNROLLED for (int w = 0; w < width; w++) sums[e][w] = out[first + e][w] * kept[w];
    for (int key = 0; key < count; key++)
        UNROLLED for (int e = 0; e < span; e++)
            UNROLLED for (int w = 0; w < width; w++) sums[e][w] += weights[key][w] * values[key][first + e];
    UNROLLED for (int e = 0; e < span; e++)
        UNROLLED for (int w = 0; w < width; w++) out[first + e][w] = sums[e][w];
}

// Queries `first` up to `first + count` of a run and a key head, in `width` vectors.
INLINE void attend(const int width, const Attention *a, const Batch *batch, const Run *run, int64_t kv_head,
                   int64_t first, int64_t count, const float *qkv, float *output) {
    int64_t group = a->heads / a->kv_heads, window = a->window ? a->window : INT32_MAX;
    int64_t row_size = (a->heads + a->kv_heads) * a->key_size + a->kv_heads * a->value_size;
    vec queries[a->key_size][2], out[a->value_size][2], highest[2], total[2];
    ivec positions[2];
    memset(out, 0, sizeof out);
    for (int lane = 0; lane < width * LANES; lane++) {  // Spare lanes repeat the last query.
        int64_t query = first + least(lane, count - 1), token = query / group, head = kv_head * group + query % group;
        const float *from = qkv + (run->row + token) * row_size + head * a->key_size;
        int w = lane / LANES, l = lane % LANES;
        for (int64_t index = 0; index < a->key_size; index++) queries[index][w][l] = from[index] * (float)a->scaling;
        positions[w][l] = run->start + token;
        highest[w][l] = a->sinks ? a->sinks[head] : LOWEST;  // A sink takes probability, and has no value.
        total[w][l] = a->sinks ? 1 : 0;
    }

    int64_t stop = run->start + (first + count - 1) / group + 1;
    for (int64_t start = most(positions[0][0] - window + 1, 0); start < stop; start += KEYS) {
        int keys_now = least(KEYS, stop - start);
        const float *keys[KEYS], *values[KEYS];
        int64_t place = 0;
        for (int key = 0, in_block = 0; key < KEYS; key++) {
            if (key < keys_now && in_block--) place += a->kv_heads;
            else if (key < keys_now) {
                place = slot(batch, run, start + key) * a->kv_heads + kv_head;
                in_block = batch->tokens_per_block - 1 - (start + key) % batch->tokens_per_block;
            }
            keys[key] = a->keys + place * a->key_size, values[key] = a->values + place * a->value_size;
            if (!first) fetch(keys[key], a->key_size), fetch(values[key], a->value_size);
        }
        vec scores[KEYS][2], kept[2];
        score(width, keys, keys_now, a->key_size, queries, scores);
        for (int w = 0; w < width; w++) {
            vec high = highest[w];
            for (int key = 0; key < keys_now; key++) {
                vec value = scores[key][w];
                if (a->softcap) value = (2.f * sigmoid(value * (float)(2 / a->softcap)) - 1.f) * (float)a->softcap;
                ivec distance = positions[w] - (int32_t)(start + key);
                scores[key][w] = choose((distance >= 0) & (distance < (int32_t)window), value, splat(-INFINITY));
                high = larger(scores[key][w], high);
            }
            kept[w] = exp_negative(highest[w] - high);
            highest[w] = high, total[w] *= kept[w];
            for (int key = 0; key < keys_now; key++) total[w] += scores[key][w] = exp_negative(scores[key][w] - high);
        }
        int64_t index = 0, span = 8 / width;
        for (; index + span <= a->value_size; index += span) gather(width, span, index, values, keys_now, scores, kept, out);
        for (; index < a->value_size; index++) gather(width, 1, index, values, keys_now, scores, kept, out);
    }

    for (int lane = 0; lane < count; lane++) {
        int64_t token = (first + lane) / group, head = kv_head * group + (first + lane) % group;
        float *to = output + ((run->row + token) * a->heads + head) * a->value_size;
        float share = 1 / total[lane / LANES][lane % LANES];
        for (int64_t index = 0; index < a->value_size; index++) to[index] = out[index][lane / LANES][lane % LANES] * share;
    }
}

void team_attention(const Attention *a, const Batch *batch, const float *qkv, float *output) {
    int64_t query_size = a->heads * a->key_size, key_size = a->kv_heads * a->key_size;
    int64_t value_size = a->kv_heads * a->value_size;
#pragma omp for schedule(static)
    for (int64_t index = 0; index < batch->run_count; index++) {
        const Run *run = batch->runs + index;
        for (int64_t position = run->start; position < run->stop; position++) {
            const float *keys = qkv + (run->row + position - run->start) * (query_size + key_size + value_size) + query_size;
            memcpy(a->keys + slot(batch, run, position) * key_size, keys, 4 * key_size);
            memcpy(a->values + slot(batch, run, position) * value_size, keys + key_size, 4 * value_size);
        }
    }
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < batch->run_count * a->kv_heads; task++) {
        const Run *run = batch->runs + task / a->kv_heads;
        int64_t queries = (run->stop - run->start) * (a->heads / a->kv_heads);
        for (int64_t first = 0; first < queries; first += 2 * LANES) {
            int64_t count = least(queries - first, 2 * LANES);
            if (count > LANES) attend(2, a, batch, run, task % a->kv_heads, first, count, qkv, output);
            else attend(1, a, batch, run, task % a->kv_heads, first, count, qkv, output);
        }
    }
}

EXPORT void attention(const Attention *attention, const Batch *batch, const float *qkv, float *output) {
#pragma omp parallel
    team_attention(attention, batch, qkv, output);
}
