/* out = x @ w.T + bias, on packed weights of any kind. */
#pragma once
#include "grouped.h"
#include "matmul.h"

#define TASK_PANELS 4
#define TASK_ROWS (48 * DEPTH) /* their inputs stay in L2 while the panels pass */
#define THIN_BYTES (1 << 20) /* the weights in a task of one or two rows */
#define AHEAD 8192 /* bytes between the prefetch and the loads, where weights are read only once */
#ifndef ONE_STREAM
#define ONE_STREAM 0
#endif

/* The rows are cut into tiles of even height. This is where one starts. */
INLINE long tile_row(const linear_call *c, long tile) { return tile * c->rows / CEIL_DIV(c->rows, TILE_ROWS); }

INLINE vec *tile_at(const linear_call *c, long row) { return (vec *)c->tiles + row * CEIL_DIV(c->k, VALUES); }

/* A tile holds the first vector of words of each row, then the second of each, and so on. So one
 * pointer reads it, and its rows cannot fall into one cache set, as they do in a matrix 1024 wide. */
KERNEL void tile_task(const void *args, long tile) {
    const linear_call *c = args;
    const long first = tile_row(c, tile), end = tile_row(c, tile + 1), k = c->k;
    vec *words = tile_at(c, first);
    float reordered[VALUES];
    for (long i = 0; i < k; i += VALUES) {
        for (long row = first; row < end; row++) {
            const float *x = c->x + row * k;
            for (long j = 0; c->order && j < MIN(VALUES, k - i); j++) reordered[j] = x[c->order[i + j]];
            *words++ = load_operands(c->order ? reordered : x + i, k - i).words;
        }
    }
}

/* From a tile of sums to the output. */
KERNEL void finish(const linear_call *c, const vec *sums, long row, long rows, long panel, long panels) {
    const long n = c->n, activate = c->gelu, accumulate = c->accumulate;
    for (long column = panel * PANEL; column < MIN((panel + panels) * PANEL, n); column += LANES) {
        const vec bias = c->bias ? load_some(c->bias + column, n - column) : splat(0);
        float *out = c->out + row * n + column;
        for (long r = 0; r < rows; r++, out += n) {
            vec y = *sums++ + bias;
            if (activate) y = gelu(y);
            if (accumulate) y += load_some(out, n - column);
            store_some(out, y, n - column);
        }
    }
}

/* Where the inputs that a panel needs start, at a whole vector, or where they `end`. */
INLINE long band(const linear_call *c, long panel, int end) { return c->bands ? c->bands[2 * panel + end] : end * c->k; }

/* Several `panels` side by side, or one, with a prefetch `ahead` bytes on in each. */
INLINE void thin_panels(const linear_call *c, int kind, int rows, long panel, int panels, long ahead) {
    const long bytes = panel_bytes(c->kind, c->k);
    const long first = band(c, panel, 0), k = band(c, panel, 1) - first;
    const char *w = c->w + panel * bytes + panel_bytes(c->kind, first);
    vec sums[2 * TASK_PANELS];
    const matmul_job job = {sums, tile_at(c, 0) + first / VALUES * rows, w, k, 0, w + ahead, DEPTH * step_bytes(kind)};
    if (kind >= INT4) multiply_groups(&job, kind, GROUP_OF(c->kind), bytes, rows, panels);
    else multiply(&job, kind, rows, panels);
    finish(c, sums, 0, rows, panel, panels);
}

/* One or two rows are bound by memory. Intel's cores keep more loads in flight over several panels
 * at once, while AMD's read one long stream faster. */
INLINE void thin_task(const linear_call *c, int kind, int rows, long panel, long end) {
    const int panels = TASK_PANELS / rows;
    if (kind >= INT4 && !SCALES_SUMS(kind))
        for (; panel + 2 <= end; panel += 2) thin_panels(c, kind, rows, panel, 2, 2 * panel_bytes(c->kind, c->k));
    if (kind < INT4 && !ONE_STREAM && !c->bands)
        for (; panel + panels <= end; panel += panels) thin_panels(c, kind, rows, panel, panels, 512 * rows);
    for (; panel < end; panel++) thin_panels(c, kind, rows, panel, 1, AHEAD);
}

INLINE void dequantise_int8(vec *words, const char *w, long k) {
    const long step = step_bytes(INT8);
    vec scales[2];
    for (long at = 0; at < k; at += GROUP) {
        load_floats(w, BF16, 0, scales), w += 2 * step;
        UNROLL for (int i = 0; i < GROUP; i += DEPTH, w += DEPTH * step, words += 2)
            load_weights(w, INT8, scales, words);
    }
}

KERNEL __attribute__((noinline)) void multiply_int4(const matmul_job *job, long group, long rows) {
#define MULTIPLY_INT4(n) multiply_groups(job, INT4, group, 0, n, 1)
    FROM_3_ROWS(rows, MULTIPLY_INT4);
}

KERNEL __attribute__((noinline)) void multiply_fp4(const matmul_job *job, long group, long rows) {
#define MULTIPLY_FP4(n) multiply_groups(job, FP4, group, 0, n, 1)
    FROM_3_ROWS(rows, MULTIPLY_FP4);
}

