// Attention for one token, with consecutive elements of a head in the lanes. It is bound by reading the cache, so each
// key and value that is loaded serves several query heads.
#include "attention.h"

#define HEADS 4  // The most query heads at once.

// How many keys, or vectors of one value, a loop handles at once. That many sums for each head fit in registers.
INLINE int unroll_for(const int heads) { return heads < 4 || LANES == 16 ? 4 : 2; }

// One head's state in `Batch.partials`: the weighted values, then the running maximum and the running sum.
INLINE float *partial(const Task *task, int64_t piece, int64_t head) {
    int64_t run = task->run - task->batch->runs + piece;
    return task->batch->partials + (run * task->a->heads + head) * (task->a->value_size + 2);
}

// products[head][key] has lanes that sum to keys[key] . queries[head]. Prefetches the keys of the `next` tile.
INLINE void score_tile(const int heads, const int format, const Located *tile, const Located *next, int count,
                       const float *queries, int64_t size, vec products[][TILE_KEYS]) {
    const int unroll = unroll_for(heads);
    for (int key = 0; key < count; key += unroll) {
        UNROLLED for (int s = 0; s < unroll; s++) prefetch(next->keys[key + s], size * size_of(format));
        vec sums[HEADS][4] = {0};
        for (int64_t index = 0; index < size; index += LANES)
            UNROLLED for (int s = 0; s < unroll; s++) {
                vec elements = load_as(format, tile->keys[key + s] + index * size_of(format));
                UNROLLED for (int h = 0; h < heads; h++) sums[h][s] += load(queries + h * size + index) * elements;
            }
        UNROLLED for (int h = 0; h < heads; h++)
            UNROLLED for (int s = 0; s < unroll; s++) products[h][key + s] = sums[h][s];
    }
}

// Turns one head's products into attention weights, and updates its online softmax. Returns the factor by which sums
// over earlier tiles must shrink, now that the maximum may have risen.
INLINE float weigh(const Attention *a, const vec *products, int count, vec *weights, float *running_max,
                   vec *running_sum) {
    vec lane_max = splat(*running_max);
    for (int v = 0; v * LANES < count; v++) {
        vec scores = apply_softcap(a, reduce_each(SUM, products + v * LANES) * (float)a->scaling);
        weights[v] = choose(lane_numbers() < count - v * LANES, scores, splat(-INFINITY));
        lane_max = max_lanes(weights[v], lane_max);
    }
    float new_max = max_of_lanes(lane_max), rescale = exp_negative(splat(*running_max - new_max))[0];
    *running_max = new_max, *running_sum *= rescale;
    for (int v = 0; v * LANES < count; v++) *running_sum += weights[v] = exp_negative(weights[v] - new_max);
    return rescale;
}

// out = out * rescale + the sum of weights[key] * values[key], for `unroll` vectors of each head from element `first`
// on. Prefetches that part of the values of the `next` tile.
INLINE void add_values(const int heads, const int format, const int unroll, int64_t first, const Located *tile,
                       const Located *next, int count, vec weights[][TILE_KEYS / LANES], const float *rescale,
                       int64_t size, float *out) {
    vec sums[HEADS][4];
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int s = 0; s < unroll; s++) sums[h][s] = load(out + h * size + first + s * LANES) * rescale[h];
    for (int key = 0; key < count; key++) {
        prefetch(next->values[key] + first * size_of(format), unroll * LANES * size_of(format));
        UNROLLED for (int s = 0; s < unroll; s++) {
            vec elements = load_as(format, tile->values[key] + (first + s * LANES) * size_of(format));
            UNROLLED for (int h = 0; h < heads; h++) sums[h][s] += elements * ((const float *)weights[h])[key];
        }
    }
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int s = 0; s < unroll; s++) store(out + h * size + first + s * LANES, sums[h][s]);
}

INLINE void add_tile(const int heads, const int format, const Located *tile, const Located *next, int count,
                     vec weights[][TILE_KEYS / LANES], const float *rescale, int64_t size, float *out) {
    int64_t index = 0;
    for (const int unroll = unroll_for(heads); index + unroll * LANES <= size; index += unroll * LANES)
        add_values(heads, format, unroll, index, tile, next, count, weights, rescale, size, out);
    for (; index < size; index += LANES)
        add_values(heads, format, 1, index, tile, next, count, weights, rescale, size, out);
}

// Calls a copy of `function` that is specialized for its first two arguments.
#define SPECIALIZED(function, heads, format, ...)                \
    (heads == 1   ? IN_FORMAT(function, 1, format, __VA_ARGS__)  \
     : heads == 2 ? IN_FORMAT(function, 2, format, __VA_ARGS__)  \
     : heads == 3 ? IN_FORMAT(function, 3, format, __VA_ARGS__)  \
                  : IN_FORMAT(function, 4, format, __VA_ARGS__))
