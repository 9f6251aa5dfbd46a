/* The arguments of each kernel, and the table through which a variant offers its kernels.
 * Activations are contiguous fp32. Results do not depend on the batch or the number of threads:
 * each output is summed by one thread, in one fixed order. */
#pragma once
#include <stdint.h>

#include "team.h"

#define BLOCK 16 /* tokens in a KV block */

enum { FP32, BF16, FP16, INT8, INT4, FP8, UINT8, FP4 };

/* Those from INT4 on have the size of their groups in the higher bits. */
#define TYPE_OF(kind) ((kind) & 255)
#define GROUP_OF(kind) ((kind) >> 8)

typedef struct {
    float *out;         /* [rows, n] */
    const float *x;     /* [rows, k] */
    const char *w;      /* panels of 2 * lanes outputs, see cpu/packing.py */
    const float *bias;  /* [n] or NULL */
    float *tiles;       /* scratch for [rows, k rounded up to a vector], aligned to a vector */
    long rows, n, k, kind, accumulate, gelu;
    const int32_t *order; /* [k]: the input of each of the weights' columns, or NULL */
    const int32_t *bands; /* [panels, 2]: the inputs outside which a panel is zero, or NULL */
    long threads;         /* filled in by the kernel */
} linear_call;

typedef struct {
    float *out;
    const float *x, *w;
    const float *bias; /* LayerNorm with it, RMSNorm without */
    long rows, n, accumulate;
    float eps, scale; /* to accumulate is to make `out` that many times the sum */
} norm_call;

typedef struct {
    float *out;     /* [rows, n] */
    const float *x; /* [rows, 2 * n]: gate, then up */
    long rows, n, gelu;
} swiglu_call;

typedef struct {
    float *x;        /* [rows, n] */
    const float *by; /* [rows, columns], where that is n or 1 */
    long rows, n, columns, sigmoid;
} multiply_call;

/* One adapter's weights for one matmul. Python writes each field as 64 bits. */
typedef struct {
    int64_t number, channels, down_kind, up_kind;
    const char *down, *up; /* panels of [channels, k] and of [n, channels] */
    const int32_t *bands;  /* those of `up` */
} lora_weights;

typedef struct {
    float *out;                /* [rows, n]; added to */
    const float *x;            /* [rows, k] */
    const int32_t *adapters;   /* [rows]: the number of each row's adapter, which may have no weights */
    const lora_weights *table; /* [count] */
    float *scratch;            /* for [rows, 4 * span + 3], aligned to a vector */
    long rows, n, k, count;
    long span; /* whole vectors, for the largest of n, k and any adapter's channels */
} lora_call;

typedef struct {
    float *out;          /* [rows, count] */
    const float *logits; /* [rows, count] */
    const float *bias;   /* [count] */
    long rows, count, top, groups, top_groups;
} choose_call;

typedef struct {
    float *out;                 /* [rows, width] */
    const float *x;             /* [rows, width] */
    float *scores;              /* [rows, count]; overwritten */
    const char *gate_up, *down; /* for each expert, its panels */
    const float *scales;        /* [count] or NULL */
    float *scratch;             /* for [rows, 2 * width + 4 * inner + 2 vectors], aligned to a vector */
    long rows, width, inner, count, top, gate_up_kind, down_kind, gelu, weighs_inputs, accumulate;
    long softmax_over_all;
} experts_call;

typedef struct {
    float *out;                            /* [rows, heads * dim] */
    const float *x, *gates;                /* see delta() in _ops/kernels.py */
    float *cells;                          /* see StateCache */
    const float *taps, *rates, *biases, *norm; /* see DeltaWeights */
    const int32_t *positions, *sequences, *tables; /* as for attention */
    long rows, heads, dim, key_heads, key_dim, tap_count;
    long table_width, block_stride, cell_stride, block_cells, first_cell, state_blocks;
    float eps;
} delta_call;

typedef struct {
    float *out;               /* [rows, n] */
    const float *x;           /* [rows, 3 * n]: input gates, output gates, values */
    float *cells;             /* the layer's cell in block 0, see StateCache */
    const float *taps, *bias; /* [tap_count, n] and [n] */
    const int32_t *positions, *sequences, *tables; /* as for attention */
    long rows, n, tap_count, table_width, block_stride;
    long write_column, read_column; /* where a sequence's table has the cell's block */
} convolution_call;

typedef struct {
    float *out;                   /* [rows, heads * dim] or NULL */
    float *qkv;                   /* [rows, width]: queries, keys, values, gates; overwritten */
    float *keys, *values;         /* [blocks, kv_heads, words], see attention.h */
    const float *cos, *sin;       /* [rows, half] */
    const float *cos2, *sin2;     /* the same for the second half of the rotated values */
    const float *q_norm, *k_norm; /* [dim] or NULL */
    const float *q_scale;         /* [rows] or NULL */
    const int32_t *first, *last;  /* [rows]: the positions that a token sees. NULL for a first of 0 */
    const int32_t *gaps;          /* [rows, 2] or NULL: a range of those that it does not see */
    const int32_t *positions;     /* [rows]: each token's index in its sequence */
    const int32_t *sequences;     /* [rows]: which row of `tables` is its sequence's */
    const int32_t *tables;        /* [sequences, table_width] */
    int32_t *starts;              /* scratch for [rows + 1] */
    long rows, width, heads, kv_heads, dim, half, table_width;
    long part, parts, borrowed, gated, norm_values, norm_after_rope;
    long block_stride; /* values from one block to the next, in either cache */
    float eps, cap;    /* the scores approach `cap`, unless it is 0 */
} attention_call;

typedef struct {
    const char *name;
    int lanes, depth; /* words in a vector, and values in a word */
    void (*linear)(team *, linear_call *);
    void (*norm)(team *, const norm_call *);
    void (*swiglu)(team *, const swiglu_call *);
    void (*multiply_by)(team *, const multiply_call *);
    void (*lora)(team *, const lora_call *);
    void (*choose)(team *, const choose_call *);
    void (*experts)(team *, const experts_call *);
    void (*delta)(team *, const delta_call *);
    void (*gated_convolution)(team *, const convolution_call *);
    void (*attention)(team *, const attention_call *);
} variant;

#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>) /* gcc has this from version 10 */
#define HAS_BF16_VARIANT
#endif

extern const variant variant_generic, variant_avx2, variant_avx512, variant_avx512_bf16;
