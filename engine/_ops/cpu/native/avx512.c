#ifdef __x86_64__
#include <immintrin.h>
#define LANES 16
#define ONE_STREAM __builtin_cpu_is("amd")
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define LARGER(a, b) ((vec)_mm512_max_ps(a, b))
#define ADD_FROM_MEMORY(sum, v, scalar) \
    __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(v), "m"(scalar))
#define FROM_FP16(p) ((vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p))))
#define FROM_INT8(p) \
    ((vec)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(p)))))
#include "variant.h"

const variant variant_avx512 = VARIANT("avx512");
#endif
