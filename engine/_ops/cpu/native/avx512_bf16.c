/* The same kernels, with two bf16 values in each word that is multiplied. See word.h. */
#include "calls.h"
#ifdef HAS_BF16_VARIANT
#include "avx512.h"
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512bf16,fma")))
#define DEPTH 2
#define ADD_PRODUCT(sum, v, word) \
    sum = (vec)_mm512_dpbf16_ps(sum, (__m512bh)(v), (__m512bh)_mm512_set1_ps(word))
#define ADD_FROM_MEMORY(sum, v, word) __asm__("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(v), "m"(word))
#define JOIN(v) ((vec)_mm512_cvtne2ps_pbh((v)[1], (v)[0]))
/* Word i takes values i and 16 + i of the 32 that are joined. */
#define ZIP_ORDER ((uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16))
#define ZIP(v) ((vec)_mm512_permutexvar_epi16((__m512i)ZIP_ORDER, (__m512i)JOIN(v)))
/* The low five bits of each half of a word, less 16, in bf16. */
#define COUNT ((vec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define LESS_16(v) ((vec)_mm512_permutexvar_epi16((__m512i)(v), (__m512i)_mm512_cvtne2ps_pbh(COUNT, COUNT - 16)))
/* The e2m1 number in the low four bits of each half of a word, in bf16. */
#define FP4_PAIRS(v) \
    ((vec)_mm512_permutexvar_epi16((__m512i)(v), (__m512i)_mm512_cvtne2ps_pbh(FP4_VALUES, FP4_VALUES)))
#include "variant.h"

const variant variant_avx512_bf16 = VARIANT("avx512_bf16");
#endif
