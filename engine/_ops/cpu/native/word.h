/* The operands of matmuls and of attention, which are multiplied a 32-bit word at a time.
 *
 * A word is one fp32 value, or in the bf16 variant two bf16 values of neighbouring inputs, whose two
 * products one instruction adds to an fp32 sum. In both cases C holds a word as a float. */
#pragma once
#include "calls.h"
#include "vector.h"

#ifndef DEPTH
#define DEPTH 1 /* values in a word */
#define ADD_PRODUCT(sum, v, word) sum += (v) * (word)
/* Both turn DEPTH vectors of floats into one of words. JOIN keeps the values in order, and ZIP puts
 * lane i of every vector into word i. */
#define JOIN(v) (v)[0]
#define ZIP(v) (v)[0]
#endif

/* AVX-512 can read the word within the multiplication, which saves an instruction and costs a load. */
#ifndef ADD_FROM_MEMORY
#define ADD_FROM_MEMORY ADD_PRODUCT
#endif

#define NATIVE (DEPTH == 1 ? FP32 : BF16) /* the kind of weights that are stored as words */
#define VALUES (DEPTH * LANES)            /* in a vector of words */
#define TILE_ROWS (LANES == 16 ? 12 : 6)  /* 2 sums a row fill most of 32 or 16 registers */

#if DEPTH == 1
typedef float element;
#define ONES 1.0f /* a word whose values are all 1 */
#else
typedef uint16_t element;
#define ONES 0x1.007fp0f /* its bits are 0x3f803f80 */
#endif

typedef union {
    vec words;
    element values[VALUES];
} operands;

/* Round the next values of a row, of which `left` remain. Missing values read as zero. */
INLINE operands load_operands(const float *x, long left) {
    vec floats[DEPTH];
    UNROLL for (int d = 0; d < DEPTH; d++) floats[d] = load_some(x + d * LANES, left - d * LANES);
    return (operands){JOIN(floats)};
}

/* The step of every matmul: add one word of each row, times two vectors of words, to the rows' sums.
 * Reading every other row's word from memory balances instructions and loads. */
INLINE void add_products(vec *sums, int rows, const vec *pair, const float *x, long stride) {
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < 2; v++) {
            vec sum = sums[v * rows + r];
            if (r % 2) ADD_FROM_MEMORY(sum, pair[v], x[r * stride]);
            else ADD_PRODUCT(sum, pair[v], x[r * stride]);
            sums[v * rows + r] = sum;
        }
    }
}

/* Expands CALL(n) for the constant n that equals `rows`, so that its loops unroll. */
#define AT_HEIGHT(n, rows, CALL) if (n <= TILE_ROWS && rows == n) CALL(MIN(n, TILE_ROWS))
#define FROM_3_ROWS(rows, CALL)                                                                  \
    AT_HEIGHT(3, rows, CALL); AT_HEIGHT(4, rows, CALL); AT_HEIGHT(5, rows, CALL);                \
    AT_HEIGHT(6, rows, CALL); AT_HEIGHT(7, rows, CALL); AT_HEIGHT(8, rows, CALL);                \
    AT_HEIGHT(9, rows, CALL); AT_HEIGHT(10, rows, CALL); AT_HEIGHT(11, rows, CALL);              \
    AT_HEIGHT(12, rows, CALL)
#define FROM_1_ROW(rows, CALL) AT_HEIGHT(1, rows, CALL); AT_HEIGHT(2, rows, CALL); FROM_3_ROWS(rows, CALL)
