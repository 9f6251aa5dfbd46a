#ifdef __x86_64__
#include <immintrin.h>
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define WIDEN_FP16(p) ((vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p))))
#include "attention.h"
#include "linear.h"

const variant variant_avx512 = {"avx512", LANES, linear, rms_norm, swiglu, attention};
#endif
