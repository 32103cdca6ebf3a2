// Causal paged attention, which reads keys and values in place in the KV cache.
//
// As in FlashAttention, keys are taken a tile at a time, with an online softmax. Each query keeps the maximum of its
// scores so far, the sum of exp(score - maximum), and the values weighted likewise. When a tile raises the maximum,
// the other two are multiplied by `rescale`, which is exp(old maximum - new maximum).
//
// There are two ways to fill a SIMD vector. In `attend`, each lane is one query: a token, and one of the query heads
// that share a KV head. Elements of keys and values are broadcast, so nothing is summed across lanes, and a head may
// have any size. A single token, as in decoding, seldom has enough queries to fill a vector, so in `attend_one` the
// lanes are consecutive elements of a head instead.
//
// Prefetch loops advance by 16 floats, which is one cache line.
#include <math.h>

#include "kernels.h"

EXPORT_SIZE(Run);
EXPORT_SIZE(Batch);
EXPORT_SIZE(Attention);

#define TILE_KEYS 48   // Keys in a tile. It must be a multiple of LANES, and of the 6 and 4 that are scored at once.
#define LOWEST -3e38f  // The initial running maximum. With -infinity, subtracting it from a masked score gives NaN.

INLINE int64_t qkv_width(const Attention *a) {
    return (a->heads + a->kv_heads) * a->key_size + a->kv_heads * a->value_size;
}

// The cache slot of a position in the run's sequence.
INLINE int64_t slot(const Batch *batch, const Run *run, int64_t position) {
    int64_t size = batch->tokens_per_block;
    return batch->blocks[run->table + position / size] * size + position % size;
}

// Fills `keys` and `values` with the cache addresses of `count` positions from `start` on. The rest of the TILE_KEYS
// entries repeat the last address, so loops may read past `count`. If `count` is 0 or negative, as for the tile after
// the last, all entries point to the start of the cache.
INLINE void locate_tile(const Attention *a, const Batch *batch, const Run *run, int64_t kv_head, int64_t start,
                        int count, const float **keys, const float **values) {
    int64_t cache_row = 0;
    for (int key = 0, left_in_block = 0; key < TILE_KEYS; key++) {
        if (key < count && left_in_block--) cache_row++;
        else if (key < count) {
            cache_row = kv_head * batch->slots + slot(batch, run, start + key);
            left_in_block = batch->tokens_per_block - 1 - (start + key) % batch->tokens_per_block;
        }
        keys[key] = a->keys + cache_row * a->key_size, values[key] = a->values + cache_row * a->value_size;
    }
}

// softcap * tanh(scores / softcap), by way of tanh(x) = 2 sigmoid(2x) - 1.
INLINE vec apply_softcap(const Attention *a, vec scores) {
    return a->softcap ? (2.f * sigmoid(scores * (float)(2 / a->softcap)) - 1.f) * (float)a->softcap : scores;
}

INLINE void prefetch_tile(const float **rows, int64_t size) {
    for (int key = 0; key < TILE_KEYS; key++)
        for (int64_t line = 0; line < size; line += 16) __builtin_prefetch(rows[key] + line, 0, 2);
}

// scores[key] = keys[key] . queries, for `count` keys rounded up to a multiple of 6. `queries` is indexed by element
// of the head, and holds 1 or 2 `vectors` of queries. Meanwhile it prefetches the cache rows in `prefetch`.
INLINE void score_tile(const int vectors, const float **keys, const float **prefetch, int count, int64_t size,
                       vec queries[][2], vec scores[][2]) {
    for (int key = 0; key < count; key += 6) {
        vec sums[6][2] = {0};
        for (int64_t line = 0; line < size; line += 16) {
            UNROLLED for (int k = 0; k < 6; k++) __builtin_prefetch(prefetch[key + k] + line, 0, 2);
            for (int64_t index = line; index < min64(line + 16, size); index++)
                UNROLLED for (int k = 0; k < 6; k++)
                    UNROLLED for (int w = 0; w < vectors; w++) sums[k][w] += queries[index][w] * keys[key + k][index];
        }
        UNROLLED for (int k = 0; k < 6; k++)
            UNROLLED for (int w = 0; w < vectors; w++) scores[key + k][w] = sums[k][w];
    }
}

