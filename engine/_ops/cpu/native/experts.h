/* Routed experts. Each takes its own tokens through linear(), and one that has none is not read. */
#pragma once
#include "linear.h"
#include "rowwise.h"

#define UNCHOSEN -1.0f

/* A row's scores become its share of each expert. */
KERNEL void route_task(const void *args, long row) {
    const experts_call *c = args;
    float *scores = c->scores + row * c->count, best[c->top], total = 0;
    long chosen[c->top];
    for (long place = 0; place < c->top; place++) {
        long expert = 0;
        for (long e = 1; e < c->count; e++) expert = scores[e] > scores[expert] ? e : expert;
        chosen[place] = expert, best[place] = scores[expert], scores[expert] = -INFINITY;
        total += expf(best[place] - best[0]);
    }
    for (long e = 0; c->softmax_over_all && e < c->count; e++) total += expf(scores[e] - best[0]);
    for (long e = 0; e < c->count; e++) scores[e] = UNCHOSEN;
    for (long place = 0; place < c->top; place++)
        scores[chosen[place]] = c->weighs_inputs ? 1 / (1 + expf(-best[place])) : expf(best[place] - best[0]) / total;
    if (!c->accumulate) memset(c->out + row * c->width, 0, c->width * sizeof(float));
}

INLINE void expert_matmul(team *t, float *out, const float *x, const char *all, long expert, long kind,
                           float *tiles, long rows, long n, long k) {
    linear(t, &(linear_call){out, x, all + expert * CEIL_DIV(n, PANEL) * panel_bytes(kind, k), NULL, tiles,
                             rows, n, k, kind});
}

KERNEL void experts(team *t, const experts_call *c) {
    const long width = c->width, inner = c->inner;
    float *tiles = c->scratch, *x = tiles + c->rows * (width + inner + LANES);
    float *gate_up = x + c->rows * width, *active = gate_up + c->rows * 2 * inner;
    team_run(t, route_task, c, c->rows);
    for (long expert = 0; expert < c->count; expert++) {
        const float *shares = c->scores + expert;
        long taken = 0;
        for (long row = 0; row < c->rows; row++) {
            if (shares[row * c->count] == UNCHOSEN) continue;
            const float share = c->weighs_inputs ? shares[row * c->count] : 1;
            for (long i = 0; i < width; i++) x[taken * width + i] = c->x[row * width + i] * share;
            taken++;
        }
        if (!taken) continue;
        expert_matmul(t, gate_up, x, c->gate_up, expert, c->gate_up_kind, tiles, taken, 2 * inner, width);
        swiglu(t, &(swiglu_call){active, gate_up, taken, inner, c->gelu});
        expert_matmul(t, x, active, c->down, expert, c->down_kind, tiles, taken, width, inner);
        const float *y = x;
        for (long row = 0; row < c->rows; row++) {
            if (shares[row * c->count] == UNCHOSEN) continue;
            const float share = (c->weighs_inputs ? 1 : shares[row * c->count]) * (c->scales ? c->scales[expert] : 1);
            for (long i = 0; i < width; i++) c->out[row * width + i] += y[i] * share;
            y += width;
        }
    }
}