/* One panel by the tiles that start at `rows`. They share out the prefetching of the weights that
 * lie `ahead` bytes on, so that memory stays busy throughout. */
INLINE void panel_task(const linear_call *c, int kind, const long *rows, long tiles, long panel, long ahead) {
    /* Where dequantising is costly, it is done once for all the tiles. */
    const int shared = kind == INT8 ? tiles > 2 : kind >= INT4 && !SCALES_SUMS(kind);
    const long span = shared ? CACHED : c->k, pace = CEIL_DIV(DEPTH * step_bytes(kind), tiles);
    vec sums[2 * TASK_ROWS], words[2 * CACHED / DEPTH];
    const long first = band(c, panel, 0), last = band(c, panel, 1);
    for (long at = first; at < last; at += span) {
        const char *w = c->w + panel * panel_bytes(c->kind, c->k) + panel_bytes(c->kind, at);
        const long k = MIN(span, last - at), share = panel_bytes(c->kind, k) / tiles;
        if (shared && kind >= INT4) dequantise_groups(words, w, kind, GROUP_OF(c->kind), k);
        else if (shared) dequantise_int8(words, w, k);
        for (long t = 0; t < tiles; t++) {
            const long height = rows[t + 1] - rows[t];
            const matmul_job job = {sums + 2 * (rows[t] - rows[0]), tile_at(c, rows[t]) + at / VALUES * height,
                                 shared ? (char *)words : w, k, at - first, w + ahead + t * share, pace};
            if (shared || kind == NATIVE) multiply_native(&job, height);
            else if (!SCALES_SUMS(kind)) multiply_rows(&job, kind, height);
            else if (kind == FP4) multiply_fp4(&job, GROUP_OF(c->kind), height);
            else multiply_int4(&job, GROUP_OF(c->kind), height);
            if (at + k == last) finish(c, job.sums, rows[t], height, panel, 1);
        }
    }
}

/* The panels are dealt into groups of even size, the same number for each thread. */
INLINE long panel_groups(const linear_call *c) {
    const long panels = CEIL_DIV(c->n, PANEL), bytes = panels * panel_bytes(c->kind, c->k);
    const long least = c->rows <= 2 ? CEIL_DIV(bytes, THIN_BYTES) : CEIL_DIV(panels, TASK_PANELS);
    return MIN(panels, CEIL_DIV(least, c->threads) * c->threads);
}

INLINE void linear_task(const linear_call *c, long task, int kind) {
    const long panels = CEIL_DIV(c->n, PANEL), groups = panel_groups(c), group = task % groups;
    const long start = group * panels / groups, end = (group + 1) * panels / groups;
    if (c->rows == 1) return thin_task(c, kind, 1, start, end);
    if (c->rows == 2) return thin_task(c, kind, 2, start, end);
    const long all = CEIL_DIV(c->rows, TILE_ROWS), chunks = CEIL_DIV(c->rows, TASK_ROWS), chunk = task / groups;
    const long first = chunk * all / chunks, tiles = (chunk + 1) * all / chunks - first;
    long rows[TASK_ROWS / TILE_ROWS + 1];
    for (long t = 0; t <= tiles; t++) rows[t] = tile_row(c, first + t);
    for (long p = start; p < end; p++) {
        /* Threads take tasks in turn, which says where this one's next task starts. */
        const long next = p + 1 < end ? p + 1 : (group + c->threads) % groups * panels / groups;
        const long ahead = tiles == 1 ? AHEAD : (next - p) * panel_bytes(c->kind, c->k);
        panel_task(c, kind, rows, tiles, p, ahead);
    }
}

/* The bf16 variant gets no weights in fp32 or fp16, as they are rounded when they are packed. */
KERNEL void linear_fp32(const void *c, long task) { if (DEPTH == 1) linear_task(c, task, FP32); }
KERNEL void linear_bf16(const void *c, long task) { linear_task(c, task, BF16); }
KERNEL void linear_fp16(const void *c, long task) { if (DEPTH == 1) linear_task(c, task, FP16); }
KERNEL void linear_int8(const void *c, long task) { linear_task(c, task, INT8); }
KERNEL void linear_int4(const void *c, long task) { linear_task(c, task, INT4); }
KERNEL void linear_fp8(const void *c, long task) { linear_task(c, task, FP8); }
KERNEL void linear_uint8(const void *c, long task) { linear_task(c, task, UINT8); }
KERNEL void linear_fp4(const void *c, long task) { linear_task(c, task, FP4); }

KERNEL void linear(team *t, linear_call *c) {
    static const task_fn kinds[] = {linear_fp32, linear_bf16, linear_fp16, linear_int8,
                                    linear_int4, linear_fp8, linear_uint8, linear_fp4};
    c->threads = team_active(t);
    team_run(t, tile_task, c, CEIL_DIV(c->rows, TILE_ROWS));
    team_run(t, kinds[TYPE_OF(c->kind)], c, CEIL_DIV(c->rows, TASK_ROWS) * panel_groups(c));
}
