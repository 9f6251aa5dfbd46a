/* Attention of all tokens to all, as in a vision tower: two matmuls with a softmax between. */
#pragma once
#include "matmul.h"

#define MAX_DENSE 2048 /* tokens; the scores of a task are on the stack */
#define MAX_DIM 256    /* of a head; so are its queries */
#define DENSE_ROWS 24  /* queries in a task */
#define DENSE_TILES (DENSE_ROWS / TILE_ROWS)

INLINE long whole_panels(long n) { return CEIL_DIV(n, PANEL) * PANEL; }

INLINE float *packed_head(const dense_call *c, long head, int values) {
    return c->packed + (2 * head + values) * whole_panels(c->rows) * whole_panels(c->dim);
}

/* Lay one head's keys and values out as the weights of those matmuls. */
KERNEL void dense_pack_task(const void *args, long head) {
    const dense_call *c = args;
    const long n = c->rows, dim = c->dim, width = c->heads * dim;
    float *keys = packed_head(c, head, 0), *values = packed_head(c, head, 1);
    for (long row = 0; row < whole_panels(n); row++) {
        const float *k = c->qkv + row * 3 * width + width + head * dim, *v = k + width;
        float *column = keys + row / PANEL * PANEL * dim + row % PANEL;
        for (long i = 0; i < dim; i++) column[i * PANEL] = row < n ? k[i] : 0;
        for (long i = 0; row < n && i < whole_panels(dim); i += LANES)
            store(values + (i / PANEL * n + row) * PANEL + i % PANEL, load_some(v + i, dim - i));
    }
}

/* Turns a tile of scores for `n` keys into weights, and gives each row's sum. */
INLINE void weigh(vec *scores, long n, float scale, float *totals) {
    const long vectors = CEIL_DIV(n, LANES);
    vec tops[TILE_ROWS], sums[TILE_ROWS];
    for (long i = n; i % LANES; i++)
        for (int r = 0; r < TILE_ROWS; r++) scores[i / LANES * TILE_ROWS + r][i % LANES] = -INFINITY;
    UNROLL for (int r = 0; r < TILE_ROWS; r++) tops[r] = scores[r], sums[r] = splat(0);
    for (long v = 1; v < vectors; v++)
        UNROLL for (int r = 0; r < TILE_ROWS; r++) tops[r] = LARGER(scores[v * TILE_ROWS + r], tops[r]);
    UNROLL for (int r = 0; r < TILE_ROWS; r++) tops[r] = splat(largest(tops[r]));
    for (long v = 0; v < vectors; v++, scores += TILE_ROWS)
        UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[r] += scores[r] = exponential((scores[r] - tops[r]) * scale);
    UNROLL for (int r = 0; r < TILE_ROWS; r++) totals[r] = sum(sums[r]);
}

KERNEL void dense_task(const void *args, long task) {
    const dense_call *c = args;
    const long n = c->rows, dim = c->dim, width = c->heads * dim, tasks = CEIL_DIV(n, DENSE_ROWS);
    const long head = task / tasks, first = task % tasks * DENSE_ROWS, rows = MIN(DENSE_ROWS, n - first);
    const float *keys = packed_head(c, head, 0), *values = packed_head(c, head, 1);
    vec queries[DENSE_TILES][TILE_ROWS * MAX_DIM / LANES], scores[DENSE_TILES][TILE_ROWS * MAX_DENSE / LANES];
    vec sums[DENSE_TILES][2][TILE_ROWS];
    float totals[DENSE_ROWS];
    for (long t = 0; t < DENSE_TILES; t++)
        make_tile(queries[t], TILE_ROWS, c->qkv + (first + t * TILE_ROWS) * 3 * width + head * dim, 3 * width,
                  rows - t * TILE_ROWS, dim);
    for (long key = 0; key < n; key += PANEL) {
        const char *w = (char *)(keys + key * dim);
        for (long t = 0; t < DENSE_TILES; t++)
            multiply_fp32(&(matmul_job){scores[t] + key / LANES * TILE_ROWS, queries[t], w, dim, 0, w}, TILE_ROWS);
    }
    for (long t = 0; t < DENSE_TILES; t++) weigh(scores[t], n, 1 / sqrtf(dim), totals + t * TILE_ROWS);
    for (long column = 0; column < dim; column += PANEL) {
        for (long key = 0; key < n; key += CACHED) {
            const char *w = (char *)(values + column * n + key * PANEL);
            for (long t = 0; t < DENSE_TILES; t++)
                multiply_fp32(&(matmul_job){sums[t][0], scores[t] + key / LANES * TILE_ROWS, w,
                                           MIN(CACHED, n - key), key, w}, TILE_ROWS);
        }
        for (long r = 0; r < rows; r++)
            for (long v = 0, at = column; v < 2; v++, at += LANES)
                store_some(c->out + (first + r) * width + head * dim + at,
                           sums[r / TILE_ROWS][v][r % TILE_ROWS] / totals[r], dim - at);
    }
}

static void dense_attention(team *t, const dense_call *c) {
    team_run(t, dense_pack_task, c, c->heads);
    team_run(t, dense_task, c, c->heads * CEIL_DIV(c->rows, DENSE_ROWS));
}
