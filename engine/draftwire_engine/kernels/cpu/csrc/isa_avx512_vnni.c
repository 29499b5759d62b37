/* The kernels for AVX-512 with dot products of bytes. */
#ifdef __x86_64__
#include "avx512.h"

#define TARGET __attribute__((target(AVX512 ",avx512vnni")))
#define DOT_BYTES VNNI_DOT_BYTES
#define KERNELS avx512_vnni_kernels
#define KERNELS_NAME "avx512-vnni"
#include "instantiate.h"
#endif
