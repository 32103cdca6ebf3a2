// Causal attention that reads the cache's pages in place, with a running softmax.
//
// In `attend`, each lane of a vector is one query: a token and one of the heads that share a key head. Keys and
// values are broadcast, so nothing is summed across lanes, and a head may have any size. One token seldom has
// queries enough to fill a vector, so in `attend_one` the lanes are a head's elements instead.
#include <math.h>

#include "kernels.h"

EXPORT_SIZE(Run);
EXPORT_SIZE(Batch);
EXPORT_SIZE(Attention);

#define KEYS 48         // Scored at a time.
#define LOWEST -3e38f   // Where the running maximum starts. It is finite, so that differences are no NaN.

INLINE int64_t row_size(const Attention *a) { return (a->heads + a->kv_heads) * a->key_size + a->kv_heads * a->value_size; }

INLINE int64_t slot(const Batch *batch, const Run *run, int64_t position) {
    int64_t size = batch->tokens_per_block;
    return batch->blocks[run->table + position / size] * size + position % size;
}

// Where the keys and values of `count` positions are. Spare places repeat the last.
INLINE void locate(const Attention *a, const Batch *batch, const Run *run, int64_t kv_head, int64_t start, int count,
                   const float **keys, const float **values) {
    int64_t place = 0;
    for (int key = 0, in_block = 0; key < KEYS; key++) {
        if (key < count && in_block--) place++;
        else if (key < count) {
            place = kv_head * batch->slots + slot(batch, run, start + key);
            in_block = batch->tokens_per_block - 1 - (start + key) % batch->tokens_per_block;
        }
        keys[key] = a->keys + place * a->key_size, values[key] = a->values + place * a->value_size;
    }
}

INLINE vec capped(const Attention *a, vec scores) {
    return a->softcap ? (2.f * sigmoid(scores * (float)(2 / a->softcap)) - 1.f) * (float)a->softcap : scores;
}

INLINE void fetch(const float **rows, int64_t size) {
    for (int key = 0; key < KEYS; key++)
        for (int64_t line = 0; line < size; line += 16) __builtin_prefetch(rows[key] + line, 0, 2);
}

// scores[key] = key . query, for `count` keys rounded up to 6. Meanwhile it asks memory for the rows `ahead`.
INLINE void score(const int width, const float **keys, const float **ahead, int count, int64_t size, vec queries[][2],
                  vec scores[][2]) {
    for (int key = 0; key < count; key += 6) {
        vec sums[6][2] = {0};
        for (int64_t line = 0; line < size; line += 16) {
            UNROLLED for (int k = 0; k < 6; k++) __builtin_prefetch(ahead[key + k] + line, 0, 2);
            for (int64_t index = line; index < least(line + 16, size); index++)
                UNROLLED for (int k = 0; k < 6; k++)
                    UNROLLED for (int w = 0; w < width; w++) sums[k][w] += queries[index][w] * keys[key + k][index];
        }
        UNROLLED for (int k = 0; k < 6; k++)
            UNROLLED for (int w = 0; w < width; w++) scores[key + k][w] = sums[k][w];
    }
}

// out = out * kept + the weighted values, for `span` elements of a head from `first` on.
INLINE void gather(const int width, const int span, int64_t first, const float **values, const float **ahead, int count,
                   vec weights[][2], vec kept[2], vec out[][2]) {
    vec sums[8][2];
    UNROLLED for (int e = 0; e < span; e++)
        UNROLLED for (int w = 0; w < width; w++) sums[e][w] = out[first + e][w] * kept[w];
    for (int key = 0; key < count; key++) {
        __builtin_prefetch(ahead[key] + first + key % 2 * 8, 0, 2);
        UNROLLED for (int e = 0; e < span; e++)
            UNROLLED for (int w = 0; w < width; w++) sums[e][w] += weights[key][w] * values[key][first + e];
    }
    UNROLLED for (int e = 0; e < span; e++)
        UNROLLED for (int w = 0; w < width; w++) out[first + e][w] = sums[e][w];
}

