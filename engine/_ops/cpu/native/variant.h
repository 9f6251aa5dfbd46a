/* All the kernels, for the vectors of the including file. */
#pragma once
#include "attention.h"
#include "convolution.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "router.h"

#define VARIANT(name) \
    {name, LANES, DEPTH, linear, norm, swiglu, multiply_by, lora, choose, experts, delta, gated_convolution, attention}
