/* Matmuls on 4-bit and FP8 weights.
 *
 * Each group of a panel's inputs starts with a word for each column: its fp32 scale, and for 4 bits,
 * its zero in the lowest four. A lane of each vector that follows holds the codes of its two columns
 * in turn, for as many inputs as fit. Every weight is dequantised exactly, and is then rounded to a
 * word and summed as any other.
 *
 * 4 bits in the bf16 variant are the exception, as that would take three times as long as reading
 * them. There the words hold `code - zero`, which is exact, and the scale multiplies a group's sum. */
#pragma once
#include "matmul.h"

#define QUAD 4 /* inputs that are dequantised together */
#define SCALES_SUMS(kind) (DEPTH == 2 && (kind) == INT4)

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
        if (SCALES_SUMS(kind)) s.offset[v] = (vec)((16 - (word & 15)) * 0x01010101);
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
#if DEPTH == 2
    if (SCALES_SUMS(kind)) { /* the bytes of a lane are inputs 0, 2, 1 and 3 */
        const uvec indices = ((uvec)load(w) >> 4 * v & 0x0f0f0f0f) + (uvec)s->offset[v];
        return LESS_16(indices >> 4 * i);
    }
#endif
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

/* Dequantises as it goes. For one or two rows, two panels side by side have enough sums in flight to
 * hide their latency. */
INLINE void multiply_groups(const matmul_job *job, int kind, long group, long bytes, int rows, int panels) {
    const long k = job->k, pace = job->pace;
    const char *w = job->w, *coming = job->coming;
    const float *x = (const float *)job->x;
    vec sums[2 * TILE_ROWS], *totals = job->sums;
    UNROLL for (int v = 0; v < 2 * panels * rows; v++) totals[v] = sums[v] = splat(0);
    for (long start = 0; start < k; start += group) {
        group_scales s[2];
        UNROLL for (int p = 0; p < panels; p++) {
            s[p] = load_scales(w + p * bytes, kind);
            prefetch(coming + p * bytes, 4 * PANEL);
        }
        w += 4 * PANEL, coming += 4 * PANEL * pace / (DEPTH * step_bytes(kind));
        for (long at = start; at < MIN(start + group, k); at += VALUES, x += rows * LANES) {
            UNROLL for (int quad = 0; quad < VALUES; quad += QUAD) {
                UNROLL for (int p = 0; p < panels; p++) {
                    prefetch(coming + p * bytes, quad_bytes(kind));
                    UNROLL for (int i = 0; i < QUAD; i += DEPTH) {
                        vec pair[2];
                        UNROLL for (int v = 0; v < 2; v++) pair[v] = dequantise_words(w + p * bytes, kind, s + p, i, v);
                        add_products(sums + 2 * p * rows, rows, pair, x + (quad + i) / DEPTH, LANES);
                    }
                }
                w += quad_bytes(kind), coming += QUAD / DEPTH * pace;
            }
        }
        UNROLL for (int v = 0; v < 2 * panels * rows; v++) {
            if (SCALES_SUMS(kind)) totals[v] += sums[v] * s[v / rows / 2].scale[v / rows % 2], sums[v] = splat(0);
        }
    }
    if (!SCALES_SUMS(kind)) UNROLL for (int v = 0; v < 2 * panels * rows; v++) totals[v] = sums[v];
}
