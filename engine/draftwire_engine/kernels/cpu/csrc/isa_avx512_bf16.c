/* The kernels for AVX-512 with dot products of bytes and of bf16 pairs. */
#ifdef __x86_64__
#include "avx512.h"

#define TARGET __attribute__((target(AVX512 ",avx512vnni,avx512bf16")))
#define DOT_BYTES VNNI_DOT_BYTES
#define DOT_BF16(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#define NARROW_BF16(earlier, later) (floats)_mm512_cvtne2ps_pbh(later, earlier)
#define KERNELS avx512_bf16_kernels
#define KERNELS_NAME "avx512-bf16"
#include "instantiate.h"
#endif
