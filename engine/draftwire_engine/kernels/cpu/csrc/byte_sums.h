/* Exact sums of products of bytes. In each lane, four codes multiply four int8 activations. */
#include "vector.h"

#ifdef DOT_BYTES
#define IS_SIGNED(dtype) false

struct sums {
    ints wide;
};

INLINE struct sums sums_from(const int32_t *start) { return (struct sums){*start + (ints){0}}; }

INLINE void add_quad(enum dtype dtype, int quad, struct sums *sums, ints x, words codes) {
    sums->wide = DOT_BYTES(sums->wide, x, codes);
}

INLINE ints total_of(struct sums sums) { return sums.wide; }
#else
/* A pair of products of unsigned 8-bit codes would overflow 16 bits. */
#define IS_SIGNED(dtype) ((dtype) == UINT8)

/* Stops gcc from regrouping a chain of integer additions, which spills every term. */
#ifdef VECTOR_REGISTER
#define PIN(vector) __asm__ volatile("" : "+" VECTOR_REGISTER(vector))
#else
#define PIN(vector)
#endif

/* As many quads as cannot overflow are added in 16 bits. */
struct sums {
    ints wide;
    shorts narrow;
    const int32_t *start; /* Added last, so that it takes no register until then. */
};

INLINE struct sums sums_from(const int32_t *start) { return (struct sums){.start = start}; }

INLINE ints total_of(struct sums sums) { return sums.wide + ADD_PAIRS(sums.narrow) + *sums.start; }

/* `quad` counts from the start of a run of eight. */
INLINE void add_quad(const enum dtype dtype, const int quad, struct sums *sums, ints x, words codes) {
    const int most = dtype == UINT4 ? 8 : dtype == UINT8 ? 1 : dtype == UINT6 ? 2 : 4;
    shorts products = IS_SIGNED(dtype) ? MULTIPLY_SIGNED_BYTES(codes, x) : MULTIPLY_BYTES(codes, x);
    if (quad % most == 0 && quad) {
        sums->wide += ADD_PAIRS(sums->narrow), sums->narrow = (shorts){0};
        PIN(sums->wide);
    }
    sums->narrow += products;
    PIN(sums->narrow);
}
#endif
