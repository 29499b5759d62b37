/* The kernels for any CPU, on 128-bit vectors that the compiler maps to what it has. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define TARGET
#ifndef LANES /* The tests also build this file in AVX-512's shape. */
#define LANES 4
#define TILE_ROWS 4
#endif
#define BLOCK_ROWS 2
#define SPLAT(x) ((x) - (floats){0})
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define WIDEN_F16(p) widen_f16(p)
#define WIDEN_INT8(p) widen_int8(p)
#define MULTIPLY_BYTES(codes, x) multiply_bytes((shorts)(codes), (shorts)(x))
#define SIGNED_BYTES
#define LOW_SHORTS(x) ((ints)((words)(x) << 16) >> 16)
#define MULTIPLY_SHORTS(a, b) (LOW_SHORTS(a) * LOW_SHORTS(b) + ((ints)(a) >> 16) * ((ints)(b) >> 16))
#define ADD_PAIRS(x) (LOW_SHORTS(x) + ((ints)(x) >> 16))
#define LOOK_UP_BYTES(table, x) look_up_bytes(table, x)
#define NARROW_F16(x) narrow_f16(x)
#define KERNELS portable_kernels
#define KERNELS_NAME "portable"
#include "vector.h"

INLINE floats widen_f16(const void *source) {
    uint16_t __attribute__((vector_size(LANES * 2))) halves;
    memcpy(&halves, source, sizeof halves);
    words bits = __builtin_convertvector(halves, words);
    floats magnitude = (floats)((bits & 0x7fff) << 13) * 0x1p112f;
    words infinite = (words)(magnitude >= 0x1p16f) & 0x7f800000; /* This covers NaN too. */
    return (floats)((words)magnitude | infinite | (bits & 0x8000) << 16);
}

INLINE shorts widen_int8(const void *source) {
    int8_t __attribute__((vector_size(LANES * 2))) bytes;
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, shorts);
}

/* Each lane gets the sum of its two products. */
INLINE shorts multiply_bytes(shorts a, shorts b) {
    shorts low_a = ((a & 0xff) ^ 0x80) - 0x80, low_b = ((b & 0xff) ^ 0x80) - 0x80;
    return low_a * low_b + (a >> 8) * (b >> 8);
}

/* It is not inlined, since hundreds of copies would slow the build. */
static __attribute__((noinline)) words look_up_bytes(const uint8_t *table, words indices) {
    uint8_t *bytes = (uint8_t *)&indices;
    _Pragma("GCC unroll 1") for (size_t i = 0; i < sizeof indices; i++) bytes[i] = table[bytes[i]];
    return indices;
}

/* Rounds to nearest, ties to even, for values within f16's range. */
INLINE uint16_t narrow_f16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t sign = bits >> 16 & 0x8000;
    if (fabsf(value) < 0x1p-14f) return sign | (uint16_t)lrintf(fabsf(value) * 0x1p24f);
    bits = (bits & 0x7fffffff) - (112u << 23);
    return sign | (uint16_t)((bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

#include "instantiate.h"
