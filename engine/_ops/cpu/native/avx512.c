#ifdef __x86_64__
#include "avx512.h"

#include "attention.h"
#include "dense.h"
#include "linear.h"

static void either_linear(team *t, linear_call *c) { (c->pairs ? paired_linear : linear)(t, c); }

const variant variant_avx512 = {"avx512", LANES, linear, norm, swiglu, attention, dense_attention};
const variant variant_paired = {"avx512-paired", LANES, either_linear, norm, swiglu, attention, dense_attention};
#endif