// out = out * rescale + the sum of weights[key] * values[key], for `span` elements of the head from `first` on.
// Meanwhile it prefetches that part of the cache rows in `prefetch`.
INLINE void add_values(const int vectors, const int span, int64_t first, const float **values, const float **prefetch,
                       int count, vec weights[][2], vec rescale[2], vec out[][2]) {
    vec sums[8][2];
    UNROLLED for (int e = 0; e < span; e++)
        UNROLLED for (int w = 0; w < vectors; w++) sums[e][w] = out[first + e][w] * rescale[w];
    for (int key = 0; key < count; key++) {
        __builtin_prefetch(prefetch[key] + first + key % 2 * 8, 0, 2);
        UNROLLED for (int e = 0; e < span; e++)
            UNROLLED for (int w = 0; w < vectors; w++) sums[e][w] += weights[key][w] * values[key][first + e];
    }
    UNROLLED for (int e = 0; e < span; e++)
        UNROLLED for (int w = 0; w < vectors; w++) out[first + e][w] = sums[e][w];
}

// Attention for `count` of the queries that a run has for one KV head, from query `first` on. They are numbered by
// token, and then by head within the group. They must fit in `vectors` vectors, a compile-time 1 or 2.
INLINE void attend(const int vectors, const Attention *a, const Batch *batch, const Run *run, int64_t kv_head,
                   int64_t first, int64_t count, const float *qkv, float *output) {
    int64_t group = a->heads / a->kv_heads, window = a->window ? a->window : INT32_MAX;
    vec queries[a->key_size][2], out[a->value_size][2], running_max[2], running_sum[2];
    ivec positions[2];
    memset(out, 0, sizeof out);
    for (int lane = 0; lane < vectors * LANES; lane++) {  // Unused lanes repeat the last query.
        int64_t query = first + min64(lane, count - 1), token = query / group, head = kv_head * group + query % group;
        const float *from = qkv + (run->row + token) * qkv_width(a) + head * a->key_size;
        int w = lane / LANES, l = lane % LANES;
        for (int64_t index = 0; index < a->key_size; index++) queries[index][w][l] = from[index] * (float)a->scaling;
        positions[w][l] = run->start + token;
        // A sink counts in the softmax as one more score, but adds no value to the output.
        running_max[w][l] = a->sinks ? a->sinks[head] : LOWEST;
        running_sum[w][l] = a->sinks ? 1 : 0;
    }

    // The positions that any of these queries can see. Each lane masks those that its own query cannot.
    int64_t stop = run->start + (first + count - 1) / group + 1;
    int64_t start = max64(positions[0][0] - window + 1, 0);
    // Double-buffered: [now] is the current tile, and [!now] the next, which is located early to be prefetched.
    const float *keys[2][TILE_KEYS], *values[2][TILE_KEYS];
    locate_tile(a, batch, run, kv_head, start, min64(TILE_KEYS, stop - start), keys[0], values[0]);
    prefetch_tile(keys[0], a->key_size);
    for (int now = 0; start < stop; start += TILE_KEYS, now = !now) {
        int key_count = min64(TILE_KEYS, stop - start);
        locate_tile(a, batch, run, kv_head, start + TILE_KEYS, min64(TILE_KEYS, stop - start - TILE_KEYS),
                    keys[!now], values[!now]);
        vec scores[TILE_KEYS][2], rescale[2];
        score_tile(vectors, keys[now], values[now], key_count, a->key_size, queries, scores);
        for (int w = 0; w < vectors; w++) {
            vec new_max = running_max[w];
            for (int key = 0; key < key_count; key++) {
                vec value = apply_softcap(a, scores[key][w]);
                ivec distance = positions[w] - (int32_t)(start + key);
                scores[key][w] = choose((distance >= 0) & (distance < (int32_t)window), value, splat(-INFINITY));
                new_max = max_lanes(scores[key][w], new_max);
            }
            rescale[w] = exp_negative(running_max[w] - new_max);
            running_max[w] = new_max, running_sum[w] *= rescale[w];
            for (int key = 0; key < key_count; key++)
                running_sum[w] += scores[key][w] = exp_negative(scores[key][w] - new_max);
        }
        int64_t index = 0, span = 8 / vectors;
        for (; index + span <= a->value_size; index += span)
            add_values(vectors, span, index, values[now], keys[!now], key_count, scores, rescale, out);
        for (; index < a->value_size; index++)
            add_values(vectors, 1, index, values[now], keys[!now], key_count, scores, rescale, out);
    }

    for (int lane = 0; lane < count; lane++) {
        int64_t token = (first + lane) / group, head = kv_head * group + (first + lane) % group;
        float *to = output + ((run->row + token) * a->heads + head) * a->value_size;
        float inverse_sum = 1 / running_sum[lane / LANES][lane % LANES];
        for (int64_t index = 0; index < a->value_size; index++)
            to[index] = out[index][lane / LANES][lane % LANES] * inverse_sum;
    }
}

