/* Rope, the KV store and attention that reads the paged cache in place.
 *
 * Attention is two matmuls with a softmax between, so the cache holds words (see word.h). A head's
 * keys in a block are [dim / DEPTH][BLOCK] words, and its values are [BLOCK / DEPTH][dim] words. */
#pragma once
#include "calls.h"
#include "rowwise.h"
#include "word.h"

#define TASK_QUERIES 48 /* that share one pass over a KV head: a group's heads, or nearby tokens */
#define SPAN 256        /* tokens whose scores are held at once; softmax is merged across spans */
#define STORE_ROWS 16   /* tokens in a task of the store */
#define MASKED -0x1p22f /* a score whose weight is zero */

INLINE void rotate(float *head, const float *norm, const attention_call *c, long row) {
    const long half = c->half;
    if (norm && !c->norm_after_rope) normalise(head, head, norm, c->dim, c->eps);
    for (long i = 0; i < half; i += LANES) {
        long left = half - i;
        vec a = load_some(head + i, left), b = load_some(head + half + i, left);
        vec cos = load_some(c->cos + row * half + i, left);
        vec sin = load_some(c->sin + row * half + i, left);
        store_some(head + i, a * cos - b * sin, left);
        cos = load_some(c->cos2 + row * half + i, left);
        sin = load_some(c->sin2 + row * half + i, left);
        store_some(head + half + i, b * cos + a * sin, left);
    }
    if (norm && c->norm_after_rope) normalise(head, head, norm, c->dim, c->eps);
}

/* The word at which one head's share of the block that holds `position` starts, in either cache. */
INLINE long page(const attention_call *c, long row, long position, long head) {
    long block = c->tables[c->sequences[row] * c->table_width + position / BLOCK * c->parts + c->part];
    return block * (c->block_stride / DEPTH) + head * c->dim * (BLOCK / DEPTH);
}

INLINE void store_head(const attention_call *c, const float *k, const float *v, long row, long head) {
    const long dim = c->dim, at = page(c, row, c->positions[row], head), slot = c->positions[row] % BLOCK;
    element *values = (element *)(c->values + at + slot / DEPTH * dim) + slot % DEPTH;
    for (long i = 0; i < dim; i += VALUES) {
        const operands key = load_operands(k + i, dim - i), value = load_operands(v + i, dim - i);
        const long count = MIN(VALUES, dim - i);
        for (long j = 0; j < count / DEPTH; j++) c->keys[at + (i / DEPTH + j) * BLOCK + slot] = key.words[j];
        for (long j = 0; j < count; j++) values[(i + j) * DEPTH] = value.values[j];
    }
}

KERNEL void store_task(const void *args, long task) {
    const attention_call *c = args;
    const long dim = c->dim;
    for (long row = task * STORE_ROWS; row < MIN((task + 1) * STORE_ROWS, c->rows); row++) {
        float *q = c->qkv + row * c->width;
        for (long h = 0; h < c->heads; h++) rotate(q + h * dim, c->q_norm, c, row);
        if (c->q_scale) for (long i = 0; i < c->heads * dim; i++) q[i] *= c->q_scale[row];
        for (long h = 0; h < c->kv_heads && !c->borrowed; h++) {
            float *k = q + (c->heads + h) * dim, *v = k + c->kv_heads * dim;
            rotate(k, c->k_norm, c, row);
            if (c->norm_values) normalise(v, v, NULL, dim, c->eps);
            store_head(c, k, v, row, h);
        }
    }
}

typedef struct {
    vec weights; /* the sum of its softmax weights so far, by lane */
    float top;   /* those weights and its output are divided by 2 to this power */
    const float *q;
    float *out;
    long first, end; /* of the tokens that it attends to */
    long gap_start, gap_end; /* of those among them that it skips */
} query;

/* A run of tokens. It has the page of each block, and then the pages to prefetch after them. */
typedef struct {
    long length;
    long pages[SPAN / BLOCK + 2];
} span;

/* Scores of a tile of queries, [dim / DEPTH][TILE_ROWS] words, for two vectors of keys at a time.
 * Slots never written give rubbish, which online_softmax() masks. The keys that come next and these tokens'
 * values are prefetched into L2, which keeps more misses in flight than L1. */
