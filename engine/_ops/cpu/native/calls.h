/* The arguments of each kernel, and the table through which a variant offers its kernels.
 * Activations are contiguous fp32. Results do not depend on the batch or the number of threads:
 * each output is summed by one thread, in one fixed order. */
#pragma once
#include <stdint.h>

#include "team.h"

#define BLOCK 16 /* tokens in a KV block */

enum { FP32, BF16, FP16, INT8 };

typedef struct {
    float *out;         /* [rows, n] */
    const float *x;     /* [rows, k] */
    const char *w;      /* [panels, k, 2 * lanes], see pack() in ops.py */
    const float *bias;  /* [n] or NULL */
    float *tiles;       /* room for [rows, k rounded up to a vector], aligned to a vector */
    long rows, n, k, kind, accumulate, gelu;
    long threads; /* filled in by the kernel */
} linear_call;

typedef struct {
    float *out;
    const float *x, *w;
    const float *bias; /* LayerNorm with it, RMSNorm without */
    long rows, n;
    float eps;
} norm_call;

typedef struct {
    float *out;     /* [rows, n] */
    const float *x; /* [rows, 2 * n]: gate, then up */
    long rows, n;
} swiglu_call;

typedef struct {
    float *out;                   /* [rows, heads * dim] */
    float *qkv;                   /* [rows, heads + 2 * kv_heads, dim]; overwritten */
    float *keys;                  /* [blocks, kv_heads, dim, BLOCK] */
    float *values;                /* [blocks, kv_heads, BLOCK, dim] */
    const float *cos, *sin;       /* [rows, dim / 2] */
    const float *q_norm, *k_norm; /* [dim] or NULL */
    const int32_t *positions;     /* [rows]: each token's index in its sequence */
    const int32_t *sequences;     /* [rows]: which row of `tables` is its sequence's */
    const int32_t *tables;        /* [sequences, table_width] */
    long rows, heads, kv_heads, dim, table_width;
    long block_stride; /* floats from one block to the next, in either cache */
    float eps;
} attention_call;

typedef struct {
    float *out;       /* [rows, heads * dim] */
    const float *qkv; /* [rows, 3, heads, dim] */
    float *packed;    /* room for the keys and values, both sides rounded up to panels */
    long rows, heads, dim;
} dense_call;

typedef struct {
    const char *name;
    int lanes;
    void (*linear)(team *, linear_call *);
    void (*norm)(team *, const norm_call *);
    void (*swiglu)(team *, const swiglu_call *);
    void (*attention)(team *, const attention_call *);
    void (*dense_attention)(team *, const dense_call *);
} variant;

extern const variant variant_generic, variant_avx2, variant_avx512;