// Queries `first` up to `first + count` of a run and a key head, in `width` vectors.
INLINE void attend(const int width, const Attention *a, const Batch *batch, const Run *run, int64_t kv_head,
                   int64_t first, int64_t count, const float *qkv, float *output) {
    int64_t group = a->heads / a->kv_heads, window = a->window ? a->window : INT32_MAX;
    vec queries[a->key_size][2], out[a->value_size][2], highest[2], total[2];
    ivec positions[2];
    memset(out, 0, sizeof out);
    for (int lane = 0; lane < width * LANES; lane++) {  // Spare lanes repeat the last query.
        int64_t query = first + least(lane, count - 1), token = query / group, head = kv_head * group + query % group;
        const float *from = qkv + (run->row + token) * row_size(a) + head * a->key_size;
        int w = lane / LANES, l = lane % LANES;
        for (int64_t index = 0; index < a->key_size; index++) queries[index][w][l] = from[index] * (float)a->scaling;
        positions[w][l] = run->start + token;
        highest[w][l] = a->sinks ? a->sinks[head] : LOWEST;  // A sink takes probability, and has no value.
        total[w][l] = a->sinks ? 1 : 0;
    }

    int64_t stop = run->start + (first + count - 1) / group + 1;
    int64_t start = most(positions[0][0] - window + 1, 0);
    const float *keys[2][KEYS], *values[2][KEYS];  // Of this round and the next, by turns.
    locate(a, batch, run, kv_head, start, least(KEYS, stop - start), keys[0], values[0]);
    fetch(keys[0], a->key_size);
    for (int now = 0; start < stop; start += KEYS, now = !now) {
        int keys_now = least(KEYS, stop - start);
        locate(a, batch, run, kv_head, start + KEYS, least(KEYS, stop - start - KEYS), keys[!now], values[!now]);
        vec scores[KEYS][2], kept[2];
        score(width, keys[now], values[now], keys_now, a->key_size, queries, scores);
        for (int w = 0; w < width; w++) {
            vec high = highest[w];
            for (int key = 0; key < keys_now; key++) {
                vec value = capped(a, scores[key][w]);
                ivec distance = positions[w] - (int32_t)(start + key);
                scores[key][w] = choose((distance >= 0) & (distance < (int32_t)window), value, splat(-INFINITY));
                high = larger(scores[key][w], high);
            }
            kept[w] = exp_negative(highest[w] - high);
            highest[w] = high, total[w] *= kept[w];
            for (int key = 0; key < keys_now; key++) total[w] += scores[key][w] = exp_negative(scores[key][w] - high);
        }
        int64_t index = 0, span = 8 / width;
        for (; index + span <= a->value_size; index += span)
            gather(width, span, index, values[now], keys[!now], keys_now, scores, kept, out);
        for (; index < a->value_size; index++)
            gather(width, 1, index, values[now], keys[!now], keys_now, scores, kept, out);
    }

    for (int lane = 0; lane < count; lane++) {
        int64_t token = (first + lane) / group, head = kv_head * group + (first + lane) % group;
        float *to = output + ((run->row + token) * a->heads + head) * a->value_size;
        float share = 1 / total[lane / LANES][lane % LANES];
        for (int64_t index = 0; index < a->value_size; index++) to[index] = out[index][lane / LANES][lane % LANES] * share;
    }
}

// out = out * kept + the weighted values, for `span` vectors of a head from element `first` on.
INLINE void gather_one(const int span, int64_t first, const float **values, const float **ahead, int count,
                       const float *weights, float kept, float *out) {
    vec sums[8];
    UNROLLED for (int v = 0; v < span; v++) sums[v] = load(out + first + v * LANES) * kept;
    for (int key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < span; v++) {
            if (v * LANES % 16 == 0) __builtin_prefetch(ahead[key] + first + v * LANES, 0, 2);
            sums[v] += load(values[key] + first + v * LANES) * weights[key];
        }
    UNROLLED for (int v = 0; v < span; v++) store_some(out + first + v * LANES, sums[v], LANES);
}

