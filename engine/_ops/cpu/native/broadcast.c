/* AVX-512 for Ice Lake: each input is loaded once, into a register.
 * A tower's products run a tenth faster there than when the FMA reads every other row's input. */
#ifdef __x86_64__
#include "avx512.h"
#undef ADD_FROM_MEMORY

#include "attention.h"
#include "dense.h"
#include "linear.h"

const variant variant_broadcast = {"avx512-broadcast", LANES, linear, norm, swiglu, attention, dense_attention};
#endif
