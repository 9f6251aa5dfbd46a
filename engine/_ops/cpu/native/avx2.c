#ifdef __x86_64__
#include <immintrin.h>
#define LANES 8
#define ONE_STREAM __builtin_cpu_is("amd")
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LARGER(a, b) ((vec)_mm256_max_ps(a, b))
#define LOAD_FIRST(p, count) \
    ((vec)_mm256_maskload_ps(p, (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int)(count))))
#define FROM_FP16(p) ((vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p))))
#define FP4_MAGNITUDE(codes) _mm256_permutevar8x32_ps((vec){0, 0.5, 1, 1.5, 2, 3, 4, 6}, (__m256i)(codes))
#define FROM_FP4(codes) ((vec)((uvec)FP4_MAGNITUDE(codes) | ((codes) & 8) << 28))
#define FROM_INT8(p) \
    ((vec)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(p)))))
#include "variant.h"

const variant variant_avx2 = VARIANT("avx2");
#endif
