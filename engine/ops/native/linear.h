/* out = x @ w.T + bias, widening narrow weights in registers. */
#pragma once
#include "calls.h"
#include "vector.h"

#define PANEL (2 * LANES) /* output columns whose weights lie together */
#define TILE_ROWS 6       /* 12 sums, 2 weights and 1 input fill AVX2's 16 registers */
#define TASK_PANELS 4
#define TASK_ROWS 96 /* their inputs stay in L2 while the panels pass */
#define MAX_WIDENED 2048 /* inputs; a longer fp32 panel would not stay in the cache */
#define GROUP 32     /* inputs whose int8 weights share a scale, which lies before them in bf16 */

/* A panel's weights for one input, and for all of them. */
INLINE long step_bytes(int kind) { return PANEL * (kind == FP32 ? 4 : kind == INT8 ? 1 : 2); }

INLINE long panel_bytes(int kind, long k) {
    return kind == INT8 ? CEIL_DIV(k, GROUP) * (GROUP + 2) * PANEL : k * step_bytes(kind);
}

INLINE void load_weights(const char *p, int kind, vec *low, vec *high) {
    if (kind == BF16) { /* each 32-bit lane holds column i below column LANES + i */
        uvec pairs = (uvec)load(p);
        *low = (vec)(pairs << 16);
        *high = (vec)(pairs & 0xffff0000);
    } else if (kind == FP16) {
        *low = WIDEN_FP16(p);
        *high = WIDEN_FP16(p + 2 * LANES);
    } else if (kind == INT8) {
        *low = WIDEN_INT8(p);
        *high = WIDEN_INT8(p + LANES);
    } else {
        *low = load(p);
        *high = load(p + 4 * LANES);
    }
}

/* As x * sigmoid(2y), which is GELU's x * (1 + tanh(y)) / 2. */
INLINE vec gelu(vec x) { return x / (1.0f + exponential(x * (-1.59576912f - 0.0713548163f * x * x))); }

/* `rows` rows by `panels` panels. It prefetches from `ahead` bytes past its weights, moving on by
 * `pace` bytes for each input. It leaves int8 weights in `widened` as an fp32 panel, if given. */
INLINE void linear_tile(const linear_call *c, int kind, long row, int rows, long panel, int panels,
                        long ahead, long pace, float *widened) {
    const long k = c->k, step = step_bytes(kind), bytes = panel_bytes(kind, k), stride = c->x_stride;
    const float *x = c->x + row * stride;
    const char *w = c->w + panel * bytes, *coming = w + ahead;
    vec sums[TILE_ROWS][2 * TASK_PANELS], scales[2 * TASK_PANELS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) sums[r][v] = splat(0);
    for (long i = 0; i < k;) {
        if (kind == INT8) {
            UNROLL for (int p = 0; p < panels; p++)
                load_weights(w + p * bytes, BF16, &scales[2 * p], &scales[2 * p + 1]);
            w += 2 * step, coming += 2 * pace;
        }
        for (long end = kind == INT8 ? MIN(i + GROUP, k) : k; i < end; i++, w += step, coming += pace) {
            UNROLL for (int p = 0; p < panels; p++) {
                vec low, high;
                __builtin_prefetch(coming + p * bytes);
                load_weights(w + p * bytes, kind, &low, &high);
                if (kind == INT8) low *= scales[2 * p], high *= scales[2 * p + 1];
                if (widened) store(widened + i * PANEL, low), store(widened + i * PANEL + LANES, high);
                UNROLL for (int r = 0; r < rows; r++) {
                    vec input = splat(x[r * stride + i]);
                    sums[r][2 * p] += input * low;
                    sums[r][2 * p + 1] += input * high;
                }
            }
        }
    }
    if (!(c->bias || c->gelu || c->accumulate) && (panel + panels) * PANEL <= c->n) {
        float *out = c->out + row * c->out_stride + panel * PANEL;
        const long out_stride = c->out_stride;
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 2 * panels; v++) store(out + r * out_stride + v * LANES, sums[r][v]);
        return;
    }
    vec spilled[TILE_ROWS][2 * TASK_PANELS]; /* a copy, so that `sums` is never indexed at run time */
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) spilled[r][v] = sums[r][v];
    for (int r = 0; r < rows; r++) {
        for (int v = 0; v < 2 * panels; v++) {
            long column = panel * PANEL + v * LANES, left = c->n - column;
            float *out = c->out + (row + r) * c->out_stride + column;
            vec y = spilled[r][v];
            if (c->bias) y += load_some(c->bias + column, left);
            if (c->gelu) y = gelu(y);
            if (c->accumulate) y += load_some(out, left);
            store_some(out, y, left);
        }
    }
}

