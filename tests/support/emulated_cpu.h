/* The AVX-512 and AMX intrinsics of the kernels, for a CPU with AVX2. SIMDe has most of them. The
 * others follow Intel's pseudocode. */
#include <assert.h>
#include <math.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/shuffle.h>
#include <string.h>

#define target(features) target("avx2,fma,f16c")

#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_cvtepi8_epi16 simde_mm512_cvtepi8_epi16
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8

#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_cvtne2ps_pbh emulated_cvtne2ps
#define _mm512_dpbf16_ps(sums, a, b) emulated_dpbf16((__m512)(sums), (__m512)(a), (__m512)(b))
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps

#define EACH_LANE for (int i = 0; i < 16; i++)

union zmm {
    __m512 vector;
    __m256 halves[2];
    float f32[16];
    uint32_t u32[16];
    uint16_t bf16[32];
};

static __m512 emulated_cvtph(__m256i x) {
    __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
    return (union zmm){.halves = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.vector;
}

/* The bf16 instructions take subnormal inputs and results as zero. */
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static inline uint16_t to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &(float){flushed(x)}, sizeof bits);
    return isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float from_pair(uint32_t pair, int index) {
    float x;
    memcpy(&x, &(uint32_t){pair >> 16 * index << 16}, sizeof x);
    return flushed(x);
}

static inline float add_product(float sum, uint32_t a, uint32_t b, int index) {
    return flushed(fmaf(from_pair(a, index), from_pair(b, index), flushed(sum)));
}

static __m512 emulated_cvtne2ps(__m512 high, __m512 low) {
    union zmm out;
    EACH_LANE out.bf16[i] = to_bf16(low[i]), out.bf16[16 + i] = to_bf16(high[i]);
    return out.vector;
}

static __m512 emulated_dpbf16(__m512 sums, __m512 left, __m512 right) {
    union zmm out = {sums}, a = {left}, b = {right};
    EACH_LANE out.f32[i] = add_product(add_product(out.f32[i], a.u32[i], b.u32[i], 1), a.u32[i], b.u32[i], 0);
    return out.vector;
}

/* Only tiles of the full width are emulated. Shapes that the CPU would refuse fail an assertion. */
static _Thread_local struct {
    int height;
    union zmm rows[16];
} tmm[8];

static void emulated_ldtilecfg(const void *config) {
    const uint8_t *bytes = config;
    uint8_t expected[64] = {1};
    memset(tmm, 0, sizeof tmm);
    for (int tile = 0; tile < 8; tile++) {
        expected[16 + 2 * tile] = 64, tmm[tile].height = expected[48 + tile] = bytes[48 + tile];
        assert(tmm[tile].height >= 1 && tmm[tile].height <= 16);
    }
    assert(!memcmp(bytes, expected, sizeof expected));
}

static void _tile_loadd(int tile, const void *base, int64_t stride) {
    for (int row = 0; row < tmm[tile].height; row++) memcpy(tmm[tile].rows + row, (char *)base + row * stride, 64);
}

static void _tile_stored(int tile, void *base, int64_t stride) {
    for (int row = 0; row < tmm[tile].height; row++) memcpy((char *)base + row * stride, tmm[tile].rows + row, 64);
}

/* The first and the second values of the pairs have a chain each. */
static void _tile_dpbf16ps(int sums, int a, int b) {
    assert(tmm[sums].height == tmm[a].height && tmm[b].height == 16);
    for (int row = 0; row < tmm[sums].height; row++) {
        float chains[2][16] = {0}, *out = tmm[sums].rows[row].f32;
        for (int k = 0; k < 16; k++)
            for (int j = 0; j < 2; j++)
                EACH_LANE chains[j][i] = add_product(chains[j][i], tmm[a].rows[row].u32[k], tmm[b].rows[k].u32[i], j);
        EACH_LANE out[i] = flushed(out[i] + flushed(chains[0][i] + chains[1][i]));
    }
}