INLINE void score(const attention_call *c, const span *s, const float *tile, float *scores, int rows) {
    for (long at = 0; at < s->length; at += 2 * LANES) {
        const float *keys[2], *next[2], *values[2];
        UNROLL for (int v = 0; v < 2; v++) {
            const long token = at + v * LANES, later = token + MAX(BLOCK, 2 * LANES);
            keys[v] = c->keys + s->pages[token / BLOCK] + token % BLOCK;
            values[v] = c->values + s->pages[token / BLOCK];
            next[v] = c->keys + s->pages[later / BLOCK];
        }
        vec sums[2 * TILE_ROWS];
        UNROLL for (int v = 0; v < 2 * rows; v++) sums[v] = splat(0);
        for (long i = 0; i < c->dim / DEPTH; i++) {
            UNROLL for (int v = 0; v < CEIL_DIV(2 * LANES, BLOCK); v++) {
                __builtin_prefetch(next[v] + i * BLOCK, 0, 2);
                __builtin_prefetch(values[v] + i * BLOCK, 0, 2);
            }
            const vec pair[2] = {load(keys[0] + i * BLOCK), load(keys[1] + i * BLOCK)};
            add_products(sums, rows, pair, tile + i * TILE_ROWS, 1);
        }
        UNROLL for (int v = 0; v < 2; v++)
            UNROLL for (int r = 0; r < rows; r++) store(scores + r * SPAN + at + v * LANES, sums[v * rows + r]);
    }
}

/* Turn a span's scores into words of weights, in place, and rescale what earlier spans have left.
 * The scaling is by whole powers of two, which is exact. So no bit depends on where spans start. */
INLINE void online_softmax(query *q, float *scores, long start, long length, long dim, float cap) {
    const float scale = 1 / sqrtf(dim), to_base_2 = scale * 1.44269504f;
    const long padded = CEIL_DIV(length, VALUES) * VALUES;
    for (long i = 0; cap && i < length; i += LANES) /* as tanh(y) is 2 sigmoid(2y) - 1 */
        store(scores + i, gated(splat(2 * cap / scale), load(scores + i) * (2 * scale / cap)) - cap / scale);
    for (long i = 0; i < MIN(q->first - start, length); i++) scores[i] = -INFINITY;
    for (long i = MAX(q->gap_start - start, 0); i < MIN(q->gap_end - start, length); i++) scores[i] = -INFINITY;
    for (long i = MIN(MAX(q->end - start, 0), length); i < padded; i++) scores[i] = -INFINITY;
    vec tops = splat(-INFINITY);
    for (long i = 0; i < length; i += LANES) tops = LARGER(load(scores + i), tops);
    const float best = largest(tops) * to_base_2;
    if (best > q->top) {
        const float top = ceilf(best), fade = power_of_two(splat(q->top), top)[0];
        for (long i = 0; i < dim; i++) q->out[i] *= fade;
        q->weights *= fade;
        q->top = top;
    }
    const float top = q->top;
    vec weights = q->weights;
    for (long i = 0; i < length; i += VALUES) {
        vec floats[DEPTH];
        UNROLL for (int d = 0; d < DEPTH; d++)
            floats[d] = power_of_two(LARGER(splat(MASKED), load(scores + i + d * LANES) * to_base_2), top);
        const vec words = JOIN(floats);
        ADD_PRODUCT(weights, words, ONES);
        store(scores + i / DEPTH, words);
    }
    q->weights = weights;
}

INLINE void add_value_word(vec *sums, int rows, const float *values, long left, uint32_t mask, const float *weights) {
    const vec pair[2] = {(vec)((uvec)load_some(values, left) & mask),
                         (vec)((uvec)load_some(values + LANES, left - LANES) & mask)};
    add_products(sums, rows, pair, weights, SPAN);
}

/* Add the span's weighted values to the outputs, two vectors of columns at a time. */
INLINE void add_values(const attention_call *c, const span *s, const float *weights, query *qs, int rows) {
    const long dim = c->dim, words = s->length / DEPTH, block_words = BLOCK / DEPTH;
    for (long column = 0; column < dim; column += 2 * LANES) {
        const long left = dim - column;
        vec sums[2 * TILE_ROWS];
        UNROLL for (int v = 0; v < 2; v++)
            UNROLL for (int r = 0; r < rows; r++)
                sums[v * rows + r] = load_some(qs[r].out + column + v * LANES, left - v * LANES);
        for (long i = 0; i < words;) {
            const float *values = c->values + s->pages[i / block_words] + column;
            for (const long end = MIN(i + block_words, words); i < end; i++, values += dim)
                add_value_word(sums, rows, values, left, ~0u, weights + i);
        }
        if (s->length % DEPTH) { /* the other half of the last word has never been written */
            const float *values = c->values + s->pages[words / block_words] + words % block_words * dim;
            add_value_word(sums, rows, values + column, left, 0xffff, weights + words);
        }
        UNROLL for (int v = 0; v < 2; v++)
            UNROLL for (int r = 0; r < rows; r++)
                store_some(qs[r].out + column + v * LANES, sums[v * rows + r], left - v * LANES);
    }
}

