/* The gated delta rule. A task takes one head of one sequence through its tokens, in order. */
#pragma once
#include "calls.h"
#include "rowwise.h"

#define STRIP 4 /* vectors of a state's row that are worked on together */

/* Convolve `n` channels from `channel` on, and move them into their history. */
INLINE void convolve(const delta_call *c, float *out, float *history, const float *x, long channel, long n) {
    const long channels = 2 * c->key_heads * c->key_dim + c->heads * c->dim, kept = 2 * c->key_dim + c->dim;
    for (long i = 0; i < n; i += LANES) {
        const float *taps = c->taps + channel + i;
        vec later = load_some(x + channel + i, n - i);
        vec total = later * load_some(taps + (c->tap_count - 1) * channels, n - i);
        for (long tap = c->tap_count - 2; tap >= 0; tap--) {
            const vec past = load_some(history + tap * kept + i, n - i);
            store_some(history + tap * kept + i, later, n - i);
            total += past * load_some(taps + tap * channels, n - i), later = past;
        }
        store_some(out + i, gated(total, total), n - i);
    }
}

INLINE void scale_to(float *x, long n, float length) {
    const float scale = length / sqrtf(sum_of_squares(x, n) + 1e-6f);
    for (long i = 0; i < n; i++) x[i] *= scale;
}

/* For `left` columns: fade the state, correct what it recalls for the key, and read it by the query. */
INLINE void update(float *state, float *out, const float *q, const float *k, const float *v, long key_dim,
                   long dim, float decay, float strength, long left) {
    vec change[STRIP] = {0}, read[STRIP] = {0};
    for (long i = 0; i < key_dim; i++)
        UNROLL for (int s = 0; s < STRIP; s++) change[s] += k[i] * load_some(state + i * dim + s * LANES, left - s * LANES);
    UNROLL for (int s = 0; s < STRIP; s++)
        change[s] = (load_some(v + s * LANES, left - s * LANES) - change[s] * decay) * strength;
    for (long i = 0; i < key_dim; i++) {
        const float key = k[i], query = q[i];
        UNROLL for (int s = 0; s < STRIP; s++) {
            const vec now = load_some(state + i * dim + s * LANES, left - s * LANES) * decay + key * change[s];
            store_some(state + i * dim + s * LANES, now, left - s * LANES);
            read[s] += query * now;
        }
    }
    UNROLL for (int s = 0; s < STRIP; s++) store_some(out + s * LANES, read[s], left - s * LANES);
}

KERNEL void delta_task(const void *args, long task) {
    const delta_call *c = args;
    const long sequence = task / c->heads, head = task % c->heads, dim = c->dim, key_dim = c->key_dim;
    const long keys = c->key_heads * key_dim, key = head / (c->heads / c->key_heads) * key_dim;
    long row = 0;
    while (c->sequences[row] < sequence) row++;
    if (c->sequences[row] != sequence) return;

    const long number = c->first_cell + head, kept = 2 * key_dim + dim;
    const long bytes = (key_dim * dim + (c->tap_count - 1) * kept) * sizeof(float);
    const int32_t *blocks = c->tables + sequence * c->table_width + number / c->block_cells;
    float *cells = c->cells + number % c->block_cells * c->cell_stride;
    float *state = cells + blocks[0] * c->block_stride, *history = state + key_dim * dim;
    if (!c->positions[row]) memset(state, 0, bytes);
    else if (blocks[c->state_blocks] != blocks[0]) memcpy(state, cells + blocks[c->state_blocks] * c->block_stride, bytes);

    float q[kept], *k = q + key_dim, *v = k + key_dim;
    for (; row < c->rows && c->sequences[row] == sequence; row++) {
        const float *x = c->x + row * 2 * (keys + c->heads * dim), *gates = c->gates + row * 2 * c->heads + head;
        convolve(c, q, history, x, key, key_dim);
        convolve(c, k, history + key_dim, x, keys + key, key_dim);
        convolve(c, v, history + 2 * key_dim, x, 2 * keys + head * dim, dim);
        scale_to(q, key_dim, 1 / sqrtf(key_dim));
        scale_to(k, key_dim, 1);
        const float strength = 1 / (1 + expf(-gates[0])), pace = gates[c->heads] + c->biases[head];
        const float decay = exponential(splat(c->rates[head] * (pace > 20 ? pace : log1pf(expf(pace)))))[0];
        float *out = c->out + (row * c->heads + head) * dim;
        long at = 0;
        for (; at + STRIP * LANES <= dim; at += STRIP * LANES)
            update(state + at, out + at, q, k, v + at, key_dim, dim, decay, strength, STRIP * LANES);
        if (at < dim) update(state + at, out + at, q, k, v + at, key_dim, dim, decay, strength, dim - at);
        normalise(out, out, c->norm, dim, c->eps);
        const float *z = x + 2 * keys + (c->heads + head) * dim;
        for (long i = 0; i < dim; i++) out[i] *= z[i];
        gate_row(out, z, dim);
    }
}

static void delta(team *t, const delta_call *c) {
    team_run(t, delta_task, c, (c->sequences[c->rows - 1] + 1) * c->heads);
}
