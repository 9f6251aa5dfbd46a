/* The choice of experts by a sigmoid router. See SigmoidRouter in _ops/operands.py. */
#pragma once
#include "calls.h"
#include "vector.h"

/* Return the index of the largest value, and strike it out. The first wins a tie. */
INLINE long take_largest(float *values, long n) {
    long best = 0;
    for (long i = 1; i < n; i++) best = values[i] > values[best] ? i : best;
    values[best] = -INFINITY;
    return best;
}

KERNEL void choose_task(const void *args, long row) {
    const choose_call *c = args;
    const long size = c->count / c->groups;
    const float *logits = c->logits + row * c->count;
    float merits[c->count], eligible[c->count], group_merits[c->groups];
    for (long e = 0; e < c->count; e++) merits[e] = 1 / (1 + expf(-logits[e])) + c->bias[e];
    for (long group = 0; group < c->groups; group++) {
        const float *members = merits + group * size;
        float *left = memcpy(eligible + group * size, members, size * sizeof(float));
        group_merits[group] = members[take_largest(left, size)];
        group_merits[group] += members[take_largest(left, size)];
    }
    for (long e = 0; e < c->count; e++) eligible[e] = -INFINITY;
    for (long place = 0; place < c->top_groups; place++) {
        const long first = take_largest(group_merits, c->groups) * size;
        memcpy(eligible + first, merits + first, size * sizeof(float));
    }
    float *out = c->out + row * c->count;
    for (long e = 0; e < c->count; e++) out[e] = -INFINITY;
    for (long place = 0; place < c->top; place++) {
        const long e = take_largest(eligible, c->count);
        out[e] = fminf(logits[e], 0) - log1pf(expf(-fabsf(logits[e])));
    }
}

static void choose(team *t, const choose_call *c) {
    team_run(t, choose_task, c, c->rows);
}
