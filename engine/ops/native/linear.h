/* out = x @ w.T + bias, widening narrow weights in registers. */
#pragma once
#include "calls.h"
#include "vector.h"

#define PANEL (2 * LANES) /* output columns whose weights lie together */
#define TILE_ROWS 6       /* 12 sums, 2 weights and 1 input fill AVX2's 16 registers */
#define TASK_PANELS 4
#define TASK_ROWS 96 /* their inputs stay in L2 while the panels pass */

/* A panel's weights for one input. */
INLINE long step_bytes(int kind) { return PANEL * (kind == FP32 ? 4 : 2); }

INLINE void load_weights(const char *p, int kind, vec *low, vec *high) {
    if (kind == BF16) { /* each 32-bit lane holds column i below column LANES + i */
        uvec pairs = (uvec)load(p);
        *low = (vec)(pairs << 16);
        *high = (vec)(pairs & 0xffff0000);
    } else if (kind == FP16) {
        *low = WIDEN_FP16(p);
        *high = WIDEN_FP16(p + 2 * LANES);
    } else {
        *low = load(p);
        *high = load(p + 4 * LANES);
    }
}

/* `rows` rows by `panels` panels. It prefetches from `ahead` bytes past its weights, moving on by
 * `pace` bytes for each input. */
INLINE void linear_tile(const linear_call *c, int kind, long row, int rows, long panel, int panels,
                        long ahead, long pace) {
    const long k = c->k, step = step_bytes(kind);
    const float *x = c->x + row * k;
    const char *w = c->w + panel * k * step, *coming = w + ahead;
    vec sums[TILE_ROWS][2 * TASK_PANELS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) sums[r][v] = splat(0);
    for (long i = 0; i < k; i++, w += step, coming += pace) {
        UNROLL for (int p = 0; p < panels; p++) {
            vec low, high;
            __builtin_prefetch(coming + p * k * step);
            load_weights(w + p * k * step, kind, &low, &high);
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(x[r * k + i]);
                sums[r][2 * p] += input * low;
                sums[r][2 * p + 1] += input * high;
            }
        }
    }
    vec spilled[TILE_ROWS][2 * TASK_PANELS]; /* a copy, so that `sums` is never indexed at run time */
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) spilled[r][v] = sums[r][v];
    for (int r = 0; r < rows; r++) {
        for (int v = 0; v < 2 * panels; v++) {
            long column = panel * PANEL + v * LANES, left = c->n - column;
            float *out = c->out + (row + r) * c->n + column;
            vec y = spilled[r][v];
            if (c->bias) y += load_some(c->bias + column, left);
            if (c->accumulate) y += load_some(out, left);
            store_some(out, y, left);
        }
    }
}

INLINE void linear_task(const linear_call *c, long task, int kind) {
    long row_tasks = CEIL_DIV(c->rows, TASK_ROWS), groups = CEIL_DIV(c->n, TASK_PANELS * PANEL);
    long first = task / groups * c->rows / row_tasks;
    long rows = (task / groups + 1) * c->rows / row_tasks - first;
    long panel = task % groups * TASK_PANELS, end = panel + TASK_PANELS;
    const long step = step_bytes(kind), bytes = c->k * step;
    /* Few rows are bound by memory: several panels at once keep more loads in flight. */
    if (rows == 1) {
        linear_tile(c, kind, first, 1, panel, 4, 512, step);
    } else if (rows == 2) {
        linear_tile(c, kind, first, 2, panel, 2, 1024, step);
        linear_tile(c, kind, first, 2, panel + 2, 2, 1024, step);
    } else {
        /* The tiles share out the prefetching of this thread's next panel, so that memory stays
         * busy throughout. Threads take tasks in turn, which says where its next task starts. */
        const long tiles = CEIL_DIV(rows, TILE_ROWS), pace = CEIL_DIV(step, tiles);
        for (; panel < end; panel++) {
            long skip = 1 + (panel + 1 == end ? (c->threads - 1) * TASK_PANELS : 0);
            for (long t = 0; t < tiles; t++) {
                long row = first + t * rows / tiles, ahead = skip * bytes + t * bytes / tiles;
                switch (first + (t + 1) * rows / tiles - row) { /* even tiles have at least 3 */
                    case 3: linear_tile(c, kind, row, 3, panel, 1, ahead, pace); break;
                    case 4: linear_tile(c, kind, row, 4, panel, 1, ahead, pace); break;
                    case 5: linear_tile(c, kind, row, 5, panel, 1, ahead, pace); break;
                    default: linear_tile(c, kind, row, 6, panel, 1, ahead, pace);
                }
            }
        }
    }
}

KERNEL void linear_fp32(const void *c, long task) { linear_task(c, task, FP32); }
KERNEL void linear_bf16(const void *c, long task) { linear_task(c, task, BF16); }
KERNEL void linear_fp16(const void *c, long task) { linear_task(c, task, FP16); }

static void linear(team *t, linear_call *c) {
    c->threads = team_active(t);
    task_fn fn = c->kind == BF16 ? linear_bf16 : c->kind == FP16 ? linear_fp16 : linear_fp32;
    team_run(t, fn, c, CEIL_DIV(c->rows, TASK_ROWS) * CEIL_DIV(c->n, TASK_PANELS * PANEL));
}