/* One panel for any number of rows, in tiles of even height. They share out the prefetching of the
 * panel that lies `ahead` bytes on, so that memory stays busy throughout. */
INLINE void linear_panel(const linear_call *c, int kind, long first, long rows, long panel, long ahead) {
    const long tiles = CEIL_DIV(rows, TILE_ROWS), pace = CEIL_DIV(step_bytes(kind), tiles);
    for (long t = 0; t < tiles; t++, ahead += panel_bytes(kind, c->k) / tiles) {
        long row = first + t * rows / tiles;
        switch (first + (t + 1) * rows / tiles - row) {
            case 1: linear_tile(c, kind, row, 1, panel, 1, ahead, pace, 0); break;
            case 2: linear_tile(c, kind, row, 2, panel, 1, ahead, pace, 0); break;
            case 3: linear_tile(c, kind, row, 3, panel, 1, ahead, pace, 0); break;
            case 4: linear_tile(c, kind, row, 4, panel, 1, ahead, pace, 0); break;
            case 5: linear_tile(c, kind, row, 5, panel, 1, ahead, pace, 0); break;
            default: linear_tile(c, kind, row, 6, panel, 1, ahead, pace, 0);
        }
    }
}

/* Widening int8 is dear, so the first tile leaves its result for the others. */
KERNEL void int8_panel(const linear_call *c, long first, long rows, long panel, long ahead) {
    float widened[MAX_WIDENED * PANEL] __attribute__((aligned(64)));
    linear_tile(c, INT8, first, 4, panel, 1, ahead, step_bytes(INT8), widened);
    linear_call rest = *c;
    rest.w = (char *)widened, rest.out += panel * PANEL, rest.n -= panel * PANEL;
    if (rest.bias) rest.bias += panel * PANEL;
    linear_panel(&rest, FP32, first + 4, rows - 4, 0, 0);
}

INLINE void linear_task(const linear_call *c, long task, int kind) {
    long row_tasks = CEIL_DIV(c->rows, TASK_ROWS), groups = CEIL_DIV(c->n, TASK_PANELS * PANEL);
    long first = task / groups * c->rows / row_tasks;
    long rows = (task / groups + 1) * c->rows / row_tasks - first;
    long panel = task % groups * TASK_PANELS, end = panel + TASK_PANELS;
    /* Few rows are bound by memory: several panels at once keep more loads in flight. */
    if (rows == 1) {
        linear_tile(c, kind, first, 1, panel, 4, 512, step_bytes(kind), 0);
    } else if (rows == 2) {
        linear_tile(c, kind, first, 2, panel, 2, 1024, step_bytes(kind), 0);
        linear_tile(c, kind, first, 2, panel + 2, 2, 1024, step_bytes(kind), 0);
    } else {
        for (; panel < end; panel++) {
            /* Threads take tasks in turn, which says where this one's next task starts. */
            long skip = 1 + (panel + 1 == end ? (c->threads - 1) * TASK_PANELS : 0);
            long ahead = skip * panel_bytes(kind, c->k);
            if (kind == INT8 && rows > TILE_ROWS && c->k <= MAX_WIDENED) int8_panel(c, first, rows, panel, ahead);
            else linear_panel(c, kind, first, rows, panel, ahead);
        }
    }
}

KERNEL void linear_fp32(const void *c, long task) { linear_task(c, task, FP32); }
KERNEL void linear_bf16(const void *c, long task) { linear_task(c, task, BF16); }
KERNEL void linear_fp16(const void *c, long task) { linear_task(c, task, FP16); }
KERNEL void linear_int8(const void *c, long task) { linear_task(c, task, INT8); }

static void linear(team *t, linear_call *c) {
    static const task_fn kinds[] = {linear_fp32, linear_bf16, linear_fp16, linear_int8};
    c->threads = team_active(t), c->x_stride = c->k, c->out_stride = c->n;
    long tasks = CEIL_DIV(c->rows, TASK_ROWS) * CEIL_DIV(c->n, TASK_PANELS * PANEL);
    team_run(t, kinds[c->kind], c, tasks);
}
