/* Rope, the KV store and attention that reads the paged cache in place. */
#pragma once
#include "calls.h"
#include "rowwise.h"
#include "vector.h"

#define QUERIES 6       /* that share one pass over a KV head: a group's heads, or nearby tokens */
#define SPAN 256        /* tokens whose scores are held at once; softmax is merged across spans */
#define STORE_ROWS 16   /* tokens in a task of the store */
#define ATTEND_ROWS 2   /* tokens in a task of the attention */

INLINE void rotate(float *head, const float *norm, const attention_call *c, long row) {
    const long half = c->half;
    if (norm) normalise(head, head, norm, c->dim, c->eps);
    for (long i = 0; i < half; i += LANES) {
        long left = half - i;
        vec a = load_some(head + i, left), b = load_some(head + half + i, left);
        vec cos = load_some(c->cos + row * half + i, left);
        vec sin = load_some(c->sin + row * half + i, left);
        store_some(head + i, a * cos - b * sin, left);
        store_some(head + half + i, b * cos + a * sin, left);
    }
}

/* Where one head's share of the block that holds `position` starts, in either cache. */
INLINE long page(const attention_call *c, long row, long position, long head) {
    long block = c->tables[c->sequences[row] * c->table_width + position / BLOCK * c->parts + c->part];
    return block * c->block_stride + head * c->dim * BLOCK;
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
            long at = page(c, row, c->positions[row], h), slot = c->positions[row] % BLOCK;
            rotate(k, c->k_norm, c, row);
            for (long i = 0; i < dim; i++) c->keys[at + i * BLOCK + slot] = k[i];
            if (c->norm_values) normalise(v, v, NULL, dim, c->eps);
            memcpy(c->values + at + slot * dim, v, dim * sizeof(float));
        }
    }
}

typedef struct {
    const float *q;
    float *out;
    long first, end;   /* of the tokens that it attends to */
    float top, weight; /* the running maximum and sum of its softmax */
    float scores[SPAN];
} query;

/* Scores for one block. Slots never written give rubbish, which soften() masks.
 * The block that is read `next` is prefetched into L2, which keeps more misses in flight than L1. */
INLINE void score(query *qs, int count, const float *keys, const float *next, long dim, long at) {
    enum { WIDE = LANES == BLOCK ? 1 : 2 };
    for (int slot = 0; slot < BLOCK; slot += WIDE * LANES) {
        vec sums[QUERIES][WIDE];
        UNROLL for (int r = 0; r < count; r++)
            UNROLL for (int v = 0; v < WIDE; v++) sums[r][v] = splat(0);
        for (long i = 0; i < dim; i++) {
            __builtin_prefetch(next + i * BLOCK, 0, 2);
            UNROLL for (int v = 0; v < WIDE; v++) {
                vec k = load(keys + i * BLOCK + slot + v * LANES);
                UNROLL for (int r = 0; r < count; r++) sums[r][v] += splat(qs[r].q[i]) * k;
            }
        }
        UNROLL for (int r = 0; r < count; r++)
            UNROLL for (int v = 0; v < WIDE; v++)
                store(qs[r].scores + at + slot + v * LANES, sums[r][v]);
    }
}

/* Turn a span's scores into weights, and rescale what earlier spans left in the output. */
KERNEL void soften(query *q, long start, long length, long dim, float cap) {
    const float scale = 1 / sqrtf(dim);
    for (long i = 0; cap && i < length; i += LANES) /* as tanh(y) is 2 sigmoid(2y) - 1 */
        store(q->scores + i, gated(splat(2 * cap / scale), load(q->scores + i) * (2 * scale / cap)) - cap / scale);
    for (long i = 0; i < MIN(q->first - start, length); i++) q->scores[i] = -INFINITY;
    for (long i = MAX(q->end - start, 0); i < CEIL_DIV(length, LANES) * LANES; i++) q->scores[i] = -INFINITY;
    vec tops = splat(q->top), weights = {0};
    for (long i = 0; i < length; i += LANES) tops = LARGER(load(q->scores + i), tops);
    const float top = largest(tops);
    for (long i = 0; i < length; i += LANES) {
        vec p = exponential((load(q->scores + i) - top) * scale);
        store(q->scores + i, p);
        weights += p;
    }
    float fade = exponential(splat((q->top - top) * scale))[0];
    for (long i = 0; i < dim; i++) q->out[i] *= fade;
    q->weight = q->weight * fade + sum(weights);
    q->top = top;
}

