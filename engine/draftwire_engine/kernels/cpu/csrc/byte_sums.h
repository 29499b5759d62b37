/* Exact sums of products of bytes. In each lane, four levels multiply four int8 activations: a quad.
 *
 * Without a dot product of bytes, each half of a lane adds its two products in 16 bits, and several
 * quads are added before they are widened. Those sums start from minus the zero times the sum of
 * their activations. They may wrap around on the way, since only the result must fit.
 */
#ifndef DRAFTWIRE_BYTE_SUMS_H
#define DRAFTWIRE_BYTE_SUMS_H

#include "factors.h"

#define QUADS (RUN / 4)
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

typedef uint16_t wrapping_shorts __attribute__((vector_size(LANES * 4)));

/* Stops gcc from regrouping a chain of integer additions, which spills every term. */
#ifdef VECTOR_REGISTER
#define PIN(vector) __asm__ volatile("" : "+" VECTOR_REGISTER(vector))
#else
#define PIN(vector)
#endif

#ifdef DOT_BYTES
#define HAS_NARROW_SUMS false
#else
#define HAS_NARROW_SUMS true
#endif

/* Tells whether the products of a whole run fit in the two halves of a lane. */
INLINE bool is_small(const struct matrix *matrix) { return matrix->dtype <= UINT4 && matrix->peak <= 16; }

/* Returns how many quads are added in 16 bits. If that is one, they are added in 32. Codes of 5 and
 * 6 bits are within 32 of their zero, so half a run of them fits. */
INLINE int narrow_quads_of(int64_t bits, bool is_small) {
    return !HAS_NARROW_SUMS ? 1 : is_small ? QUADS : bits == 5 || bits == 6 ? QUADS / 2 : 1;
}

INLINE int narrow_quads(const struct matrix *matrix) { return narrow_quads_of(matrix->dtype, is_small(matrix)); }

/* Where bytes multiply as signed numbers, this is subtracted from levels that are added in 32
 * bits. */
#ifdef SIGNED_BYTES
#define WIDE_BIAS 128
#else
#define WIDE_BIAS 0
#endif

/* Tells whether two products could pass 16 bits, where x86's instruction would saturate. */
INLINE bool pairs_can_saturate(const struct matrix *matrix) {
#if defined(DOT_BYTES) || defined(SIGNED_BYTES)
    return false;
#else
    return matrix->zero + matrix->peak > 128;
#endif
}

INLINE ints add_wide(ints sums, words levels, ints x) {
#ifdef DOT_BYTES
    sums = DOT_BYTES(sums, x, levels);
#else
    sums += ADD_PAIRS(MULTIPLY_BYTES(levels, x));
#endif
    PIN(sums);
    return sums;
}

INLINE shorts add_narrow(shorts sums, words levels, ints x) {
    sums = (shorts)((wrapping_shorts)sums + (wrapping_shorts)MULTIPLY_BYTES(levels, x));
    PIN(sums);
    return sums;
}

#endif
