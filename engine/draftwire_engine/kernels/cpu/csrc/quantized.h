/* Matrices of 4- to 8-bit integers or of FP4, multiplied in integers.
 *
 * Each run of 32 activations is rounded to int8 with a scale of its own. A run's sum is exact, and
 * runs are added in order, so the result is batch-invariant. Offsets multiply the runs' sums of
 * activations, in a small matmul of their own.
 *
 * The codes are [run][half of the panel][bits] vectors. A lane is a column, and its four bytes are
 * four steps of the depth, a quad. Below 8 bits, four vectors hold two quads' low nibbles each, and
 * the rest the high bits.
 */
#include "byte_sums.h"
#include "factors.h"
#include "product.h"

#define QUADS (RUN / 4)
#define CHUNK_RUNS 32 /* The runs whose factors are read at once. */
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

/* FP4's values, doubled to be integers and moved up to be unsigned. */
#define E2M1_ZERO 12
static const uint8_t E2M1_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* A row has two vectors of integer sums and two of totals in registers. */
#define BLOCK_ROWS (TILE_ROWS / 2)

struct activation_run {
    int32_t quads[QUADS];
    float scale;
    int32_t first_sums[2]; /* For each step that has one scale. They cancel the codes' zero. */
};

INLINE int bits_of(enum dtype dtype) { return dtype == UINT8 ? 8 : dtype == UINT6 ? 6 : dtype == UINT5 ? 5 : 4; }

INLINE int64_t zero_of(const struct matrix *matrix) {
    return matrix->dtype == E2M1 ? E2M1_ZERO : matrix->zero - 128 * IS_SIGNED(matrix->dtype);
}

INLINE int64_t run_bytes(enum dtype dtype) { return RUN * PANEL * bits_of(dtype) / 8; }

INLINE int64_t quantized_panel_bytes(const struct matrix *matrix) {
    return start_of(matrix, CODES) + runs_of(matrix) * run_bytes(matrix->dtype);
}

TARGET static void pack_quantized(const struct matrix *matrix, int64_t column, const char *const *sources) {
    char *panel = matrix->panels + column / PANEL * quantized_panel_bytes(matrix);
    pack_factors(panel, matrix, column, sources + 1);
    int bits = bits_of(matrix->dtype), high = bits - 4;
    uint32_t *out = (uint32_t *)(panel + start_of(matrix, CODES));
    out += column % PANEL / LANES * bits * LANES + column % LANES;
    for (int64_t k = 0; k < matrix->depth; k += RUN, out += bits * PANEL) {
        uint32_t quads[QUADS] = {0}, packed[QUADS] = {0};
        memcpy(quads, sources[0] + column * matrix->depth + k, min64(RUN, matrix->depth - k));
        EACH(quad, QUADS) {
            if (bits == 8) {
                packed[quad] = quads[quad] ^ (IS_SIGNED(UINT8) ? 0x80808080 : 0);
                continue;
            }
            packed[quad / 2] |= (quads[quad] & 0x0f0f0f0f) << quad % 2 * 4;
            packed[4 + quad * high / 8] |= (quads[quad] >> 4 & 0x0f0f0f0f) << quad * high % 8;
        }
        for (int i = 0; i < bits; i++) out[i * LANES] = packed[i];
    }
}

/* One quad of a half panel's run, a code in each byte. */
INLINE words unpack(const enum dtype dtype, const char *codes, const int quad) {
    if (dtype == UINT8) return (words)load(codes + quad * sizeof(words));
    words low = (words)load(codes + quad / 2 * sizeof(words)) >> quad % 2 * 4 & 0x0f0f0f0f;
    if (dtype == E2M1) return LOOK_UP_BYTES(E2M1_CODES, low);
    if (dtype == UINT4) return low;
    const int high = bits_of(dtype) - 4, place = quad * high % 8;
    words rest = (words)load(codes + (4 + quad * high / 8) * sizeof(words));
    return low | ((place < 4 ? rest << (4 - place) : rest >> (place - 4)) & (2 * high - 1) * 0x10101010u);
}

TARGET static void read_quantized(float *out, const struct matrix *matrix, int64_t column) {
    const char *panel = matrix->panels + column / PANEL * quantized_panel_bytes(matrix);
    const char *codes = panel + start_of(matrix, CODES);
    int64_t half = column % PANEL / LANES, lane = column % LANES, bytes = run_bytes(matrix->dtype);
    struct factor_cursor cursors[FACTORS];
    start_cursors(cursors, matrix, panel);
    floats scales[2], offsets[2] = {0};
    for (int64_t k = 0; k < matrix->depth; k += 4) {
        if (k % (RUN / 2) == 0) {
            read_factors(&scales, cursors + SCALES, 1, RUN / 2);
            read_factors(&offsets, cursors + OFFSETS, 1, RUN / 2);
        }
        uint32_t quad = unpack(matrix->dtype, codes + k / RUN * bytes + half * bytes / 2, k % RUN / 4)[lane];
        for (int64_t i = k; i < min64(k + 4, matrix->depth); i++, quad >>= 8) {
            float value = (IS_SIGNED(matrix->dtype) ? (int8_t)quad : (uint8_t)quad) - zero_of(matrix);
            out[i] = (matrix->dtype == E2M1 ? value / 2 : value) * scales[half][lane] + offsets[half][lane];
        }
    }
}