// `add_values` for a single query. Here `span` counts vectors of the head's elements, from element `first` on.
INLINE void add_values_one(const int span, int64_t first, const float **values, const float **prefetch, int count,
                           const float *weights, float rescale, float *out) {
    vec sums[8];
    UNROLLED for (int v = 0; v < span; v++) sums[v] = load(out + first + v * LANES) * rescale;
    for (int key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < span; v++) {
            if (v * LANES % 16 == 0) __builtin_prefetch(prefetch[key] + first + v * LANES, 0, 2);
            sums[v] += load(values[key] + first + v * LANES) * weights[key];
        }
    UNROLLED for (int v = 0; v < span; v++) store_partial(out + first + v * LANES, sums[v], LANES);
}

// Attention for a run of one token, and all the query heads of one KV head. Both head sizes must be multiples of LANES.
static void attend_one(const Attention *a, const Batch *batch, const Run *run, int64_t kv_head, const float *qkv,
                       float *output) {
    int64_t group = a->heads / a->kv_heads, key_size = a->key_size, value_size = a->value_size;
    const float *queries = qkv + run->row * qkv_width(a) + kv_head * group * key_size;
    float *outs = output + (run->row * a->heads + kv_head * group) * value_size,
          running_max[group], running_sum[group];
    memset(outs, 0, 4 * group * value_size);
    for (int64_t head = 0; head < group; head++)
        running_max[head] = a->sinks ? a->sinks[kv_head * group + head] : LOWEST,
        running_sum[head] = a->sinks ? 1 : 0;

    int64_t stop = run->stop, start = a->window ? max64(stop - a->window, 0) : 0;
    const float *keys[2][TILE_KEYS], *values[2][TILE_KEYS];
    locate_tile(a, batch, run, kv_head, start, min64(TILE_KEYS, stop - start), keys[0], values[0]);
    prefetch_tile(keys[0], key_size), prefetch_tile(values[0], value_size);
    for (int now = 0; start < stop; start += TILE_KEYS, now = !now) {
        int count = min64(TILE_KEYS, stop - start);
        locate_tile(a, batch, run, kv_head, start + TILE_KEYS, min64(TILE_KEYS, stop - start - TILE_KEYS),
                    keys[!now], values[!now]);
        for (int64_t head = 0; head < group; head++) {
            float scores[TILE_KEYS] = {0}, new_max = running_max[head], *out = outs + head * value_size;
            for (int key = 0; key < count; key += 4) {
                vec sums[4] = {0};
                for (int64_t index = 0; index < key_size; index += LANES) {
                    vec query = load(queries + head * key_size + index);
                    UNROLLED for (int k = 0; k < 4; k++) sums[k] += query * load(keys[now][key + k] + index);
                }
                if (!head)  // The group's first head prefetches the next tile's keys.
                    for (int64_t line = 0; line < key_size; line += 16)
                        UNROLLED for (int k = 0; k < 4; k++) __builtin_prefetch(keys[!now][key + k] + line, 0, 2);
                sum_each_of_four(sums, scores + key);
            }
            vec weights[TILE_KEYS / LANES], lane_max = splat(new_max), sums = {0};
            for (int v = 0; v * LANES < count; v++) {
                vec value = apply_softcap(a, load(scores + v * LANES) * (float)a->scaling);
                weights[v] = choose(lane_numbers() < count - v * LANES, value, splat(-INFINITY));
                lane_max = max_lanes(weights[v], lane_max);
            }
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                new_max = lane_max[lane] > new_max ? lane_max[lane] : new_max;
            for (int v = 0; v * LANES < count; v++) sums += weights[v] = exp_negative(weights[v] - new_max);
            float rescale = exp_negative(splat(running_max[head] - new_max))[0];
            running_max[head] = new_max, running_sum[head] *= rescale;
            UNROLLED for (int lane = 0; lane < LANES; lane++) running_sum[head] += sums[lane];
            // The group's last head prefetches the next tile's values.
            const float **prefetch = values[head == group - 1 ? !now : now];
            int64_t index = 0;
            UNROLLED for (int span = 8; span; span /= 2)
                for (; index + span * LANES <= value_size; index += span * LANES)
                    add_values_one(span, index, values[now], prefetch, count, (const float *)weights, rescale, out);
        }
    }
    for (int64_t head = 0; head < group; head++)
        for (int64_t index = 0; index < value_size; index++) outs[head * value_size + index] /= running_sum[head];
}

