/* What the two AVX-512 variants share. The including file defines TARGET. */
#pragma once
#include <immintrin.h>
#define LANES 16
#define ONE_STREAM __builtin_cpu_is("amd")
#define LARGER(a, b) ((vec)_mm512_max_ps(a, b))
#define LOAD_FIRST(p, count) ((vec)_mm512_maskz_loadu_ps((1u << (count)) - 1, p))
#define FROM_FP16(p) ((vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p))))
#define FP4_VALUES ((vec){0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6})
#define FROM_FP4(codes) ((vec)_mm512_permutexvar_ps((__m512i)(codes), FP4_VALUES))
#define FROM_INT8(p) \
    ((vec)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(p)))))
