/* Linear layers for Zen 4, whose adders work beside its FMA units. Winograd's
 *
 *     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 *
 * trades an FMA for two additions, as the last two terms are summed once a row and once a column.
 * Two inputs of three go that way, which keeps both kinds of unit busy. Each row is first scaled to
 * the size of the weights, or the smaller of the two would lose its digits in the additions. */
#ifdef __x86_64__
#include "avx512.h"
#include "vector.h"

#define PAIRED /* makes product.h and linear.h call the functions below */

/* In one piece, so that it takes two registers. A separate broadcast would take an adder's turn. */
INLINE vec add_three(vec sum, const float *x, vec w0, vec w1, vec w2) {
    vec a, b;
    __asm__ volatile("vaddps %6%{1to16%}, %4, %1\n\t"
                     "vaddps %7%{1to16%}, %3, %2\n\t"
                     "vfmadd231ps %8%{1to16%}, %5, %0\n\t"
                     "vfmadd231ps %1, %2, %0"
                     : "+v"(sum), "=&v"(a), "=&v"(b)
                     : "v"(w0), "v"(w1), "v"(w2), "m"(x[0]), "m"(x[1]), "m"(x[2]));
    return sum;
}

/* Two floats a row, after the tiles: its sum of x0 x1, and what undoes its scaling. */
INLINE float *row_terms(const linear_call *c, long row) {
    return c->tiles + c->rows * CEIL_DIV(c->k, LANES) * LANES + 2 * row;
}

/* `x` is a row of a tile that is `rows` high. Zeros keep a factor of 1, for _pairs() in cpu.py. */
INLINE void scale_row(const linear_call *c, long row, vec *x, long rows) {
    vec squares = {0}, pairs = {0};
    for (long i = 0; i < CEIL_DIV(c->k, LANES); i++) squares += x[i * rows] * x[i * rows];
    double total = sum(squares);
    if (!(total > 1e-30 && total < 1e30)) { /* too near the ends of fp32 */
        total = 0;
        for (long i = 0; i < c->k; i++) total += pow(x[i / LANES * rows][i % LANES], 2);
    }
    const float ratio = sqrt(total / c->k) / c->pairs[c->n];
    const float factor = ratio ? ldexpf(1, ilogbf(ratio * 1.414f)) : 1; /* a power of 2 rounds nothing */
    for (long at = 0; at < c->k; at += LANES, x += rows) {
        *x *= 1 / factor;
        if (at + LANES <= c->k) pairs += *x * (vec)_mm512_alignr_epi32((__m512i)*x, (__m512i)*x, 1);
    }
    row_terms(c, row)[0] = pairs[0] + pairs[3] + pairs[6] + pairs[9] + pairs[12];
    row_terms(c, row)[1] = factor;
}

/* The true sums of a row's outputs from `column` on. */
INLINE vec correct(const linear_call *c, vec sums, long row, long column) {
    const float *terms = row_terms(c, row);
    return (sums - load_some(c->pairs + column, c->n - column) - terms[0]) * terms[1];
}

#include "linear.h"

void paired_linear(team *t, linear_call *c) { linear(t, c); }
#endif
