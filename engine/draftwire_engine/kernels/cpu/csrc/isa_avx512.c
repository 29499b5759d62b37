/* The kernels for AVX-512. */
#ifdef __x86_64__
#include "avx512.h"

#define TARGET __attribute__((target(AVX512)))
#define KERNELS avx512_kernels
#define KERNELS_NAME "avx512"
#include "instantiate.h"
#endif
