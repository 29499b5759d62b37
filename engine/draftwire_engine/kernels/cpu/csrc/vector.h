/* Vectors of LANES floats. The build turns contraction off, so only MULTIPLY_ADD ever fuses. */
#ifndef DRAFTWIRE_VECTOR_H
#define DRAFTWIRE_VECTOR_H

#include <string.h>

#include "kernels.h"

#define INLINE TARGET static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4)));
typedef int16_t shorts __attribute__((vector_size(LANES * 4)));

INLINE floats load(const void *source) {
    floats value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(float *out, floats value) { memcpy(out, &value, sizeof value); }

/* Loads the end of a row, where only `left` floats may remain. Missing lanes read as zero. */
INLINE floats load_up_to(const float *source, int64_t left) {
    if (left >= LANES) return load(source);
    floats value = {0};
    memcpy(&value, source, left * sizeof(float));
    return value;
}

INLINE void store_up_to(float *out, floats value, int64_t left) {
    if (left >= LANES)
        store(out, value);
    else
        memcpy(out, &value, left * sizeof(float));
}

INLINE floats larger(floats a, floats b) {
    words a_wins = (words)(a > b);
    return (floats)((a_wins & (words)a) | (~a_wins & (words)b));
}

/* Returns zero, or NaN where x is not finite. Adding it keeps a clamp from hiding an overflow. */
#define NAN_UNLESS_FINITE(x) ((x) * 0.f)

/* Swaps each lane with the one `distance` away. */
INLINE words swap_lanes(words value, const int distance) {
    static const uint32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words swapped, partners = (words)load(lanes) ^ distance;
#ifdef __clang__
    for (int lane = 0; lane < LANES; lane++) swapped[lane] = value[partners[lane]];
#else
    swapped = __builtin_shuffle(value, partners);
#endif
    return swapped;
}

#define EACH_DISTANCE _Pragma("GCC unroll 4") for (int distance = LANES / 2; distance; distance /= 2)

INLINE float largest_lane(floats value) {
    EACH_DISTANCE value = larger(value, (floats)swap_lanes((words)value, distance));
    return value[0];
}

INLINE float sum_lanes(floats value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

/* e^x for x <= 0, as 2^n * e^r with |r| <= ln(2)/2. Below -80 it is zero, never subnormal.
 * NaN stays NaN. */
INLINE floats exp_nonpositive(floats x) {
    const float rounder = 0x1.8p23f; /* Adding it leaves the nearest integer in the low bits. */
    floats shifted = MULTIPLY_ADD(x, SPLAT(1.44269504f), SPLAT(rounder));
    floats n = shifted - rounder;
    floats r = MULTIPLY_ADD(n, SPLAT(-0x1.62e4p-1f), x); /* ln 2 in two parts; n * this is exact. */
    r = MULTIPLY_ADD(n, SPLAT(-1.42860677e-6f), r);
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    floats series = SPLAT(1 / 5040.f);
    for (int i = 0; i < 7; i++) series = MULTIPLY_ADD(series, r, SPLAT(taylor[i]));
    words result = (words)series + ((words)shifted << 23);
    return (floats)((result & (words)(x > -80.f)) | (words)(x != x));
}

#endif
