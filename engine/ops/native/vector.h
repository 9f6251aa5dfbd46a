/* Arithmetic on vectors of LANES floats. The including file defines LANES and TARGET. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define KERNEL static TARGET
/* Always inlined, so that constant arguments unroll loops and keep sums in registers. */
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")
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
    vec v = {0};
    for (long i = 0; i < left; i++) v[i] = p[i];
    return v;
}

INLINE void store_some(float *p, vec v, long left) {
    if (left >= LANES) store(p, v);
    else for (long i = 0; i < left; i++) p[i] = v[i];
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE float sum(vec v) {
    float total = 0;
    UNROLL for (int i = 0; i < LANES; i++) total += v[i];
    return total;
}

/* e^x as 2^n * e^r, with a Taylor series in r. Zero below -87, so never a slow subnormal. */
INLINE vec exponential(vec x) {
    ivec tiny = x < -87.0f;
    x = choose(tiny, splat(0), choose(x > 88.0f, splat(88.0f), x));
    vec rounded = x * 1.44269504f + 0x1.8p23f; /* leaves n in the low bits */
    vec n = rounded - 0x1.8p23f;
    vec r = x - n * 0.693145751953125f - n * 1.42860682e-6f; /* ln 2, in two parts */
    vec p = r * (1.0f / 5040) + 1.0f / 720;
    p = p * r + 1.0f / 120;
    p = p * r + 1.0f / 24;
    p = p * r + 1.0f / 6;
    p = p * r + 0.5f;
    p = p * r + 1.0f;
    p = p * r + 1.0f;
    return choose(tiny, splat(0), p * (vec)(((uvec)rounded + 127) << 23));
}

#ifndef WIDEN_FP16
/* Move the fields of a finite fp16 into place, then correct the exponent's bias. */
INLINE vec widen_fp16(const void *p) {
    hvec narrow;
    memcpy(&narrow, p, sizeof narrow);
    uvec h = __builtin_convertvector(narrow, uvec);
    return (vec)((h & 0x8000) << 16 | (h & 0x7fff) << 13) * 0x1p112f;
}
#define WIDEN_FP16 widen_fp16
#endif

#ifndef WIDEN_INT8
INLINE vec widen_int8(const void *p) {
    int8_t __attribute__((vector_size(LANES))) narrow;
    memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(__builtin_convertvector(narrow, ivec), vec);
}
#define WIDEN_INT8 widen_int8
#endif
