/* Attention of all tokens to all, as in a vision tower: two products on the tiles of linear.h. */
#pragma once
#include "linear.h"

#define MAX_DENSE 2048 /* tokens; the scores of a task are on the stack */
#define DENSE_ROWS 24  /* queries in a task */

INLINE long whole_panels(long n) { return CEIL_DIV(n, PANEL) * PANEL; }

INLINE float *packed_head(const dense_call *c, long head, int values) {
    return c->packed + (2 * head + values) * whole_panels(c->rows) * whole_panels(c->dim);
}

/* Lay one head's keys and values out as the weights of those products. */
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

KERNEL void product(const linear_call *c) {
    for (long panel = 0; panel < CEIL_DIV(c->n, PANEL); panel++)
        linear_panel(c, FP32, 0, c->rows, panel, panel_bytes(FP32, c->k));
}

/* Turns a row of scores into weights, and returns their sum. */
INLINE float weigh(float *scores, long n, float scale) {
    for (long i = n; i < whole_panels(n); i++) scores[i] = -INFINITY;
    vec tops[2] = {load(scores), load(scores + LANES)}, weights = {0};
    for (long i = PANEL; i < n; i += PANEL) {
        UNROLL for (int v = 0; v < 2; v++) {
            vec s = load(scores + i + v * LANES);
            tops[v] = choose(s > tops[v], s, tops[v]);
        }
    }
    float top = -INFINITY;
    for (int i = 0; i < LANES; i++) top = MAX(top, MAX(tops[0][i], tops[1][i]));
    for (long i = 0; i < n; i += LANES) {
        vec p = exponential((load(scores + i) - top) * scale);
        store(scores + i, p);
        weights += p;
    }
    return sum(weights);
}

KERNEL void dense_task(const void *args, long task) {
    const dense_call *c = args;
    const long n = c->rows, dim = c->dim, width = c->heads * dim, tasks = CEIL_DIV(n, DENSE_ROWS);
    const long head = task / tasks, first = task % tasks * DENSE_ROWS, rows = MIN(DENSE_ROWS, n - first);
    const long stride = whole_panels(n) + 16; /* so that the rows fall into different cache sets */
    float scores[DENSE_ROWS * (MAX_DENSE + 16)] __attribute__((aligned(64))), totals[DENSE_ROWS];
    float *out = c->out + first * width + head * dim;
    product(&(linear_call){scores, c->qkv + first * 3 * width + head * dim, (char *)packed_head(c, head, 0),
                           .rows = rows, .n = n, .k = dim, .x_stride = 3 * width, .out_stride = stride});
    for (long r = 0; r < rows; r++) totals[r] = weigh(scores + r * stride, n, 1 / sqrtf(dim));
    product(&(linear_call){out, scores, (char *)packed_head(c, head, 1),
                           .rows = rows, .n = dim, .k = n, .x_stride = stride, .out_stride = width});
    for (long r = 0; r < rows; r++)
        for (long i = 0; i < dim; i++) out[r * width + i] /= totals[r];
}

static void dense_attention(team *t, const dense_call *c) {
    team_run(t, dense_pack_task, c, c->heads);
    team_run(t, dense_task, c, c->heads * CEIL_DIV(c->rows, DENSE_ROWS));
}
