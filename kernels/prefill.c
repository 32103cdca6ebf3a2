// Attention for runs of many tokens, with a query in each lane.
//
// A tile's keys, and then its values, are first copied side by side into a buffer. Both steps are then the same small
// matrix product. With `pairs`, that product is in bfloat16, and each 32-bit word of its operands holds two numbers.
#include "attention.h"
#include "products.h"

#define VECTORS 3                   // The most vectors of queries at once.
#define SPAN (LANES == 16 ? 8 : 4)  // Keys, or elements of the values, at once. SPAN * VECTORS sums fit in registers.

typedef vec Queries[VECTORS];  // One number for each query.

// sums[s] += the sum over i of operand[i] * words[s * across + i * along].
INLINE void accumulate(const int vectors, const int pairs, const Queries *operand, int64_t count, const float *words,
                       int64_t across, int64_t along, Queries sums[SPAN]) {
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i++)
        UNROLLED for (int s = 0; s < SPAN; s++) {
            vec word = splat(words[s * across + i * along]);
            UNROLLED for (int v = 0; v < vectors; v++)
                if (pairs) sums[s][v] = add_pair_products(sums[s][v], operand[i][v], word);
                else sums[s][v] += operand[i][v] * word;
        }
}

INLINE vec as_pair(vec first, vec second) {
#ifdef __AVX512BF16__
    ivec interleaved = lane_numbers() | (lane_numbers() + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)interleaved, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
    return (vec)((uvec)round_to_bfloat16(first) >> 16 | (uvec)round_to_bfloat16(second));
#endif
}

// Turns `count` rows, an even number, into half as many rows of pairs.
INLINE void pair_rows(const int vectors, Queries *rows, int64_t count) {
    for (int64_t row = 0; row < count; row += 2)
        UNROLLED for (int v = 0; v < vectors; v++) rows[row / 2][v] = as_pair(rows[row][v], rows[row + 1][v]);
}

// Copies a tile's rows as float32, each padded with zeros to whole vectors.
INLINE void stage_rows(const int format, const char *const *rows, int64_t size, float *staged) {
    for (int key = 0; key < TILE_KEYS; key++) {
        int64_t index = 0;
        for (; index + LANES <= size; index += LANES, staged += LANES)
            store(staged, load_as(format, rows[key] + index * size_of(format)));
        if (index < size)
            store(staged, load_partial_as(format, rows[key] + index * size_of(format), size - index)), staged += LANES;
    }
}

static OUT_OF_LINE void stage(int format, const char *const *rows, int64_t size, float *staged) {
    if (format == BFLOAT16) stage_rows(BFLOAT16, rows, size, staged);
    else if (format == FLOAT16) stage_rows(FLOAT16, rows, size, staged);
    else stage_rows(FLOAT32, rows, size, staged);
}

// Copies a tile's values in bfloat16, with the same element of two consecutive keys in each word.
INLINE void stage_value_pairs(const char *const *rows, int64_t size, float *staged) {
    for (int key = 0; key < TILE_KEYS; key += 2)
        for (int64_t index = 0; index < size; index += LANES, staged += LANES)
            store(staged, (vec)(load_halves(rows[key] + 2 * index) | load_halves(rows[key + 1] + 2 * index) << 16));
}

// scores[key] = keys[key] . queries, for `count` keys rounded up to a multiple of SPAN. Prefetches the tile's values.
INLINE void score_tile(const int vectors, const int pairs, const Attention *a, const Located *tile, int count,
                       const Queries *queries, float *staged, Queries *scores) {
    int64_t words = pairs ? a->key_size / 2 : a->key_size;
    stage(pairs ? FLOAT32 : a->format, tile->keys, words, staged);  // Neighbouring elements are a pair already.
    for (int key = 0; key < count; key += SPAN) {
        for (int s = 0; s < SPAN; s++) prefetch(tile->values[key + s], a->value_size * size_of(a->format));
        Queries sums[SPAN] = {0};
        int64_t width = round_up(words, LANES);
        accumulate(vectors, pairs, queries, words, staged + key * width, width, 1, sums);
        UNROLLED for (int s = 0; s < SPAN; s++)
            UNROLLED for (int v = 0; v < vectors; v++) scores[key + s][v] = sums[s][v];
    }
}