/* Kept rolled, so that the compiler vectorizes the loop as a whole. */
#define EACH_INPUT(count) _Pragma("GCC unroll 1") for (int i = 0; i < (count); i++)

/* Rounds a run to int8. Returns the step between its values. */
INLINE float round_run(int8_t *restrict out, int32_t half_sums[restrict 2], const float *x) {
    int32_t bits[RUN], rounded[RUN], largest = 0x0da24260; /* 1e-30. Magnitudes order as their bits do. */
    memcpy(bits, x, sizeof bits);
    EACH_INPUT(RUN) largest = (bits[i] & INT32_MAX) > largest ? bits[i] & INT32_MAX : largest;
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    /* Adding 0x1.8p23 leaves the nearest integer in the low bits. */
    for (int i = 0; i < RUN; i += LANES) {
        words shifted = (words)(load(x + i) * (INT8_MAX / peak) + 0x1.8p23f);
        store((float *)rounded + i, (floats)((ints)(shifted << 24) >> 24));
    }
    EACH_INPUT(RUN) out[i] = (int8_t)rounded[i];
    EACH(half, 2) {
        int32_t sum = 0;
        EACH_INPUT(RUN / 2) sum += rounded[half * RUN / 2 + i];
        half_sums[half] = sum;
    }
    return peak * (1.f / INT8_MAX);
}

/* As [run][row], and then each step's sum of activations as [row][2 * runs]. */
TARGET static void prepare_quantized(void *out, const float *const *x, int rows, const struct matrix *matrix) {
    struct activation_run *run = out;
    int64_t depth = matrix->depth, runs = runs_of(matrix), steps = RUN / common_step(matrix, RUN);
    const int64_t *order = matrix->order;
    float *step_sums = (float *)(run + runs * rows), gain = matrix->dtype == E2M1 ? 0.5f : 1;
    int32_t zero = (int32_t)zero_of(matrix);
    for (int64_t k = 0; k < depth; k += RUN, step_sums += steps)
        for (int row = 0; row < rows; row++, run++) {
            const float *inputs = x[row] + k;
            float gathered[RUN];
            if (order || k + RUN > depth) {
                for (int64_t i = 0; i < RUN; i++) {
                    int64_t source = k + i >= depth ? -1 : order ? order[k + i] : k + i;
                    gathered[i] = source < 0 ? 0 : x[row][source];
                }
                inputs = gathered;
            }
            int32_t sums[2];
            float scale = run->scale = round_run((int8_t *)run->quads, sums, inputs) * gain;
            if (steps == 1) sums[0] += sums[1];
            EACH(step, 2) run->first_sums[step] = sums[step] * -zero;
            EACH(step, 2) if (step < steps) step_sums[row * 2 * runs + step] = sums[step] * scale;
        }
}

/* A few rows of a tile, times the runs of one chunk. */
struct block {
    floats (*totals)[2], (*scales)[2];
    const struct activation_run *x;
    int64_t x_stride, runs, steps;
    const char *codes, *prefetch;
    int64_t prefetch_stride;
};

#define EACH_SUM EACH(row, rows) EACH(half, 2)

INLINE int64_t prefetches_per_run(enum dtype dtype) { return ceil_div(run_bytes(dtype) * 9 / 8, 64); }

/* Prefetches in a burst stall the loop until memory takes them, so each quad has its share. */
INLINE void prefetch_for_quad(struct block *block, const enum dtype dtype, const int quad) {
    const int lines = prefetches_per_run(dtype);
    EACH(line, (quad + 1) * lines / QUADS - quad * lines / QUADS) {
        __builtin_prefetch(block->prefetch, 0, 2);
        block->prefetch += block->prefetch_stride;
    }
    __asm__ volatile("" ::: "memory");
}

