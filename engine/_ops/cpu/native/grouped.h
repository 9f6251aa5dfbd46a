/* Matmuls on 4-bit and FP8 weights.
 *
 * Each group of a panel's inputs starts with a word for each column: its fp32 scale, and for 4 bits,
 * its zero in the lowest four. A lane of each vector that follows holds the codes of its two columns
 * in turn, for as many inputs as fit. Every weight is dequantised exactly, and is then rounded to a
 * word and summed as any other. */
#pragma once
#include "matmul.h"

#define QUAD 4 /* inputs that are dequantised together */

typedef struct {
    vec scale[2], offset[2];
} group_scales;

INLINE long quad_bytes(int kind) { return QUAD * PANEL / (kind == INT4 ? 2 : 1); }

/* As a float that is 256 more than the nibble at bit 15, or 16 more than that at bit 19. */
INLINE vec nibble(uvec bits, int upper) {
    return (vec)(upper ? (bits & 15 << 19) | 0x41800000 : (bits & 15 << 15) | 0x43800000);
}

INLINE group_scales load_scales(const char *w, int kind) {
    group_scales s;
    UNROLL for (int v = 0; v < 2; v++) {
        const uvec word = (uvec)load(w + 4 * LANES * v);
        /* See dequantise() for what they undo. */
        s.scale[v] = kind == INT4 ? (vec)(word & ~15u) : (vec)word * 0x1p120f;
        s.offset[v] = -s.scale[v] * nibble(word << (15 + 4 * v), v);
    }
    return s;
}

/* Of input `i` of a quad. The bits are moved into a float's: one shift serves both nibbles of
 * a byte, and FP8 comes out 2^120 times too small. */
INLINE vec dequantise(const char *w, int kind, const group_scales *s, int i, int v) {
    if (kind == FP8) {
        const uvec word = (uvec)load(w + i / 2 * 4 * LANES) << (24 - 16 * (i % 2) - 8 * v);
        return (vec)((uvec)((ivec)word >> 4) & 0x87f00000) * s->scale[v];
    }
    const uvec word = (uvec)load(w);
    return nibble(i < 2 ? word << (15 - 8 * i) : word >> (8 * i - 15), v) * s->scale[v] + s->offset[v];
}

/* Of the DEPTH inputs from `i` on. */
INLINE vec dequantise_words(const char *w, int kind, const group_scales *s, int i, int v) {
    vec floats[DEPTH];
    UNROLL for (int d = 0; d < DEPTH; d++) floats[d] = dequantise(w, kind, s, i + d, v);
    return ZIP(floats);
}

/* Whole groups of one panel. */
INLINE void dequantise_groups(vec *words, const char *w, int kind, long group, long k) {
    for (long start = 0; start < k; start += group) {
        const group_scales s = load_scales(w, kind);
        w += 4 * PANEL;
        for (long at = 0; at < group; at += QUAD, w += quad_bytes(kind))
            UNROLL for (int i = 0; i < QUAD; i += DEPTH)
                UNROLL for (int v = 0; v < 2; v++) *words++ = dequantise_words(w, kind, &s, i, v);
    }
}

/* One or two rows. Two panels side by side have enough sums in flight to hide their latency. */
INLINE void multiply_groups(const matmul_job *job, int kind, long group, long bytes, int rows, int panels) {
    const char *w = job->w;
    vec sums[2 * 2 * 2] = {0};
    for (long start = 0; start < job->k; start += group) {
        group_scales s[2];
        UNROLL for (int p = 0; p < panels; p++) s[p] = load_scales(w + p * bytes, kind);
        w += 4 * PANEL;
        for (long at = start; at < MIN(start + group, job->k); at += QUAD, w += quad_bytes(kind)) {
            const float *x = (const float *)(job->x + at / VALUES * rows) + at % VALUES / DEPTH;
            UNROLL for (int p = 0; p < panels; p++) prefetch(w + (p + panels) * bytes, quad_bytes(kind), 3);
            UNROLL for (int i = 0; i < QUAD; i += DEPTH) {
                UNROLL for (int p = 0; p < panels; p++) {
                    vec pair[2];
                    UNROLL for (int v = 0; v < 2; v++) pair[v] = dequantise_words(w + p * bytes, kind, s + p, i, v);
                    add_products(sums + 2 * p * rows, rows, pair, x + i / DEPTH, LANES);
                }
            }
        }
    }
    UNROLL for (int v = 0; v < 2 * panels * rows; v++) job->sums[v] = sums[v];
}