KERNEL __attribute__((noinline)) void attend_tile(const attention_call *c, const span *s, long start,
                                                  const float *tile, query *qs, long rows) {
    float scores[TILE_ROWS * SPAN] __attribute__((aligned(64)));
#define SCORE(n) score(c, s, tile, scores, n)
    FROM_1_ROW(rows, SCORE);
    for (long r = 0; r < rows; r++) online_softmax(qs + r, scores + r * SPAN, start, s->length, c->dim, c->cap);
#define ADD_VALUES(n) add_values(c, s, scores, qs, n)
    FROM_1_ROW(rows, ADD_VALUES);
}

/* The queries belong to the sequence of `row`, in order. All their tiles pass over a span in turn,
 * while it is in the cache. */
KERNEL void attend(const attention_call *c, query *qs, long count, long row, long head) {
    const long dim = c->dim, total = qs[count - 1].end, tile_words = dim / DEPTH * TILE_ROWS;
    float tiles[CEIL_DIV(count, TILE_ROWS)][tile_words];
    for (long r = 0; r < count; r++) {
        for (long i = 0; i < dim; i += VALUES) {
            const vec words = load_operands(qs[r].q + i, dim - i).words;
            for (long j = 0; j < MIN(VALUES, dim - i) / DEPTH; j++)
                tiles[r / TILE_ROWS][(i / DEPTH + j) * TILE_ROWS + r % TILE_ROWS] = words[j];
        }
    }
    for (long start = qs[0].first / BLOCK * BLOCK; start < total; start += SPAN) {
        span s;
        for (long b = 0; b < SPAN / BLOCK + 2; b++) s.pages[b] = page(c, row, MIN(start + b * BLOCK, total - 1), head);
        for (long r = 0; r < count; r += TILE_ROWS) {
            const long rows = MIN(TILE_ROWS, count - r);
            s.length = MIN(SPAN, qs[r + rows - 1].end - start);
            if (s.length > 0) attend_tile(c, &s, start, tiles[r / TILE_ROWS], qs + r, rows);
        }
    }
    for (long r = 0; r < count; r++) {
        float weight = 0; /* the halves of the lanes swap if a table starts one block later */
        for (int i = 0; i < LANES / 2; i++) weight += qs[r].weights[i] + qs[r].weights[LANES / 2 + i];
        for (long i = 0; i < dim; i++) qs[r].out[i] /= weight;
        if (c->gated) gate_row(qs[r].out, qs[r].q + c->width - c->heads * dim, dim);
    }
}

/* Rows are attended in runs, each within one sequence. */
INLINE int starts_run(const attention_call *c, long row) {
    const long run_rows = MAX(1, TASK_QUERIES * c->kv_heads / c->heads);
    return row % run_rows == 0 || c->sequences[row] != c->sequences[row - 1];
}

typedef struct {
    const attention_call *call;
    const int32_t *starts; /* the first row of each run, and then the number of rows */
    long runs;
} attention_plan;

KERNEL void attend_task(const void *args, long task) {
    const attention_plan *plan = args;
    const attention_call *c = plan->call;
    const long dim = c->dim, group = c->heads / c->kv_heads, head = task / plan->runs;
    const long first = plan->starts[task % plan->runs], count = (plan->starts[task % plan->runs + 1] - first) * group;
    if (count < 1) __builtin_unreachable();
    query qs[count];
    for (long i = 0; i < count; i++) {
        const long row = first + i / group, h = head * group + i % group;
        qs[i] = (query){
            .top = MASKED / 2, /* finite, so that a span of which it sees nothing gives no NaN */
            .q = c->qkv + row * c->width + h * dim,
            .out = memset(c->out + (row * c->heads + h) * dim, 0, dim * sizeof(float)),
            .first = c->first ? c->first[row] : 0,
            .end = c->last[row] + 1,
            .gap_start = c->gaps ? c->gaps[2 * row] : 0,
            .gap_end = c->gaps ? c->gaps[2 * row + 1] : 0,
        };
    }
    attend(c, qs, count, first, head);
}

/* Without an output, this only rotates the heads, and stores any keys and values. */
KERNEL void attention(team *t, const attention_call *c) {
    team_run(t, store_task, c, CEIL_DIV(c->rows, STORE_ROWS));
    if (!c->out) return;
    long runs = 0;
    for (long row = 0; row < c->rows; row++)
        if (starts_run(c, row)) c->starts[runs++] = row;
    c->starts[runs] = c->rows;
    team_run(t, attend_task, &(attention_plan){c, c->starts, runs}, runs * c->kv_heads);
}