/* A step is the part of a run that has one scale: all of it, or each half. */
INLINE void multiply_block_fixed(const int rows, const enum dtype dtype, struct block block) {
    if (rows > BLOCK_ROWS) return;
    floats totals[BLOCK_ROWS][2];
    EACH_SUM totals[row][half] = block.totals[row][half];
    for (; block.runs--; block.x += block.x_stride, block.codes += run_bytes(dtype)) {
        struct sums sums[BLOCK_ROWS][2];
        EACH(quad, QUADS) {
            prefetch_for_quad(&block, dtype, quad);
            bool is_split = block.steps == 2;
            if (quad == 0 || (quad == QUADS / 2 && is_split))
                EACH_SUM sums[row][half] = sums_from(block.x[row].first_sums + (quad != 0));
            words weights[2];
            EACH(half, 2) weights[half] = unpack(dtype, block.codes + half * run_bytes(dtype) / 2, quad);
            EACH_SUM add_quad(dtype, quad, &sums[row][half], block.x[row].quads[quad] + (ints){0}, weights[half]);
            if (quad != QUADS - 1 && !(quad == QUADS / 2 - 1 && is_split)) continue;
            EACH_SUM {
                floats scaled = __builtin_convertvector(total_of(sums[row][half]), floats) * (*block.scales)[half];
                totals[row][half] = MULTIPLY_ADD(scaled, SPLAT(block.x[row].scale), totals[row][half]);
            }
            block.scales++;
        }
    }
    EACH_SUM block.totals[row][half] = totals[row][half];
}

#define CODE_CASE(dtype) \
    case dtype: \
        WITH_FIXED_ROWS(rows, multiply_block_fixed, dtype, *block); \
        break;

TARGET static void multiply_block(int rows, int64_t dtype, const struct block *block) {
    switch (dtype) { CODE_CASE(UINT4) CODE_CASE(UINT5) CODE_CASE(UINT6) CODE_CASE(UINT8) CODE_CASE(E2M1) }
}

/* A chunk's factors are widened once, for all the blocks of the tile. */
TARGET static void multiply_quantized(int rows, const struct product_tile *tile) {
    const struct matrix *matrix = tile->matrix;
    const enum dtype dtype = matrix->dtype;
    const struct activation_run *x = tile->x;
    int64_t runs = runs_of(matrix), steps = RUN / common_step(matrix, RUN), blocks = ceil_div(rows, BLOCK_ROWS);
    int64_t factor_bytes = start_of(matrix, CODES), prefetches = prefetches_per_run(dtype);
    floats totals[MAX_TILE_ROWS][2], factors[2 * CHUNK_RUNS][2];
    struct factor_cursor cursors[FACTORS];
    /* The first block reads a whole chunk before the others have done their share of prefetching. */
    int64_t lead = CHUNK_RUNS * run_bytes(dtype) * (blocks - 1) / blocks;
    struct block block = {
        .scales = factors,
        .x_stride = rows,
        .steps = steps,
        .codes = tile->panel + factor_bytes,
        .prefetch = tile->prefetch + factor_bytes + lead,
        .prefetch_stride = ceil_div(quantized_panel_bytes(matrix), runs * prefetches * blocks * tile->prefetch_divisor),
    };
    struct tile offsets = {
        .out_stride = PANEL,
        .resume = true,
        .x_stride = 2 * runs,
        .panel = (const char *)factors,
        .panel_stride = sizeof *factors,
        .prefetch = (const char *)factors,
    };
    const float *step_sums = (const float *)(x + runs * rows);
    start_cursors(cursors, matrix, tile->panel);
    memset(totals, 0, rows * sizeof *totals);
    for (int64_t first = 0; first < runs; first += CHUNK_RUNS, block.codes += CHUNK_RUNS * run_bytes(dtype)) {
        block.runs = min64(CHUNK_RUNS, runs - first);
        read_factors(factors, cursors + SCALES, block.runs * steps, RUN / steps);
        for (int row = 0, left = (int)blocks, height; left; row += height, left--) {
            height = (rows - row) / left;
            block.totals = totals + row, block.x = x + first * rows + row;
            multiply_block(height, dtype, &block);
            block.prefetch += block.runs * prefetches * block.prefetch_stride;
        }
        if (!matrix->factors[OFFSETS].group) continue;
        read_factors(factors, cursors + OFFSETS, offsets.depth = block.runs * steps, RUN / steps);
        for (int row = 0; row < rows; row += TILE_ROWS) {
            offsets.out = (float *)totals[row], offsets.x = step_sums + row * 2 * runs + first * steps;
            multiply((int)min64(TILE_ROWS, rows - row), F32, &offsets);
        }
    }
    for (int row = 0; row < rows; row++) memcpy(tile->out + row * tile->out_stride, totals[row], sizeof *totals);
}

INLINE struct product_kernel quantized_kernel(const struct matrix *matrix) {
    int64_t row_bytes = runs_of(matrix) * (sizeof(struct activation_run) + 2 * sizeof(float));
    return (struct product_kernel){MAX_TILE_ROWS, row_bytes, quantized_panel_bytes(matrix),
                                   prepare_quantized, multiply_quantized};
}
