/* The inner loop of the matmul and of attention: a few rows of activations times one panel.
 *
 * Each output is one multiply-add chain over the depth, in order. That is why its value does not
 * depend on how many rows share the tile.
 */
#ifndef DRAFTWIRE_TILE_H
#define DRAFTWIRE_TILE_H

#include "vector.h"

#define PANEL (2 * LANES)
/* Rows are padded by this many floats, since rows a power of two apart would share one cache
 * set. */
#define ROW_GAP 16

/* Strides of `out` and `x` are in floats; the others are in bytes. */
struct tile {
    float *out;
    int64_t out_stride;
    bool resume; /* Continue the chains that `out` holds, instead of starting at zero. */
    const float *x;
    int64_t x_stride;
    const char *panel;
    int64_t panel_stride, depth;
    const char *prefetch;
    int64_t prefetch_stride;
};

/* Some types pair column i with column LANES + i, so that shifts and masks widen one load into
 * both vectors. */
INLINE int lane_of_column(enum dtype dtype, int column) {
    return dtype == BF16 || dtype == INT8 || dtype == E8M0 ? column % LANES * 2 + column / LANES : column;
}

#define PACK_LANE(type) \
    for (int64_t k = 0; k < depth; k++) ((type *)panel)[k * PANEL + lane] = ((const type *)in)[k]

/* Writes one column of a panel that is [depth][PANEL]. */
INLINE void pack_lane(void *panel, enum dtype dtype, int64_t column, const void *in, int64_t depth) {
    int lane = lane_of_column(dtype, (int)column);
    if (element_bytes(dtype) == 4)
        PACK_LANE(uint32_t);
    else if (element_bytes(dtype) == 2)
        PACK_LANE(uint16_t);
    else
        PACK_LANE(uint8_t);
}

/* FP8 is widened by moving its bits into an f16, whose exponent has another bias. */
#define E4M3_GAIN 256.f

INLINE void load_panel_row(enum dtype dtype, const char *row, floats *left, floats *right) {
    if (dtype == BF16) {
        words pairs = (words)load(row);
        *left = (floats)(pairs << 16);
        *right = (floats)(pairs & 0xffff0000u);
    } else if (dtype == F16) {
        *left = WIDEN_F16(row);
        *right = WIDEN_F16(row + LANES * 2);
    } else if (dtype == E4M3) {
        typedef uint16_t halves __attribute__((vector_size(LANES * 4)));
        halves both = (halves)WIDEN_INT8(row) << 7 & 0xbfff;
        *left = WIDEN_F16(&both);
        *right = WIDEN_F16((const char *)&both + LANES * 2);
    } else if (dtype == INT8) {
        ints pairs = (ints)WIDEN_INT8(row);
        *left = __builtin_convertvector((ints)((words)pairs << 16) >> 16, floats);
        *right = __builtin_convertvector(pairs >> 16, floats);
    } else if (dtype == E8M0) {
        words pairs = (words)WIDEN_INT8(row);
        *left = larger((floats)((pairs & 0xff) << 23), SPLAT(0x1p-127f));
        *right = larger((floats)((pairs & 0xff0000) << 7), SPLAT(0x1p-127f));
    } else {
        *left = load(row);
        *right = load(row + LANES * 4);
    }
}

#define EACH_ROW _Pragma("GCC unroll 12") for (int row = 0; row < rows; row++)

/* Calls function(rows, ...) with `rows` as a constant. */
#define WITH_FIXED_ROWS(rows, ...) \
    switch (rows) { \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) \
        ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) \
        ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) ROWS_CASE(9, __VA_ARGS__) \
        ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__) \
    }
#define ROWS_CASE(n, function, ...) \
    case n: \
        if (n <= TILE_ROWS) function(n, __VA_ARGS__); \
        break;

/* `rows` and `dtype` are constants wherever this is inlined, so the sums stay in registers. */
INLINE void multiply_fixed(const int rows, const enum dtype dtype, const struct tile tile) {
    floats left_sums[TILE_ROWS], right_sums[TILE_ROWS];
    EACH_ROW {
        const float *out = tile.out + row * tile.out_stride;
        left_sums[row] = tile.resume ? load(out) : (floats){0};
        right_sums[row] = tile.resume ? load(out + LANES) : (floats){0};
    }
    for (int64_t k = 0; k < tile.depth; k++) {
        floats left, right;
        __builtin_prefetch(tile.prefetch + k * tile.prefetch_stride, 0, 2);
        load_panel_row(dtype, tile.panel + k * tile.panel_stride, &left, &right);
        EACH_ROW {
            floats x = SPLAT(tile.x[row * tile.x_stride + k]);
            left_sums[row] = MULTIPLY_ADD(x, left, left_sums[row]);
            right_sums[row] = MULTIPLY_ADD(x, right, right_sums[row]);
        }
    }
    EACH_ROW {
        store(tile.out + row * tile.out_stride, left_sums[row]);
        store(tile.out + row * tile.out_stride + LANES, right_sums[row]);
    }
}

INLINE void multiply_typed(int rows, const enum dtype dtype, const struct tile *tile) {
    WITH_FIXED_ROWS(rows, multiply_fixed, dtype, *tile);
}

TARGET static void multiply(int rows, enum dtype dtype, const struct tile *tile) {
    if (dtype == BF16)
        multiply_typed(rows, BF16, tile);
    else if (dtype == F16)
        multiply_typed(rows, F16, tile);
    else if (dtype == E4M3)
        multiply_typed(rows, E4M3, tile);
    else
        multiply_typed(rows, F32, tile);
}

#endif
