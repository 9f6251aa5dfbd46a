/* The inner loop of every matmul: a tile of rows by a panel of weights. */
#pragma once
#include "calls.h"
#include "vector.h"

#define PANEL (2 * LANES) /* output columns whose weights lie together */
#define TILE_ROWS (LANES == 16 ? 12 : 6) /* 2 sums a row fill most of 32 or 16 registers */
#define CACHED (4096 / PANEL) /* inputs of an fp32 panel that fill half of L1 */
#define GROUP 32   /* inputs whose int8 weights share a scale, which lies before them in bf16 */

/* A panel's weights for one input, and for `k` of them. */
INLINE long step_bytes(int kind) { return PANEL * (kind == FP32 ? 8 : kind == INT4 ? 1 : kind >= INT8 ? 2 : 4) / 2; }

INLINE long panel_bytes(int kind, long k) {
    const long group = GROUP_OF(kind);
    if (group) return CEIL_DIV(k, group) * (group / (TYPE_OF(kind) == INT4 ? 2 : 1) + 4) * PANEL;
    return kind == INT8 ? CEIL_DIV(k, GROUP) * (GROUP + 2) * PANEL : k * step_bytes(kind);
}

INLINE void load_weights(const char *p, int kind, const vec *scales, vec *pair) {
    if (kind == BF16) { /* each 32-bit lane holds column i below column LANES + i */
        uvec both = (uvec)load(p);
        pair[0] = (vec)(both << 16), pair[1] = (vec)(both & 0xffff0000);
    } else if (kind == FP16) {
        pair[0] = FROM_FP16(p), pair[1] = FROM_FP16(p + 2 * LANES);
    } else if (kind == INT8) {
        pair[0] = FROM_INT8(p) * scales[0], pair[1] = FROM_INT8(p + LANES) * scales[1];
    } else {
        pair[0] = load(p), pair[1] = load(p + 4 * LANES);
    }
}

/* A tile holds the first vector of each row, then the second of each, and so on. So one pointer
 * reads it, and its rows cannot fall into one cache set, as they do in a matrix 1024 wide. */
INLINE void make_tile(vec *tile, long rows, const float *x, long stride, long present, long k) {
    for (long i = 0; i < k; i += LANES)
        for (long r = 0; r < rows; r++) *tile++ = r < present ? load_some(x + r * stride + i, k - i) : splat(0);
}

typedef struct {
    vec *sums;          /* a tile, with two vectors a row for each panel */
    const vec *x;       /* a tile */
    const char *w;      /* the panels */
    long k, resume;     /* inputs; whether to add to the sums */
    const char *coming; /* what to prefetch */
    long pace;          /* and how many bytes of it for each input */
} matmul_job;

/* AVX-512 can read the input within the FMA, which saves an instruction and costs a load. Doing so
 * for every other row balances the two. */
#ifndef ADD_FROM_MEMORY
#define ADD_FROM_MEMORY(sum, v, scalar) sum += (v) * (scalar)
#endif

INLINE void add_input(vec *sums, int rows, int panels, int kind, const float *x, const char *w, long bytes,
                      const vec *scales) {
    UNROLL for (int p = 0; p < panels; p++) {
        vec pair[2];
        load_weights(w + p * bytes, kind, scales + 2 * p, pair);
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int v = 0; v < 2; v++) {
                vec sum = sums[(2 * p + v) * rows + r];
                if (r % 2) ADD_FROM_MEMORY(sum, pair[v], x[r * LANES]);
                else sum += pair[v] * x[r * LANES];
                sums[(2 * p + v) * rows + r] = sum;
            }
        }
    }
}

/* Straight code, because a core that is shared with another hyperthread is bound by instructions. */
INLINE void multiply(const matmul_job *job, int kind, int rows, int panels) {
    const long k = job->k, step = step_bytes(kind), bytes = panel_bytes(kind, k), pace = job->pace;
    /* Inputs between prefetches: near ones into L1, far ones into L2. Fewer do for fp32, which is
     * mostly cached, and for a tall tile, which mostly shares the far ones with other tiles. */
    const int near = kind == FP32 ? 4 : CEIL_DIV(64, step);
    const int far = MIN(LANES, kind != FP32 && rows >= TILE_ROWS - 1 ? 4 * near : near);
    const char *w = job->w, *coming = job->coming;
    const float *x = (const float *)job->x;
    vec sums[2 * TILE_ROWS], scales[2 * TILE_ROWS] = {0};
    UNROLL for (int v = 0; v < 2 * panels * rows; v++) sums[v] = splat(0);
    if (job->resume) UNROLL for (int v = 0; v < 2 * panels * rows; v++) sums[v] = job->sums[v];
    for (long at = 0; at < k; at += LANES, x += rows * LANES) {
        if (kind == INT8 && at % GROUP == 0) {
            UNROLL for (int p = 0; p < panels; p++) load_weights(w + p * bytes, BF16, 0, scales + 2 * p);
            w += 2 * step, coming += 2 * pace;
        }
        if (panels == 1 && at + LANES <= k) {
            UNROLL for (int i = 0; i < LANES; i++, w += step) {
                if (i % near == 0) __builtin_prefetch(w + 1024);
                if (i % far == 0) __builtin_prefetch(coming, 0, 2), coming += far * pace;
                add_input(sums, rows, panels, kind, x + i, w, bytes, scales);
            }
        } else {
            _Pragma("GCC unroll 1") for (long i = 0; i < MIN(LANES, k - at); i++, w += step, coming += pace) {
                UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch(coming + p * bytes);
                add_input(sums, rows, panels, kind, x + i, w, bytes, scales);
            }
        }
    }
    UNROLL for (int v = 0; v < 2 * panels * rows; v++) job->sums[v] = sums[v];
}

/* One panel, by a tile of 3 rows or more. */
INLINE void multiply_rows(const matmul_job *job, int kind, long rows) {
#define HEIGHT(n) if (n <= TILE_ROWS && rows == n) multiply(job, kind, n, 1)
    HEIGHT(3); HEIGHT(4); HEIGHT(5); HEIGHT(6); HEIGHT(7);
    HEIGHT(8); HEIGHT(9); HEIGHT(10); HEIGHT(11); HEIGHT(12);
#undef HEIGHT
}

KERNEL __attribute__((noinline)) void multiply_fp32(const matmul_job *job, long rows) {
    multiply_rows(job, FP32, rows);
}
