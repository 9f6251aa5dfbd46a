/* The gated short convolution. A task takes some channels through all the rows, in order. */
#pragma once
#include "calls.h"
#include "vector.h"

#define CONVOLUTION_CHANNELS 256 /* channels in a task */

KERNEL void convolution_task(const void *args, long task) {
    const convolution_call *c = args;
    const long n = c->n, start = task * CONVOLUTION_CHANNELS, end = MIN(start + CONVOLUTION_CHANNELS, n);
    for (long row = 0; row < c->rows; row++) {
        const int32_t *blocks = c->tables + c->sequences[row] * c->table_width;
        const int continues = row && c->sequences[row - 1] == c->sequences[row];
        const float *x = c->x + row * 3 * n;
        float *history = c->cells + blocks[c->write_column] * c->block_stride;
        const float *saved = continues ? history : c->cells + blocks[c->read_column] * c->block_stride;
        for (long i = start; i < end; i += LANES) {
            const long left = end - i;
            vec later = load_some(x + i, left) * load_some(x + 2 * n + i, left);
            vec total = load_some(c->bias + i, left) + later * load_some(c->taps + (c->tap_count - 1) * n + i, left);
            for (long tap = c->tap_count - 2; tap >= 0; tap--) {
                const vec past = c->positions[row] ? load_some(saved + tap * n + i, left) : splat(0);
                store_some(history + tap * n + i, later, left);
                total += past * load_some(c->taps + tap * n + i, left);
                later = past;
            }
            store_some(c->out + row * n + i, total * load_some(x + n + i, left), left);
        }
    }
}

static void gated_convolution(team *t, const convolution_call *c) {
    team_run(t, convolution_task, c, CEIL_DIV(c->n, CONVOLUTION_CHANNELS));
}
