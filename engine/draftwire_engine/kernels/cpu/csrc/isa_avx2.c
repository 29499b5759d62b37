/* The kernels for AVX2. 6 rows of sums, 2 weights, 1 activation and 1 mask fill 16 registers. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_ROWS 6
#define BLOCK_ROWS 6
#define VECTOR_REGISTER "x"
#define SPLAT(x) _mm256_set1_ps(x)
#define MULTIPLY_ADD(a, b, c) _mm256_fmadd_ps(a, b, c)
#define WIDEN_F16(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p)))
#define WIDEN_INT8(p) (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(p)))
#define MULTIPLY_BYTES(codes, x) (shorts)_mm256_maddubs_epi16((__m256i)(codes), (__m256i)(x))
#define MULTIPLY_SHORTS(a, b) (ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#define ADD_PAIRS(x) MULTIPLY_SHORTS(x, _mm256_set1_epi16(1))
#define LOOK_UP_BYTES(table, x) \
    (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(table))), (__m256i)(x))
#define NARROW_F16(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#define KERNELS avx2_kernels
#define KERNELS_NAME "avx2"
#include "instantiate.h"
#endif
