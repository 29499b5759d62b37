/* bf16 matrices, multiplied by activations rounded to bf16, two steps of the depth an instruction.
 *
 * A panel is [depth / 2][PANEL][2], and the depth is even. Each output is still one chain, in order.
 */
#include "product.h"

#define PAIR_ROW_BYTES (PANEL * 4)

INLINE uint32_t *pairs_of_column(const struct matrix *matrix, int64_t column) {
    return (uint32_t *)matrix->panels + column / PANEL * PANEL * matrix->depth / 2 + column % PANEL;
}

TARGET static void pack_pairs(const struct matrix *matrix, int64_t column, const char *const *sources) {
    const char *in = sources[0] + column * matrix->depth * 2;
    uint32_t *out = pairs_of_column(matrix, column);
    for (int64_t pair = 0, pairs = matrix->depth / 2; pair < pairs; pair++)
        memcpy(out + pair * PANEL, in + pair * 4, 4);
}

TARGET static void read_pairs(float *out, const struct matrix *matrix, int64_t column) {
    const uint32_t *pairs = pairs_of_column(matrix, column);
    for (int64_t k = 0; k < matrix->depth; k++) {
        uint32_t bits = k % 2 ? pairs[k / 2 * PANEL] & 0xffff0000u : pairs[k / 2 * PANEL] << 16;
        memcpy(out + k, &bits, sizeof bits);
    }
}

/* The layout is [run of LANES pairs][row], so that a tile reads one stream. */
TARGET static void prepare_pairs(void *out, const float *const *x, int rows, const struct matrix *matrix) {
    float *run = out;
    for (int64_t k = 0, depth = matrix->depth; k < depth; k += 2 * LANES)
        for (int row = 0; row < rows; row++, run += LANES) {
            const float *in = x[row] + k;
            floats later = load_up_to(in + LANES, max64(depth - k - LANES, 0));
            store(run, NARROW_BF16(load_up_to(in, depth - k), later));
        }
}

#ifdef DOT_BF16
INLINE void multiply_pairs_fixed(const int rows, const struct product_tile *tile) {
    floats left_sums[TILE_ROWS], right_sums[TILE_ROWS];
    EACH_ROW left_sums[row] = right_sums[row] = (floats){0};
    const char *weights = tile->panel, *prefetch = tile->prefetch;
    int64_t prefetch_stride = ceil_div(PAIR_ROW_BYTES / 2, tile->prefetch_divisor);
    const float *run = tile->x;
    for (int64_t left_over = tile->matrix->depth / 2; left_over > 0; left_over -= LANES) {
        const float *x = run, *end = run + min64(left_over, LANES);
        _Pragma("GCC unroll 1") for (; x < end; x++) {
            __builtin_prefetch(prefetch, 0, 2);
            __builtin_prefetch(prefetch + prefetch_stride, 0, 2);
            prefetch += 2 * prefetch_stride;
            floats left = load(weights), right = load(weights + PAIR_ROW_BYTES / 2);
            weights += PAIR_ROW_BYTES;
            EACH_ROW {
                floats both = SPLAT(x[row * LANES]);
                left_sums[row] = DOT_BF16(left_sums[row], both, left);
                right_sums[row] = DOT_BF16(right_sums[row], both, right);
            }
        }
        run += rows * LANES;
    }
    EACH_ROW {
        store(tile->out + row * tile->out_stride, left_sums[row]);
        store(tile->out + row * tile->out_stride + LANES, right_sums[row]);
    }
}

TARGET static void multiply_bf16(int rows, const struct product_tile *tile) {
    WITH_FIXED_ROWS(rows, multiply_pairs_fixed, tile);
}
#define MULTIPLY_BF16 multiply_bf16
#else
#define MULTIPLY_BF16 NULL /* amx.h has its own. */
#endif

INLINE struct product_kernel pair_kernel(const struct matrix *matrix) {
    return (struct product_kernel){TILE_ROWS, ceil_div(matrix->depth, 2 * LANES) * sizeof(floats),
                                   matrix->depth / 2 * PAIR_ROW_BYTES, prepare_pairs, MULTIPLY_BF16};
}
