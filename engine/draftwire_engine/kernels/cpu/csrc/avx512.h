/* The primitives of AVX-512. 12 rows keep 24 of the 32 registers for sums. */
#include <immintrin.h>

#define AVX512 "avx512f,avx512bw,avx2,fma,f16c"
#define LANES 16
#define TILE_ROWS 12
#define BLOCK_ROWS 6
#define VECTOR_REGISTER "v"
#define SPLAT(x) _mm512_set1_ps(x)
#define MULTIPLY_ADD(a, b, c) _mm512_fmadd_ps(a, b, c)
#define WIDEN_F16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#define WIDEN_INT8(p) (shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(p)))
#define MULTIPLY_BYTES(codes, x) (shorts)_mm512_maddubs_epi16((__m512i)(codes), (__m512i)(x))
#define MULTIPLY_SHORTS(a, b) (ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define ADD_PAIRS(x) MULTIPLY_SHORTS(x, _mm512_set1_epi16(1))
#define LOOK_UP_BYTES(table, x) \
    (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(table))), (__m512i)(x))
#define NARROW_F16(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)

#define VNNI_DOT_BYTES(sums, x, weights) \
    (ints)_mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(weights), (__m512i)(x))
