/* RMSNorm, LayerNorm and SwiGLU. */
#pragma once
#include "calls.h"
#include "vector.h"

#define ROWWISE_ROWS 8 /* rows in a task */

INLINE void normalise(float *out, const float *x, const float *w, long n, float eps) {
    vec squares = {0};
    for (long i = 0; i < n; i += LANES) {
        vec v = load_some(x + i, n - i);
        squares += v * v;
    }
    float scale = 1 / sqrtf(sum(squares) / n + eps);
    for (long i = 0; i < n; i += LANES)
        store_some(out + i, load_some(x + i, n - i) * scale * load_some(w + i, n - i), n - i);
}

INLINE void standardise(float *out, const float *x, const float *w, const float *bias, long n, float eps) {
    vec total = {0};
    for (long i = 0; i < n; i += LANES) total += load_some(x + i, n - i);
    const float mean = sum(total) / n;
    for (long i = 0; i < n; i++) out[i] = x[i] - mean;
    normalise(out, out, w, n, eps);
    for (long i = 0; i < n; i++) out[i] += bias[i];
}

KERNEL void norm_task(const void *args, long task) {
    const norm_call *c = args;
    for (long row = task * ROWWISE_ROWS; row < MIN((task + 1) * ROWWISE_ROWS, c->rows); row++) {
        float *out = c->out + row * c->n;
        if (c->bias) standardise(out, c->x + row * c->n, c->w, c->bias, c->n, c->eps);
        else normalise(out, c->x + row * c->n, c->w, c->n, c->eps);
    }
}

KERNEL void swiglu_task(const void *args, long task) {
    const swiglu_call *c = args;
    const long n = c->n;
    for (long row = task * ROWWISE_ROWS; row < MIN((task + 1) * ROWWISE_ROWS, c->rows); row++) {
        const float *x = c->x + row * 2 * n;
        for (long i = 0; i < n; i += LANES) {
            vec gate = load_some(x + i, n - i), up = load_some(x + n + i, n - i);
            store_some(c->out + row * n + i, gated(gate, gate) * up, n - i);
        }
    }
}

static void norm(team *t, const norm_call *c) {
    team_run(t, norm_task, c, CEIL_DIV(c->rows, ROWWISE_ROWS));
}

static void swiglu(team *t, const swiglu_call *c) {
    team_run(t, swiglu_task, c, CEIL_DIV(c->rows, ROWWISE_ROWS));
}
