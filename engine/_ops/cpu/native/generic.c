/* 128-bit vectors: NEON on Arm, SSE2 on x86. */
#define LANES 4
#define TARGET
#include "attention.h"
#include "dense.h"
#include "linear.h"

const variant variant_generic = {"generic", LANES, linear, norm, swiglu, attention, dense_attention};
