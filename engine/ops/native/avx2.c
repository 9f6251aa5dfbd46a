#ifdef __x86_64__
#include <immintrin.h>
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define WIDEN_FP16(p) ((vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p))))
#include "attention.h"
#include "linear.h"

const variant variant_avx2 = {"avx2", LANES, linear, rms_norm, swiglu, attention};
#endif
