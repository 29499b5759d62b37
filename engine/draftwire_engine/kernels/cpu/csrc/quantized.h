/* Matrices in int8, multiplied in integers.
 *
 * Weights and activations are cut into blocks along the depth, each with a scale of its own. A
 * block's sum is exact, and blocks are added in order, so the result is batch-invariant.
 * Activations take 8 bits where the CPU has a dot product of bytes, and otherwise 16.
 */
#include "product.h"

#define BLOCK 64

#ifdef DOT_BYTES
typedef int8_t activation;
#define WEIGHT_OFFSET 128 /* The instruction takes one side unsigned. */
#define LOAD_WEIGHTS(p) (ints) load(p)
#define ADD_PRODUCTS DOT_BYTES
#else
typedef int16_t activation;
#define WEIGHT_OFFSET 0
#define LOAD_WEIGHTS(p) (ints) WIDEN_INT8(p)
#define ADD_PRODUCTS(sums, x, weights) (sums) + MULTIPLY_PAIRS((shorts)(x), (shorts)(weights))
#endif

/* The steps of the depth that one instruction takes. */
#define GROUP (int)(sizeof(int32_t) / sizeof(activation))
#define GROUPS (BLOCK / GROUP)
#define MAX_ACTIVATION ((1 << (8 * sizeof(activation) - 1)) - 1)

struct weight_block {
    int8_t groups[GROUPS][PANEL][GROUP];
    float scales[PANEL];
};

struct activation_block {
    int32_t groups[GROUPS];
    float scale;
    int32_t first_sum; /* It cancels WEIGHT_OFFSET. */
};

INLINE struct weight_block *blocks_of_column(const struct matrix *matrix, int64_t column) {
    return (struct weight_block *)matrix->panels + column / PANEL * ceil_div(matrix->depth, BLOCK);
}

/* Scales up to BLOCK values so that the largest is `limit`, and rounds them. Returns the step. */
INLINE float round_block(ints out[BLOCK / LANES], const float *x, int64_t count, float limit) {
    floats values[BLOCK / LANES], peaks = SPLAT(1e-30f);
    for (int i = 0; i < BLOCK / LANES; i++) {
        values[i] = load_up_to(x + i * LANES, max64(count - i * LANES, 0));
        peaks = larger(peaks, (floats)((words)values[i] & 0x7fffffff));
    }
    float peak = largest_lane(peaks);
    /* Adding 0x1.8p23 leaves the nearest integer in the low bits. A NaN leaves any bits, so sums
     * of these are unsigned, which may wrap. */
    for (int i = 0; i < BLOCK / LANES; i++)
        out[i] = (ints)((words)(values[i] * (limit / peak) + 0x1.8p23f) - (words)SPLAT(0x1.8p23f));
    return peak / limit;
}

TARGET static void pack_quantized(const struct matrix *matrix, int64_t column, const void *in) {
    struct weight_block *block = blocks_of_column(matrix, column);
    for (int64_t first = 0; first < matrix->depth; first += BLOCK, block++) {
        ints rounded[BLOCK / LANES];
        block->scales[column % PANEL] =
            round_block(rounded, (const float *)in + first, matrix->depth - first, INT8_MAX);
        for (int k = 0; k < BLOCK; k++)
            block->groups[k / GROUP][column % PANEL][k % GROUP] =
                (int8_t)(rounded[k / LANES][k % LANES] ^ WEIGHT_OFFSET);
    }
}

TARGET static void read_quantized(float *out, const struct matrix *matrix, int64_t column) {
    for (int64_t k = 0; k < matrix->depth; k++) {
        const struct weight_block *block = blocks_of_column(matrix, column) + k / BLOCK;
        int8_t stored = block->groups[k % BLOCK / GROUP][column % PANEL][k % GROUP];
        out[k] = (int8_t)(stored ^ WEIGHT_OFFSET) * block->scales[column % PANEL];
    }
}

/* As [block][row]. */
TARGET static void prepare_quantized(void *out, const float *x, int rows, int64_t depth) {
    typedef activation activations __attribute__((vector_size(LANES * sizeof(activation))));
    struct activation_block *block = out;
    for (int64_t k = 0; k < depth; k += BLOCK)
        for (int row = 0; row < rows; row++, block++) {
            ints rounded[BLOCK / LANES];
            words sums = {0};
            block->scale = round_block(rounded, x + row * depth + k, depth - k, MAX_ACTIVATION);
            for (int i = 0; i < BLOCK / LANES; i++) {
                activations narrowed = __builtin_convertvector(rounded[i], activations);
                memcpy(block->groups + i * LANES / GROUP, &narrowed, sizeof narrowed);
                sums += (words)rounded[i];
            }
            block->first_sum = (int32_t)(sum_words(sums) * -WEIGHT_OFFSET);
        }
}

INLINE void multiply_blocks(const int rows, const struct product_tile *tile) {
    const struct weight_block *block = (const void *)tile->panel;
    const struct activation_block *x = tile->x;
    const char *prefetch = tile->prefetch;
    const int lines = (GROUP * PANEL + 63) / 64; /* Cache lines per group. */
    int64_t prefetch_stride = ceil_div(sizeof *block, GROUPS * lines * tile->prefetch_divisor);
    floats totals[TILE_ROWS][2];
    EACH_ROW totals[row][0] = totals[row][1] = (floats){0};
    for (int64_t k = 0, depth = tile->matrix->depth; k < depth; k += BLOCK, block++, x += rows) {
        ints left_sums[TILE_ROWS], right_sums[TILE_ROWS];
        EACH_ROW left_sums[row] = right_sums[row] = (WEIGHT_OFFSET ? x[row].first_sum : 0) + (ints){0};
        _Pragma("GCC unroll 1") for (int group = 0; group < GROUPS; group++) {
            for (int line = 0; line < lines; line++, prefetch += prefetch_stride)
                __builtin_prefetch(prefetch, 0, 2);
            ints left = LOAD_WEIGHTS(block->groups[group][0]);
            ints right = LOAD_WEIGHTS(block->groups[group][LANES]);
            EACH_ROW {
                ints all = x[row].groups[group] + (ints){0};
                left_sums[row] = ADD_PRODUCTS(left_sums[row], all, left);
                right_sums[row] = ADD_PRODUCTS(right_sums[row], all, right);
            }
        }
        EACH_ROW for (int half = 0; half < 2; half++) {
            floats sums = __builtin_convertvector(half ? right_sums[row] : left_sums[row], floats);
            floats scales = load(block->scales + half * LANES) * x[row].scale;
            totals[row][half] = MULTIPLY_ADD(sums, scales, totals[row][half]);
        }
        __asm__("" : "+m"(totals)); /* In registers they would push the inner loop's sums out. */
    }
    EACH_ROW memcpy(tile->out + row * tile->out_stride, totals[row], sizeof totals[row]);
}

TARGET static void multiply_quantized(int rows, const struct product_tile *tile) {
    WITH_FIXED_ROWS(rows, multiply_blocks, tile);
}

INLINE struct product quantized_product(const struct matrix *matrix) {
    int64_t blocks = ceil_div(matrix->depth, BLOCK);
    return (struct product){TILE_ROWS, blocks * sizeof(struct activation_block),
                            blocks * sizeof(struct weight_block), prepare_quantized, multiply_quantized};
}