/* Add `left` columns (at most two vectors) of one block's weighted values to the outputs. */
INLINE void blend(query *qs, int count, const float *values, const float *next, long dim, long at,
                  long slots, long column, long left) {
    vec sums[QUERIES][2];
    UNROLL for (int r = 0; r < count; r++)
        UNROLL for (int v = 0; v < 2; v++)
            sums[r][v] = load_some(qs[r].out + column + v * LANES, left - v * LANES);
    for (long slot = 0; slot < slots; slot++) {
        UNROLL for (int v = 0; v < 2; v++) {
            if (v * LANES % 16 == 0) __builtin_prefetch(next + column * BLOCK + (slot * 2 + v) * LANES, 0, 2);
            vec value = load_some(values + slot * dim + column + v * LANES, left - v * LANES);
            UNROLL for (int r = 0; r < count; r++) sums[r][v] += splat(qs[r].scores[at + slot]) * value;
        }
    }
    UNROLL for (int r = 0; r < count; r++)
        UNROLL for (int v = 0; v < 2; v++)
            store_some(qs[r].out + column + v * LANES, sums[r][v], left - v * LANES);
}

/* The queries belong to the sequence of `row`, in order. Spans end at multiples of their size, so
 * that sums do not depend on which queries go together. A window's table starts at any block, so
 * there the last bits can. */
INLINE void attend(const attention_call *c, query *qs, int count, long row, long head) {
    const long dim = c->dim, total = qs[count - 1].end;
    for (long start = qs[0].first / BLOCK * BLOCK, length; start < total; start += length) {
        length = MIN(SPAN - start % SPAN, total - start);
        const float *first_values = c->values + page(c, row, start, head);
        for (long at = 0; at < length; at += BLOCK) {
            const float *next =
                at + BLOCK < length ? c->keys + page(c, row, start + at + BLOCK, head) : first_values;
            score(qs, count, c->keys + page(c, row, start + at, head), next, dim, at);
        }
        for (int r = 0; r < count; r++) soften(&qs[r], start, length, dim, c->cap);
        for (long at = 0; at < length; at += BLOCK) {
            const float *values = c->values + page(c, row, start + at, head);
            const float *next = at + BLOCK < length ? c->values : c->keys;
            next += page(c, row, MIN(start + at + BLOCK, total - 1), head);
            long slots = MIN(BLOCK, length - at), column = 0;
            for (; column + 2 * LANES <= dim; column += 2 * LANES)
                blend(qs, count, values, next, dim, at, slots, column, 2 * LANES);
            for (int r = 0; r < count && column < dim; r++)
                blend(qs + r, 1, values, next, dim, at, slots, column, dim - column);
        }
    }
    for (int r = 0; r < count; r++) {
        for (long i = 0; i < dim; i++) qs[r].out[i] /= qs[r].weight;
        if (c->gated) gate_row(qs[r].out, qs[r].q + c->width - c->heads * dim, dim);
    }
}

KERNEL void attend_task(const void *args, long task) {
    const attention_call *c = args;
    const long dim = c->dim, group = c->heads / c->kv_heads, tasks = CEIL_DIV(c->rows, ATTEND_ROWS);
    const long head = task / tasks, first = task % tasks * ATTEND_ROWS;
    const long end = MIN(first + ATTEND_ROWS, c->rows);
    query qs[QUERIES];
    int count = 0;
    for (long row = first; row < end; row++) {
        int ends_sequence = row + 1 == end || c->sequences[row + 1] != c->sequences[row];
        for (long h = head * group; h < (head + 1) * group; h++) {
            query *q = &qs[count++];
            q->q = c->qkv + row * c->width + h * dim;
            q->out = memset(c->out + (row * c->heads + h) * dim, 0, dim * sizeof(float));
            q->first = c->first ? c->first[row] : 0, q->end = c->last[row] + 1;
            q->top = -1e30f; /* finite, so that a span of which it sees nothing gives no NaN */
            q->weight = 0;
            if (count < QUERIES && !(ends_sequence && h + 1 == (head + 1) * group)) continue;
            switch (count) {
                case 1: attend(c, qs, 1, row, head); break;
                case 2: attend(c, qs, 2, row, head); break;
                case 3: attend(c, qs, 3, row, head); break;
                case 4: attend(c, qs, 4, row, head); break;
                case 5: attend(c, qs, 5, row, head); break;
                default: attend(c, qs, 6, row, head);
            }
            count = 0;
        }
    }
}

static void attention(team *t, const attention_call *c) {
    team_run(t, store_task, c, CEIL_DIV(c->rows, STORE_ROWS));
    team_run(t, attend_task, c, CEIL_DIV(c->rows, ATTEND_ROWS) * c->kv_heads);
}