void team_attention(const Attention *a, const Batch *batch, const float *qkv, float *output) {
    // A run attends to the earlier runs of its sequence, so all keys and values are cached before any is read.
#pragma omp for schedule(static)
    for (int64_t index = 0; index < batch->run_count; index++) {
        const Run *run = batch->runs + index;
        for (int64_t position = run->start; position < run->stop; position++)
            for (int64_t head = 0; head < a->kv_heads; head++) {
                const float *keys = qkv + (run->row + position - run->start) * qkv_width(a) + a->heads * a->key_size;
                const float *values = keys + a->kv_heads * a->key_size;
                int64_t cache_row = head * batch->slots + slot(batch, run, position);
                memcpy(a->keys + cache_row * a->key_size, keys + head * a->key_size, 4 * a->key_size);
                memcpy(a->values + cache_row * a->value_size, values + head * a->value_size, 4 * a->value_size);
            }
    }
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < batch->run_count * a->kv_heads; task++) {
        const Run *run = batch->runs + task / a->kv_heads;
        int64_t queries = (run->stop - run->start) * (a->heads / a->kv_heads);
        if (run->stop - run->start == 1 && queries < LANES && !(a->key_size % LANES || a->value_size % LANES)) {
            attend_one(a, batch, run, task % a->kv_heads, qkv, output);
            continue;
        }
        for (int64_t first = 0; first < queries; first += 2 * LANES) {
            int64_t count = min64(queries - first, 2 * LANES);
            if (count > LANES) attend(2, a, batch, run, task % a->kv_heads, first, count, qkv, output);
            else attend(1, a, batch, run, task % a->kv_heads, first, count, qkv, output);
        }
    }
}

EXPORT void attention(const Attention *attention, const Batch *batch, const float *qkv, float *output) {
#pragma omp parallel
    team_attention(attention, batch, qkv, output);
}