#define IN_FORMAT(function, heads, format, ...)                    \
    (format == BFLOAT16  ? function(heads, BFLOAT16, __VA_ARGS__)  \
     : format == FLOAT16 ? function(heads, FLOAT16, __VA_ARGS__)   \
                         : function(heads, FLOAT32, __VA_ARGS__))

// Attention of `heads` query heads, from `first_head` on, to the positions from `start` up to `stop`.
static void attend(const Task *task, int64_t first_head, int heads, int64_t start, int64_t stop) {
    const Attention *a = task->a;
    int format = a->format;
    const float *queries = task->qkv + task->run->row * qkv_width(a) + first_head * a->key_size;
    int64_t size = a->value_size;
    float out[heads * size], running_max[HEADS];
    vec running_sum[HEADS] = {0};  // Spread over the lanes.
    memset(out, 0, sizeof out);
    for (int h = 0; h < heads; h++) {
        int has_sink = a->sinks && !task->run->piece;
        running_max[h] = has_sink ? a->sinks[first_head + h] : LOWEST, running_sum[h][0] = has_sink;
    }

    Located tiles[2];  // [now] is the current tile, and [!now] the next, which is located early to be prefetched.
    locate_tile(task, start, stop, tiles);
    for (int key = 0; key < TILE_KEYS; key++) prefetch(tiles->keys[key], a->key_size * size_of(format));
    for (int key = 0; key < TILE_KEYS; key++) prefetch(tiles->values[key], size * size_of(format));
    for (int now = 0; start < stop; start += TILE_KEYS, now = !now) {
        int count = min64(TILE_KEYS, stop - start);
        locate_tile(task, start + TILE_KEYS, stop, tiles + !now);
        vec products[HEADS][TILE_KEYS], weights[HEADS][TILE_KEYS / LANES];
        float rescale[HEADS];
        SPECIALIZED(score_tile, heads, format, tiles + now, tiles + !now, round_up(count, LANES), queries, a->key_size,
                    products);
        for (int h = 0; h < heads; h++)
            rescale[h] = weigh(a, products[h], count, weights[h], running_max + h, running_sum + h);
        SPECIALIZED(add_tile, heads, format, tiles + now, tiles + !now, count, weights, rescale, size, out);
    }

    for (int h = 0; h < heads; h++) {
        float sum = sum_of_lanes(running_sum[h]);
        if (task->run->pieces > 1) {
            float *to = memcpy(partial(task, 0, first_head + h), out + h * size, size * sizeof(float));
            to[size] = running_max[h], to[size + 1] = sum;
        } else {
            float *to = task->output + (task->run->row * a->heads + first_head + h) * size;
            for (int64_t index = 0; index < size; index++) to[index] = out[h * size + index] / sum;
        }
    }
}

// Attention of one KV head's query heads, to one piece of the sequence's keys.
void attend_decode(const Task *task) {
    const Attention *a = task->a;
    const Run *run = task->run;
    int64_t oldest = a->window ? max64(run->stop - a->window, 0) : 0;
    int64_t length = round_up(ceil_div(run->stop - oldest, run->pieces), TILE_KEYS);
    int64_t start = oldest + run->piece * length, stop = min64(start + length, run->stop);
    int64_t group = a->heads / a->kv_heads, end = (task->kv_head + 1) * group;
    for (int64_t head = end - group, heads; head < end; head += heads) {
        heads = ceil_div(end - head, ceil_div(end - head, HEADS));  // Even shares: 6 heads are 3 and 3, not 4 and 2.
        attend(task, head, heads, start, stop);
    }
}

// Joins the pieces' partial results into one softmax, by rescaling each to the largest maximum.
void merge_pieces(const Task *task) {
    int64_t group = task->a->heads / task->a->kv_heads, size = task->a->value_size, pieces = task->run->pieces;
    for (int64_t head = task->kv_head * group; head < (task->kv_head + 1) * group; head++) {
        float most = LOWEST, sum = 0, *to = task->output + (task->run->row * task->a->heads + head) * size;
        for (int64_t piece = 0; piece < pieces; piece++) most = fmaxf(most, partial(task, piece, head)[size]);
        memset(to, 0, size * sizeof(float));
        for (int64_t piece = 0; piece < pieces; piece++) {
            const float *from = partial(task, piece, head);
            float rescale = exp_negative(splat(from[size] - most))[0];
            sum += from[size + 1] * rescale;
            for (int64_t index = 0; index < size; index++) to[index] += from[index] * rescale;
        }
        for (int64_t index = 0; index < size; index++) to[index] /= sum;
    }
}
