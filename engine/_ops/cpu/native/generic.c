/* 128-bit vectors: NEON on Arm, SSE2 on x86. */
#define LANES 4
#define TARGET
#include "variant.h"

const variant variant_generic = VARIANT("generic");
