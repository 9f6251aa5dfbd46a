/* Arithmetic on vectors of LANES floats. The including file defines LANES and TARGET. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define KERNEL static TARGET
/* Always inlined, so that constant arguments unroll loops and keep sums in registers. */
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(float *p, vec v) { memcpy(p, &v, sizeof v); }

/* For the end of a row, where `left` may be under LANES. Missing lanes read as zero. */
INLINE vec load_some(const float *p, long left) {
    if (left >= LANES) return load(p);
#if defined(LOAD_FIRST) && !defined(__SANITIZE_ADDRESS__) /* which would not check a masked load */
    return LOAD_FIRST(p, MAX(left, 0));
#else
    vec v = {0};
    for (long i = 0; i < left; i++) v[i] = p[i];
    return v;
#endif
}

INLINE void store_some(float *p, vec v, long left) {
    if (left >= LANES) store(p, v);
    else for (long i = 0; i < left; i++) p[i] = v[i];
}

INLINE float sum(vec v) {
    float total = 0;
    UNROLL for (int i = 0; i < LANES; i++) total += v[i];
    return total;
}

#ifndef LARGER /* as x86 has it: `b`, if either is NaN */
INLINE vec larger(vec a, vec b) {
    const ivec first = a > b;
    return (vec)((first & (ivec)a) | (~first & (ivec)b));
}
#define LARGER larger
#endif

INLINE float largest(vec v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(top, v[i]);
    return top;
}

/* e^r * 2^n, for |r| up to ln(2) / 2, within 2e-7. The low bits of `biased` hold n + 126, from 0 up.
 * It is 2^(n - 1) times a minimax fit of 2e^r. That factor is over 1, so the result is never a slow
 * subnormal. It is exactly 2^n for an r of 0, and exactly 0 for an n of -126. */
INLINE vec scaled_exponential(vec r, vec biased) {
    vec p = r * 0.01658045906f + 0.0837967812f;
    p = p * r + 0.333352802f;
    p = p * r + 0.999982922f;
    p = p * r + 1.99999941f;
    return (p * r + 2.0f) * (vec)((uvec)biased << 23);
}

#define ROUNDER 0x1.8p23f /* added to a float, this leaves the nearest integer in the low bits */

/* e^x for x up to 88. It is exactly 0 from -87 down. */
INLINE vec exponential(vec x) {
    x = LARGER(splat(-87.0f), x);
    const vec biased = x * 1.44269504f + (ROUNDER + 126), n = biased - (ROUNDER + 126);
    return scaled_exponential(x - n * 0.693145751953125f - n * 1.42860682e-6f, biased); /* ln 2, in two parts */
}

/* 2^(x - top), for a whole `top` that is at least x. Only the result's exponent depends on `top`. */
INLINE vec power_of_two(vec x, float top) {
    const vec rounded = x + ROUNDER, n = rounded - ROUNDER;
    return scaled_exponential((x - n) * 0.693147181f, LARGER(splat(ROUNDER), rounded + (126 - top)));
}

/* x * sigmoid(y) */
INLINE vec gated(vec x, vec y) { return x / (1.0f + exponential(-LARGER(splat(-88.0f), y))); }

/* As x * sigmoid(2y), which is GELU's x * (1 + tanh(y)) / 2. */
INLINE vec gelu(vec x) { return gated(x, x * (1.59576912f + 0.0713548163f * x * x)); }

#ifndef FROM_FP16
/* Move the fields of a finite fp16 into place, then correct the exponent's bias. */
INLINE vec from_fp16(const void *p) {
    hvec stored;
    memcpy(&stored, p, sizeof stored);
    uvec h = __builtin_convertvector(stored, uvec);
    return (vec)((h & 0x8000) << 16 | (h & 0x7fff) << 13) * 0x1p112f;
}
#define FROM_FP16 from_fp16
#endif

#ifndef FROM_FP4
/* The e2m1 number in the lowest four bits of each lane. Read as normal floats, the subnormal 0 and 0.5
 * come out as 0.5 and 0.75, which the second line corrects. */
INLINE vec from_fp4(uvec codes) {
    const vec normal = (vec)(((codes & 7) << 22) + (126 << 23));
    const vec magnitude = normal - LARGER(1.0f - normal, splat(0));
    return (vec)((uvec)magnitude | (codes & 8) << 28);
}
#define FROM_FP4 from_fp4
#endif

#ifndef FROM_INT8
INLINE vec from_int8(const void *p) {
    int8_t __attribute__((vector_size(LANES))) stored;
    memcpy(&stored, p, sizeof stored);
    return __builtin_convertvector(__builtin_convertvector(stored, ivec), vec);
}
#define FROM_INT8 from_int8
#endif
