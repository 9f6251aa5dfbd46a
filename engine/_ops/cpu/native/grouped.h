/* Matmuls on weights whose codes are INT4, UINT8, FP4 or FP8.
 *
 * Each group of a panel's inputs starts with a word for each column: its fp32 scale, and for integers,
 * its zero in the lowest four or eight bits. A lane of each vector that follows holds the codes of its
 * two columns in turn, for as many inputs as fit. In FP4, each 32 inputs start with one more vector,
 * which has their two microscales as it would have two inputs in FP8. Every weight is dequantised
 * exactly, and is then rounded to a word and summed as any other.
 *
 * 4 bits in the bf16 variant are the exception, as that would take three times as long as reading
 * them. There the words hold `code - zero` or the FP4 code's value, which are exact, and the scale
 * multiplies the sum of the inputs that share it. */
#pragma once
#include "matmul.h"

#define QUAD 4 /* inputs that are dequantised together */
#define SCALES_SUMS(kind) (DEPTH == 2 && IS_4_BITS(kind))

typedef struct {
    vec scale[2], offset[2];
    vec whole[2];            /* in FP4, the group's scale, which `scale` has times a microscale */
    const char *microscales; /* and the vector that those come from */
} group_scales;

INLINE long quad_bytes(int kind) { return QUAD * step_bytes(kind); }

/* As a float that is 256 more than the nibble at bit 15, or 16 more than that at bit 19. */
INLINE vec nibble(uvec bits, int upper) {
    return (vec)(upper ? (bits & 15 << 19) | 0x41800000 : (bits & 15 << 15) | 0x43800000);
}

INLINE group_scales load_scales(const char *w, int kind) {
    group_scales s = {0};
    UNROLL for (int v = 0; v < 2; v++) {
        const uvec word = (uvec)load(w + 4 * LANES * v);
        /* See dequantise() for what they undo. */
        s.scale[v] = kind == INT4 ? (vec)(word & ~15u) : (vec)word * 0x1p120f;
        s.offset[v] = -s.scale[v] * nibble(word << (15 + 4 * v), v);
        if (SCALES_SUMS(kind)) s.offset[v] = (vec)((16 - (word & 15)) * 0x01010101);
        if (kind == UINT8) s.scale[v] = (vec)(word & ~255u), s.offset[v] = (vec)(word & 255);
        if (kind == FP4) s.whole[v] = s.scale[v];
    }
    return s;
}

/* Column `v` of input `i`, 2^120 times too small. */
INLINE vec small_fp8(const char *w, int i, int v) {
    const uvec word = (uvec)load(w + i / 2 * 4 * LANES) << (24 - 16 * (i % 2) - 8 * v);
    return (vec)((uvec)((ivec)word >> 4) & 0x87f00000);
}

/* Bring the scales up to the quad at `w`, whose first input is `at`. Return the bytes that lie before its codes. */
INLINE long load_microscales(const char *w, int kind, group_scales *s, long at) {
    if (kind != FP4 || at % MICRO) return 0;
    const int second = at / MICRO & 1;
    if (!second) s->microscales = w;
    UNROLL for (int v = 0; v < 2; v++) s->scale[v] = small_fp8(s->microscales, second, v) * s->whole[v];
    return second ? 0 : 4 * LANES;
}

/* Of input `i` of a quad. INT4's bits are moved into a float's, and one shift serves both nibbles of a byte. */
INLINE vec dequantise(const char *w, int kind, const group_scales *s, int i, int v) {
    if (kind == FP8) return small_fp8(w, i, v) * s->scale[v];
    if (kind == UINT8) {
        const uvec code = (uvec)load(w + i / 2 * 4 * LANES) >> (16 * (i % 2) + 8 * v) & 255;
        return __builtin_convertvector((ivec)code - (ivec)s->offset[v], vec) * s->scale[v];
    }
    const uvec word = (uvec)load(w);
    if (kind == FP4) return FROM_FP4(word >> (8 * i + 4 * v)) * s->scale[v];
    return nibble(i < 2 ? word << (15 - 8 * i) : word >> (8 * i - 15), v) * s->scale[v] + s->offset[v];
}

/* Of the DEPTH inputs from `i` on. */
INLINE vec dequantise_words(const char *w, int kind, const group_scales *s, int i, int v) {
#if DEPTH == 2
    if (SCALES_SUMS(kind)) { /* the bytes of a lane are inputs 0, 2, 1 and 3 */
        if (kind == FP4) return FP4_PAIRS((uvec)load(w) >> 4 * (i + v));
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
        group_scales s = load_scales(w, kind);
        w += 4 * PANEL;
        for (long at = 0; at < group; at += QUAD, w += quad_bytes(kind)) {
            w += load_microscales(w, kind, &s, at);
            UNROLL for (int i = 0; i < QUAD; i += DEPTH)
                UNROLL for (int v = 0; v < 2; v++) *words++ = dequantise_words(w, kind, &s, i, v);
        }
    }
}

/* Move the sums into the totals, times their scales. */
INLINE void scale_sums(vec *totals, vec *sums, const group_scales *s, int rows, int panels) {
    UNROLL for (int v = 0; v < 2 * panels * rows; v++)
        totals[v] += sums[v] * s[v / rows / 2].scale[v / rows % 2], sums[v] = splat(0);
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
                /* Where a vector has 32 values, this is a constant, and so no branch is left. */
                const long place = VALUES % (2 * MICRO) ? at + quad : quad;
                long skipped = 0;
                UNROLL for (int p = 0; p < panels; p++) {
                    skipped = load_microscales(w + p * bytes, kind, s + p, place);
                    prefetch(coming + p * bytes, skipped);
                }
                w += skipped, coming += skipped * pace / (DEPTH * step_bytes(kind));
                UNROLL for (int p = 0; p < panels; p++) {
                    prefetch(coming + p * bytes, quad_bytes(kind));
                    UNROLL for (int i = 0; i < QUAD; i += DEPTH) {
                        vec pair[2];
                        UNROLL for (int v = 0; v < 2; v++) pair[v] = dequantise_words(w + p * bytes, kind, s + p, i, v);
                        add_products(sums + 2 * p * rows, rows, pair, x + (quad + i) / DEPTH, LANES);
                    }
                }
                w += quad_bytes(kind), coming += QUAD / DEPTH * pace;
                if (SCALES_SUMS(kind) && kind == FP4 && (quad + QUAD) % MICRO == 0)
                    scale_sums(totals, sums, s, rows, panels);
            }
        }
        if (SCALES_SUMS(kind) && kind == INT4) scale_sums(totals, sums, s, rows, panels);
    }
    if (!SCALES_SUMS(kind)) UNROLL for (int v = 0; v < 2 * panels * rows; v++) totals[v] = sums[v];
}
