/* The inner loop of every matmul: a tile of rows by a panel of weights. */
#pragma once
#include "calls.h"
#include "word.h"

#define PANEL (2 * LANES) /* output columns whose weights lie together */
#define CACHED (4096 * DEPTH / PANEL) /* inputs of a panel of words that fill half of L1 */
#define GROUP 32   /* inputs whose int8 weights share a scale, which lies before them in bf16 */
#define MICRO 16   /* inputs whose FP4 weights share a microscale */
#define IS_4_BITS(kind) ((kind) == INT4 || (kind) == FP4)

/* A panel's weights for one input, and for `k` of them. */
INLINE long step_bytes(int kind) { return PANEL * (kind == FP32 ? 8 : IS_4_BITS(kind) ? 1 : kind >= INT8 ? 2 : 4) / 2; }

INLINE long panel_bytes(int kind, long k) {
    const long group = GROUP_OF(kind);
    const long microscales = TYPE_OF(kind) == FP4 ? group / MICRO : 0;
    if (group) return CEIL_DIV(k, group) * (group * step_bytes(TYPE_OF(kind)) + (4 + microscales) * PANEL);
    return kind == INT8 ? CEIL_DIV(k, GROUP) * (GROUP + 2) * PANEL : CEIL_DIV(k, DEPTH) * DEPTH * step_bytes(kind);
}

/* A panel's weights for one input, in fp32. */
INLINE void load_floats(const char *p, int kind, const vec *scales, vec *pair) {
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

/* A panel's weights for DEPTH inputs, as words. */
INLINE void load_weights(const char *p, int kind, const vec *scales, vec *pair) {
    if (kind == NATIVE) return load_floats(p, FP32, scales, pair);
    vec floats[2][DEPTH];
    UNROLL for (int d = 0; d < DEPTH; d++) {
        load_floats(p + d * step_bytes(kind), kind, scales, pair);
        floats[0][d] = pair[0], floats[1][d] = pair[1];
    }
    pair[0] = ZIP(floats[0]), pair[1] = ZIP(floats[1]);
}

typedef struct {
    vec *sums;          /* a tile, with two vectors a row for each panel */
    const vec *x;       /* a tile of words */
    const char *w;      /* the panels */
    long k, resume;     /* inputs; whether to add to the sums */
    const char *coming; /* what to prefetch */
    long pace;          /* and how many bytes of it for each word */
} matmul_job;

INLINE void add_word(vec *sums, int rows, int panels, int kind, const float *x, const char *w, long bytes,
                     const vec *scales) {
    UNROLL for (int p = 0; p < panels; p++) {
        vec pair[2];
        load_weights(w + p * bytes, kind, scales + 2 * p, pair);
        add_products(sums + 2 * p * rows, rows, pair, x, LANES);
    }
}

INLINE void prefetch(const char *p, long bytes) {
    for (long line = 0; line < bytes; line += 64) __builtin_prefetch(p + line);
}

/* Straight code, because a core that is shared with another hyperthread is bound by instructions. */
INLINE void multiply(const matmul_job *job, int kind, int rows, int panels) {
    const long words = CEIL_DIV(job->k, DEPTH), step = DEPTH * step_bytes(kind);
    const long bytes = panel_bytes(kind, job->k), pace = job->pace;
    const int words_per_line = CEIL_DIV(64, step);
    const char *w = job->w, *coming = job->coming;
    const float *x = (const float *)job->x;
    vec sums[2 * TILE_ROWS], scales[2 * TILE_ROWS] = {0};
    UNROLL for (int v = 0; v < 2 * panels * rows; v++) sums[v] = splat(0);
    if (job->resume) UNROLL for (int v = 0; v < 2 * panels * rows; v++) sums[v] = job->sums[v];
    for (long at = 0; at < words; at += LANES, x += rows * LANES) {
        if (kind == INT8 && at * DEPTH % GROUP == 0) {
            UNROLL for (int p = 0; p < panels; p++) load_floats(w + p * bytes, BF16, 0, scales + 2 * p);
            w += 2 * step / DEPTH, coming += 2 * pace / DEPTH;
        }
        if (panels == 1 && at + LANES <= words) {
            UNROLL for (int i = 0; i < LANES; i++, w += step) {
                /* Each line is asked for once, as asking twice halves the bandwidth on AMD's cores.
                 * Where tiles share a panel, they read it from L2, and so prefetch their own lines too. */
                if (i % words_per_line == 0) {
                    if (pace < step) prefetch(w + 1024, step);
                    prefetch(coming, step > 64 && pace > 64 ? step : 64);
                    coming += words_per_line * pace;
                }
                add_word(sums, rows, panels, kind, x + i, w, bytes, scales);
            }
        } else {
            _Pragma("GCC unroll 1") for (long i = 0; i < MIN(LANES, words - at); i++, w += step, coming += pace) {
                UNROLL for (int p = 0; p < panels; p++) prefetch(coming + p * bytes, step);
                add_word(sums, rows, panels, kind, x + i, w, bytes, scales);
            }
        }
    }
    UNROLL for (int v = 0; v < 2 * panels * rows; v++) job->sums[v] = sums[v];
}

/* One panel, by a tile of 3 rows or more. */
INLINE void multiply_rows(const matmul_job *job, int kind, long rows) {
#define MULTIPLY(n) multiply(job, kind, n, 1)
    FROM_3_ROWS(rows, MULTIPLY);
}

KERNEL __attribute__((noinline)) void multiply_native(const matmul_job *job, long rows) {
    multiply_rows(job, NATIVE, rows);
}