// out = out * rescale + the sum of weights[key] * values[key]. Prefetches the keys of the `next` tile.
INLINE void add_values(const int vectors, const int pairs, const Attention *a, const Located *tile, const Located *next,
                       int count, Queries *weights, const Queries rescale, float *staged, Queries *out) {
    int64_t width = round_up(a->value_size, LANES), keys_to_prefetch = ceil_div(TILE_KEYS * SPAN, a->value_size);
    if (pairs) {
        stage_value_pairs(tile->values, a->value_size, staged);
    } else {
        stage(a->format, tile->values, a->value_size, staged);
    }
    for (int64_t index = 0, key = 0; index < a->value_size; index += SPAN) {
        for (int64_t stop = min64(key + keys_to_prefetch, TILE_KEYS); key < stop; key++)
            prefetch(next->keys[key], a->key_size * size_of(a->format));
        Queries sums[SPAN];
        UNROLLED for (int s = 0; s < SPAN; s++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[s][v] = out[index + s][v] * rescale[v];
        accumulate(vectors, pairs, weights, pairs ? ceil_div(count, 2) : count, staged + index, 1, width, sums);
        UNROLLED for (int s = 0; s < SPAN; s++)
            UNROLLED for (int v = 0; v < vectors; v++) out[index + s][v] = sums[s][v];
    }
}

// Applies any softcap to the scores of the keys from position `start` on, and hides those that a query cannot see.
static void mask_scores(int vectors, const Task *task, const ivec *positions, int64_t start, int count,
                        Queries *scores) {
    const Attention *a = task->a;
    int32_t window = a->window ? min64(a->window, INT32_MAX) : INT32_MAX;
    int32_t nearest = task->run->sees_until ? INT32_MIN : 0;
    for (int key = 0; key < count; key++)
        for (int v = 0; v < vectors; v++) {
            ivec distance = positions[v] - (int32_t)(start + key);
            vec score = apply_softcap(a, scores[key][v]);
            scores[key][v] = choose((distance >= nearest) & (distance < window), score, splat(-INFINITY));
        }
}

// Turns a tile's scores into weights, or into pairs of them, and updates the online softmax.
INLINE void weigh(const int vectors, const int pairs, int count, Queries *scores, Queries running_max,
                  Queries running_sum, Queries rescale) {
    Queries new_max, sums = {0};
    UNROLLED for (int v = 0; v < vectors; v++) new_max[v] = running_max[v];
    for (int key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < vectors; v++) new_max[v] = max_lanes(scores[key][v], new_max[v]);
    if (pairs && count % 2) UNROLLED for (int v = 0; v < vectors; v++) scores[count][v] = splat(-INFINITY);
    for (int key = 0; key < count; key += 1 + pairs)
        UNROLLED for (int v = 0; v < vectors; v++)
            if (pairs) {
                vec first = rough_exp_negative(scores[key][v] - new_max[v]);
                vec second = rough_exp_negative(scores[key + 1][v] - new_max[v]);
                sums[v] += first + second, scores[key / 2][v] = as_pair(first, second);
            } else {
                sums[v] += scores[key][v] = exp_negative(scores[key][v] - new_max[v]);
            }
    UNROLLED for (int v = 0; v < vectors; v++) {
        rescale[v] = exp_negative(running_max[v] - new_max[v]);
        running_max[v] = new_max[v], running_sum[v] = running_sum[v] * rescale[v] + sums[v];
    }
}

// Attention for `count` of the task's queries, from query `first` on. They are numbered by token, and then by head
// within the group. They must fit in `vectors` vectors.
INLINE void attend(const int vectors, const int pairs, const Task *task, int64_t first, int64_t count) {
    const Attention *a = task->a;
    const Run *run = task->run;
    int64_t group = a->heads / a->kv_heads, first_head = task->kv_head * group;
    Queries queries[a->key_size], out[round_up(a->value_size, SPAN)], running_max, running_sum;
    ivec positions[VECTORS];
    for (int64_t token = first / group; token <= (first + count - 1) / group; token++) {
        int64_t row = run->row + token, bytes = group * sizeof(float);
        prefetch(task->qkv + row * qkv_width(a) + first_head * a->key_size, bytes * a->key_size);
        prefetch(task->output + (row * a->heads + first_head) * a->value_size, bytes * a->value_size);
    }
    memset(out, 0, sizeof out);
    for (int lane = 0; lane < vectors * LANES; lane++) {  // Unused lanes repeat the last query.
        int64_t query = first + min64(lane, count - 1), token = query / group, head = first_head + query % group;
        const float *from = task->qkv + (run->row + token) * qkv_width(a) + head * a->key_size;
        int v = lane / LANES, l = lane % LANES;
        for (int64_t index = 0; index < a->key_size; index++) queries[index][v][l] = from[index] * (float)a->scaling;
        positions[v][l] = run->start + token;
        // A sink counts in the softmax as one more score, but adds no value to the output.
        running_max[v][l] = a->sinks ? a->sinks[head] : LOWEST;
        running_sum[v][l] = a->sinks ? 1 : 0;
    }
    if (pairs) pair_rows(vectors, queries, a->key_size);

    int64_t earliest = run->start + first / group, stop = run->start + (first + count - 1) / group + 1;
    stop = max64(stop, run->sees_until);
    int64_t start = a->window ? max64(earliest - a->window + 1, 0) : 0;
    vec staged[TILE_KEYS * ceil_div(max64(a->key_size, a->value_size), LANES)];
    Located tiles[2];  // [now] is the current tile, and [!now] the next, which is located early to be prefetched.
    locate_tile(task, start, stop, tiles);
    for (int now = 0; start < stop; start += TILE_KEYS, now = !now) {
        int keys = min64(TILE_KEYS, stop - start);
        locate_tile(task, start + TILE_KEYS, stop, tiles + !now);
        Queries scores[TILE_KEYS], rescale;
        score_tile(vectors, pairs, a, tiles + now, keys, queries, (float *)staged, scores);
        int all_see_all = start + keys - 1 <= earliest && (!a->window || stop - start <= a->window);
        if (!all_see_all || a->softcap) mask_scores(vectors, task, positions, start, keys, scores);
        weigh(vectors, pairs, keys, scores, running_max, running_sum, rescale);
        add_values(vectors, pairs, a, tiles + now, tiles + !now, keys, scores, rescale, (float *)staged, out);
    }

    for (int lane = 0; lane < count; lane++) {
        int64_t token = (first + lane) / group, head = first_head + (first + lane) % group;
        float *to = task->output + ((run->row + token) * a->heads + head) * a->value_size;
        float inverse_sum = 1 / running_sum[lane / LANES][lane % LANES];
        for (int64_t index = 0; index < a->value_size; index++)
            to[index] = out[index][lane / LANES][lane % LANES] * inverse_sum;
    }
}

INLINE void attend_in_vectors(const int pairs, const Task *task, int64_t first, int64_t count) {
    if (count > 2 * LANES) attend(3, pairs, task, first, count);
    else if (count > LANES) attend(2, pairs, task, first, count);
    else attend(1, pairs, task, first, count);
}

void attend_prefill(const Task *task) {
    const Attention *a = task->a;
    int pairs = HAS_BFLOAT16 && a->format == BFLOAT16 && a->key_size % 2 == 0 && a->value_size % LANES == 0;
    int64_t queries = (task->run->stop - task->run->start) * (a->heads / a->kv_heads);
    for (int64_t first = 0, count; first < queries; first += count) {
        int64_t vectors = ceil_div(queries - first, LANES);
        vectors = ceil_div(vectors, ceil_div(vectors, VECTORS));  // 4 is 2 + 2, not 3 + 1.
        count = min64(queries - first, vectors * LANES);
        if (pairs) attend_in_vectors(1, task, first, count);
        else attend_in_vectors(0, task, first, count);
    }
}
