#ifdef __x86_64__
#include "avx512.h"
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define ADD_FROM_MEMORY(sum, v, word) __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(v), "m"(word))
#include "variant.h"

const variant variant_avx512 = VARIANT("avx512");
#endif