// A run of one token, for heads of whole vectors.
static void attend_one(const Attention *a, const Batch *batch, const Run *run, int64_t kv_head, const float *qkv,
                       float *output) {
    int64_t group = a->heads / a->kv_heads, key_size = a->key_size, value_size = a->value_size;
    const float *queries = qkv + run->row * row_size(a) + kv_head * group * key_size;
    float *outs = output + (run->row * a->heads + kv_head * group) * value_size, highest[group], total[group];
    memset(outs, 0, 4 * group * value_size);
    for (int64_t head = 0; head < group; head++)
        highest[head] = a->sinks ? a->sinks[kv_head * group + head] : LOWEST, total[head] = a->sinks ? 1 : 0;

    int64_t stop = run->stop, start = a->window ? most(stop - a->window, 0) : 0;
    const float *keys[2][KEYS], *values[2][KEYS];
    locate(a, batch, run, kv_head, start, least(KEYS, stop - start), keys[0], values[0]);
    fetch(keys[0], key_size), fetch(values[0], value_size);
    for (int now = 0; start < stop; start += KEYS, now = !now) {
        int count = least(KEYS, stop - start);
        locate(a, batch, run, kv_head, start + KEYS, least(KEYS, stop - start - KEYS), keys[!now], values[!now]);
        for (int64_t head = 0; head < group; head++) {
            float scores[KEYS] = {0}, high = highest[head], *out = outs + head * value_size;
            for (int key = 0; key < count; key += 4) {
                vec sums[4] = {0};
                for (int64_t index = 0; index < key_size; index += LANES) {
                    vec query = load(queries + head * key_size + index);
                    UNROLLED for (int k = 0; k < 4; k++) sums[k] += query * load(keys[now][key + k] + index);
                }
                if (!head)  // The first head asks memory for the next keys, and the last for the next values.
                    for (int64_t line = 0; line < key_size; line += 16)
                        UNROLLED for (int k = 0; k < 4; k++) __builtin_prefetch(keys[!now][key + k] + line, 0, 2);
                sum_each_of_four(sums, scores + key);
            }
            vec weights[KEYS / LANES], highs = splat(high), sums = {0};
            for (int v = 0; v * LANES < count; v++) {
                vec value = capped(a, load(scores + v * LANES) * (float)a->scaling);
                weights[v] = choose(lane_numbers() < count - v * LANES, value, splat(-INFINITY));
                highs = larger(weights[v], highs);
            }
            UNROLLED for (int lane = 0; lane < LANES; lane++) high = highs[lane] > high ? highs[lane] : high;
            for (int v = 0; v * LANES < count; v++) sums += weights[v] = exp_negative(weights[v] - high);
            float kept = exp_negative(splat(highest[head] - high))[0];
            highest[head] = high, total[head] *= kept;
            UNROLLED for (int lane = 0; lane < LANES; lane++) total[head] += sums[lane];
            const float **ahead = values[head == group - 1 ? !now : now];
            int64_t index = 0;
            UNROLLED for (int span = 8; span; span /= 2)
                for (; index + span * LANES <= value_size; index += span * LANES)
                    gather_one(span, index, values[now], ahead, count, (const float *)weights, kept, out);
        }
    }
    for (int64_t head = 0; head < group; head++)
        for (int64_t index = 0; index < value_size; index++) outs[head * value_size + index] /= total[head];
}

void team_attention(const Attention *a, const Batch *batch, const float *qkv, float *output) {
#pragma omp for schedule(static)
    for (int64_t index = 0; index < batch->run_count; index++) {
        const Run *run = batch->runs + index;
        for (int64_t position = run->start; position < run->stop; position++)
            for (int64_t head = 0; head < a->kv_heads; head++) {
                const float *keys = qkv + (run->row + position - run->start) * row_size(a) + a->heads * a->key_size;
                const float *values = keys + a->kv_heads * a->key_size;
                int64_t place = head * batch->slots + slot(batch, run, position);
                memcpy(a->keys + place * a->key_size, keys + head * a->key_size, 4 * a->key_size);
                memcpy(a->values + place * a->value_size, values + head * a->value_size, 4 * a->value_size);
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
