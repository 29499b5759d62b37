/* Matrices in int8, multiplied in integers, which takes half the instructions that floats do.
 *
 * Weights and activations are cut into blocks along the depth, each with a scale of its own.
 * Activations take 16 bits. A block's sum is exact, and blocks are added in order, so a row's bits
 * do not depend on its tile.
 */
#include <stdlib.h>

#include "matmul.h"

#define BLOCK 64
#define PAIRS (BLOCK / 2)

struct weight_block {
    int8_t pairs[PAIRS][PANEL][2];
    float scales[PANEL];
};

struct activation_block {
    int32_t pairs[PAIRS]; /* Two int16 each. */
    float scale;
};

TARGET static void embed_quantized(float *out, const struct matrix *matrix,
                                   const int64_t *token_ids, int64_t rows) {
    const struct weight_block *blocks = (const void *)matrix->panels;
    for (int64_t row = 0; row < rows; row++) {
        int64_t first = token_ids[row] / PANEL * ceil_div(matrix->depth, BLOCK);
        int column = token_ids[row] % PANEL;
        for (int64_t k = 0; k < matrix->depth; k++) {
            const struct weight_block *block = blocks + first + k / BLOCK;
            *out++ = block->pairs[k % BLOCK / 2][column][k % 2] * block->scales[column];
        }
    }
}

INLINE void quantize_block(struct activation_block *out, const float *x, int64_t count) {
    float values[BLOCK] = {0}, peak = 1e-30f;
    memcpy(values, x, min64(count, BLOCK) * sizeof(float));
    floats peaks = {0};
    for (int k = 0; k < BLOCK; k += LANES)
        peaks = larger(peaks, (floats)((words)load(values + k) & 0x7fffffff));
    for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    out->scale = peak / 32767;
    for (int k = 0; k < BLOCK; k += LANES) {
        /* Adding this leaves the nearest integer in the low bits. */
        words rounded = (words)(load(values + k) * (32767 / peak) + 0x1.8p23f);
        typedef uint16_t narrow __attribute__((vector_size(LANES * 2)));
        narrow halves = __builtin_convertvector(rounded, narrow);
        memcpy(out->pairs + k / 2, &halves, sizeof halves);
    }
}

struct quantized_tile {
    float *out;
    int64_t out_stride;
    const struct activation_block *x; /* [block][x_stride rows] */
    int64_t x_stride;
    const struct weight_block *panel;
    int64_t blocks;
    const char *prefetch;
    int64_t prefetch_stride; /* For each pair. */
};

INLINE void multiply_blocks(const int rows, const struct quantized_tile *tile) {
    const char *prefetch = tile->prefetch;
    for (int64_t index = 0; index < tile->blocks; index++) {
        const struct weight_block *block = tile->panel + index;
        const struct activation_block *x = tile->x + index * tile->x_stride;
        ints left_sums[TILE_ROWS], right_sums[TILE_ROWS];
        EACH_ROW left_sums[row] = right_sums[row] = (ints){0};
        _Pragma("GCC unroll 1") for (int pair = 0; pair < PAIRS; pair++) {
            __builtin_prefetch(prefetch, 0, 2);
            prefetch += tile->prefetch_stride;
            shorts left = WIDEN_INT8(block->pairs[pair][0]);
            shorts right = WIDEN_INT8(block->pairs[pair][LANES]);
            EACH_ROW {
                shorts both = (shorts)(x[row].pairs[pair] + (ints){0});
                left_sums[row] += MULTIPLY_PAIRS(both, left);
                right_sums[row] += MULTIPLY_PAIRS(both, right);
            }
        }
        EACH_ROW for (int half = 0; half < 2; half++) {
            float *out = tile->out + row * tile->out_stride + half * LANES;
            floats sums = __builtin_convertvector(half ? right_sums[row] : left_sums[row], floats);
            floats scales = load(block->scales + half * LANES) * x[row].scale;
            store(out, MULTIPLY_ADD(sums, scales, index ? load(out) : (floats){0}));
        }
    }
}

#define BLOCKS_CASE(n) \
    case n: \
        if (n <= TILE_ROWS) multiply_blocks(n, tile); \
        break;

TARGET static void multiply_quantized(int rows, const struct quantized_tile *tile) {
    switch (rows) {
        BLOCKS_CASE(1) BLOCKS_CASE(2) BLOCKS_CASE(3) BLOCKS_CASE(4) BLOCKS_CASE(5) BLOCKS_CASE(6)
        BLOCKS_CASE(7) BLOCKS_CASE(8) BLOCKS_CASE(9) BLOCKS_CASE(10) BLOCKS_CASE(11) BLOCKS_CASE(12)
    }
}

struct quantized_job {
    float *out;
    const float *x;
    struct activation_block *quantized; /* Each tile's rows together, as [block][row]. */
    int64_t rows, blocks;
    const struct matrix *matrix;
};

/* Tiles are even, since one with few rows makes poor use of the weights that it widens. */
INLINE int64_t first_row_of(int64_t tile, int64_t rows) {
    return tile * rows / ceil_div(rows, TILE_ROWS);
}

TARGET static void quantize_tile(void *context, int64_t tile) {
    const struct quantized_job *job = context;
    int64_t first = first_row_of(tile, job->rows), end = first_row_of(tile + 1, job->rows);
    int64_t depth = job->matrix->depth;
    struct activation_block *out = job->quantized + first * job->blocks;
    for (int64_t k = 0; k < depth; k += BLOCK)
        for (int64_t row = first; row < end; row++)
            quantize_block(out++, job->x + row * depth + k, depth - k);
}

TARGET static void multiply_quantized_panel(void *context, int64_t panel) {
    const struct quantized_job *job = context;
    int64_t tiles = ceil_div(job->rows, TILE_ROWS);
    struct quantized_tile tile = {
        .out_stride = ceil_div(job->matrix->columns, PANEL) * PANEL,
        .panel = (const struct weight_block *)job->matrix->panels + panel * job->blocks,
        .blocks = job->blocks,
        .prefetch_stride = ceil_div(sizeof(struct weight_block), PAIRS * tiles),
    };
    /* As in multiply_panel. */
    tile.prefetch = tiles == 1 ? (const char *)tile.panel + PREFETCH_BYTES
                               : (const char *)(tile.panel + job->blocks);
    for (int64_t index = 0; index < tiles; index++) {
        int64_t first = first_row_of(index, job->rows);
        tile.out = job->out + first * tile.out_stride + panel * PANEL;
        tile.x = job->quantized + first * job->blocks;
        tile.x_stride = first_row_of(index + 1, job->rows) - first;
        multiply_quantized((int)tile.x_stride, &tile);
        tile.prefetch += job->blocks * PAIRS * tile.prefetch_stride;
    }
}

TARGET static bool linear_quantized(float *out, const float *x, int64_t rows,
                                    const struct matrix *matrix) {
    if (rows == 0) return true;
    int64_t blocks = ceil_div(matrix->depth, BLOCK), panels = ceil_div(matrix->columns, PANEL);
    struct activation_block *quantized = malloc(rows * blocks * sizeof *quantized);
    if (!quantized) return false;
    struct quantized_job job = {out, x, quantized, rows, blocks, matrix};
    run_tasks(quantize_tile, &job, ceil_div(rows, TILE_ROWS), 2);
    run_tasks(multiply_quantized_panel, &job, panels,
              panels_per_task(panels, blocks * sizeof(struct weight_block)));
    free(quantized);
    return true;
}
