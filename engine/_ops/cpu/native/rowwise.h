/* Norms and gates. */
#pragma once
#include "calls.h"
#include "vector.h"

#define ROWWISE_ROWS 8 /* rows in a task */

INLINE float sum_of_squares(const float *x, long n) {
    vec squares = {0};
    for (long i = 0; i < n; i += LANES) {
        vec v = load_some(x + i, n - i);
        squares += v * v;
    }
    return sum(squares);
}

/* `w` may be NULL. */
INLINE void normalise(float *out, const float *x, const float *w, long n, float eps) {
    const float scale = 1 / sqrtf(sum_of_squares(x, n) / n + eps);
    for (long i = 0; i < n; i += LANES)
        store_some(out + i, load_some(x + i, n - i) * scale * (w ? load_some(w + i, n - i) : splat(1)), n - i);
}

INLINE void add_normalised(float *out, const float *x, const norm_call *c) {
    const float scale = 1 / sqrtf(sum_of_squares(x, c->n) / c->n + c->eps);
    for (long i = 0; i < c->n; i++) out[i] = (out[i] + x[i] * scale * c->w[i]) * c->scale;
}

/* x *= sigmoid(gates) */
INLINE void gate_row(float *x, const float *gates, long n) {
    for (long i = 0; i < n; i += LANES)
        store_some(x + i, gated(load_some(x + i, n - i), load_some(gates + i, n - i)), n - i);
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
        else if (c->accumulate) add_normalised(out, c->x + row * c->n, c);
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
            store_some(c->out + row * n + i, (c->gelu ? gelu(gate) : gated(gate, gate)) * up, n - i);
        }
    }
}

KERNEL void multiply_task(const void *args, long task) {
    const multiply_call *c = args;
    const long n = c->n;
    for (long row = task * ROWWISE_ROWS; row < MIN((task + 1) * ROWWISE_ROWS, c->rows); row++) {
        for (long i = 0; i < n; i += LANES) {
            vec x = load_some(c->x + row * n + i, n - i);
            vec by = c->columns == 1 ? splat(c->by[row]) : load_some(c->by + row * n + i, n - i);
            store_some(c->x + row * n + i, c->sigmoid ? gated(x, by) : x * by, n - i);
        }
    }
}

static void multiply_by(team *t, const multiply_call *c) {
    team_run(t, multiply_task, c, CEIL_DIV(c->rows, ROWWISE_ROWS));
}

static void norm(team *t, const norm_call *c) {
    team_run(t, norm_task, c, CEIL_DIV(c->rows, ROWWISE_ROWS));
}

static void swiglu(team *t, const swiglu_call *c) {
    team_run(t, swiglu_task, c, CEIL_DIV(c->rows, ROWWISE_ROWS));
}
