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
#include "factors.h"
#include "product.h"

#define QUADS (RUN / 4)
#define CHUNK_RUNS 16 /* The runs whose factors are read at once. */
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

/* FP4's values, doubled to be integers and moved up to be unsigned. */
#define E2M1_ZERO 12
static const uint8_t E2M1_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

#ifdef DOT_BYTES
#define HALVES 2 /* Of the panel, whose weights are in registers at once. */
#define ROW_STEP 3 /* Rows whose chains are interleaved, to hide the instruction's latency. */
#define IS_SIGNED(dtype) false
#else
#define HALVES 1
#define ROW_STEP 1
/* A pair of products of unsigned 8-bit codes would overflow 16 bits. */
#define IS_SIGNED(dtype) ((dtype) == UINT8)
#endif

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

/* Rounds a run to int8. Returns the step between its values. */
INLINE float round_run(ints out[RUN / LANES], const float *x, int64_t count) {
    floats values[RUN / LANES], peaks = SPLAT(1e-30f);
    for (int i = 0; i < RUN / LANES; i++) {
        values[i] = load_up_to(x + i * LANES, max64(count - i * LANES, 0));
        peaks = larger(peaks, (floats)((words)values[i] & 0x7fffffff));
    }
    float peak = largest_lane(peaks);
    /* Adding 0x1.8p23 leaves the nearest integer in the low bits. A NaN leaves any bits, so sums
     * of these are unsigned, which may wrap. */
    for (int i = 0; i < RUN / LANES; i++)
        out[i] = (ints)((words)(values[i] * (INT8_MAX / peak) + 0x1.8p23f) - (words)SPLAT(0x1.8p23f));
    return peak / INT8_MAX;
}

/* As [run][row], and then each step's sum of activations as [row][2 * runs]. */
TARGET static void prepare_quantized(void *out, const float *const *x, int rows, const struct matrix *matrix) {
    typedef int8_t narrow __attribute__((vector_size(LANES)));
    struct activation_run *run = out;
    int64_t runs = runs_of(matrix), steps = RUN / common_step(matrix, RUN);
    float *step_sums = (float *)(run + runs * rows), gain = matrix->dtype == E2M1 ? 0.5f : 1;
    uint32_t zero = (uint32_t)zero_of(matrix);
    for (int64_t k = 0; k < matrix->depth; k += RUN)
        for (int row = 0; row < rows; row++, run++) {
            int64_t count = min64(RUN, matrix->depth - k);
            float gathered[RUN];
            for (int64_t i = 0; matrix->order && i < count; i++)
                gathered[i] = matrix->order[k + i] < 0 ? 0 : x[row][matrix->order[k + i]];
            ints rounded[RUN / LANES];
            words sums[2] = {0};
            run->scale = round_run(rounded, matrix->order ? gathered : x[row] + k, count) * gain;
            EACH(i, RUN / LANES) {
                narrow narrowed = __builtin_convertvector(rounded[i], narrow);
                memcpy(run->quads + i * LANES / 4, &narrowed, sizeof narrowed);
                sums[2 * i * LANES / RUN] += (words)rounded[i];
            }
            for (int step = 0; step < steps; step++) {
                uint32_t sum = sum_words(steps == 1 ? sums[0] + sums[1] : step ? sums[1] : sums[0]);
                run->first_sums[step] = (int32_t)(sum * -zero);
                step_sums[row * 2 * runs + k / RUN * steps + step] = (int32_t)sum * run->scale;
            }
        }
}

/* Adds one run, for `rows` rows and HALVES halves. The run has `steps` scales. */
INLINE void multiply_run(const int rows, const enum dtype dtype, const int steps, floats (*totals)[2],
                         const struct activation_run *x, words weights[HALVES][QUADS],
                         floats (*scales)[2], const int first_half) {
    floats scaled[ROW_STEP][HALVES];
    EACH(step, steps) {
        ints sums[ROW_STEP][HALVES];
        const int quads = QUADS / steps;
        EACH(row, rows) EACH(half, HALVES) sums[row][half] = x[row].first_sums[step] + (ints){0};
#ifdef DOT_BYTES
        EACH(i, quads) EACH(row, rows) EACH(half, HALVES) {
            ints all = x[row].quads[step * quads + i] + (ints){0};
            sums[row][half] = DOT_BYTES(sums[row][half], all, weights[half][step * quads + i]);
        }
#else
        /* As many quads as cannot overflow are added in 16 bits. */
        const int most = dtype == UINT4 ? quads : dtype == UINT8 ? 1 : dtype == UINT6 ? 2 : 4;
        shorts pairs = {0};
        EACH(i, quads) {
            ints all = x->quads[step * quads + i] + (ints){0};
            words codes = weights[0][step * quads + i];
            pairs += IS_SIGNED(dtype) ? MULTIPLY_SIGNED_BYTES(codes, all) : MULTIPLY_BYTES(codes, all);
            if ((i + 1) % most == 0) sums[0][0] += ADD_PAIRS(pairs), pairs = (shorts){0};
        }
#endif
        EACH(row, rows) EACH(half, HALVES) {
            floats sum = __builtin_convertvector(sums[row][half], floats), scale = scales[step][first_half + half];
            scaled[row][half] = step ? (floats)MULTIPLY_ADD(sum, scale, scaled[row][half]) : sum * scale;
        }
    }
    EACH(row, rows) EACH(half, HALVES) {
        floats *total = &totals[row][first_half + half];
        *total = MULTIPLY_ADD(scaled[row][half], SPLAT(x[row].scale), *total);
    }
}

/* A run's weights are unpacked into registers once, and every row of the tile passes over them. */
INLINE void multiply_typed_runs(const enum dtype dtype, const int steps, int rows,
                                const struct product_tile *tile) {
    const struct matrix *matrix = tile->matrix;
    const struct activation_run *x = tile->x;
    const int64_t runs = runs_of(matrix), lines = ceil_div(run_bytes(dtype) * 9 / 8, 64);
    const int64_t factor_bytes = start_of(matrix, CODES);
    const char *codes = tile->panel + factor_bytes, *prefetch = tile->prefetch + factor_bytes;
    int64_t stride = ceil_div(factor_bytes + runs * run_bytes(dtype), runs * lines * tile->prefetch_divisor);
    floats totals[MAX_TILE_ROWS][2], factors[2 * CHUNK_RUNS][2];
    struct factor_cursor cursors[FACTORS];
    struct tile offsets = {
        .out = (float *)totals,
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
    for (int64_t first = 0; first < runs; first += CHUNK_RUNS) {
        int64_t count = min64(CHUNK_RUNS, runs - first);
        read_factors(factors, cursors + SCALES, count * steps, RUN / steps);
        for (int64_t run = 0; run < count; run++, x += rows, codes += run_bytes(dtype)) {
            _Pragma("GCC unroll 18") for (int line = 0; line < lines; line++, prefetch += stride)
                __builtin_prefetch(prefetch, 0, 2);
            EACH(part, 2 / HALVES) {
                words weights[HALVES][QUADS];
                EACH(half, HALVES) EACH(quad, QUADS)
                    weights[half][quad] = unpack(dtype, codes + (part + half) * run_bytes(dtype) / 2, quad);
                int row = 0;
                for (; row + ROW_STEP <= rows; row += ROW_STEP)
                    multiply_run(ROW_STEP, dtype, steps, totals + row, x + row, weights, factors + run * steps, part);
                for (; ROW_STEP > 1 && row < rows; row++)
                    multiply_run(1, dtype, steps, totals + row, x + row, weights, factors + run * steps, part);
            }
        }
        if (!matrix->factors[OFFSETS].group) continue;
        read_factors(factors, cursors + OFFSETS, offsets.depth = count * steps, RUN / steps);
        for (int row = 0; row < rows; row += TILE_ROWS) {
            offsets.out = (float *)totals[row], offsets.x = step_sums + row * 2 * runs + first * steps;
            multiply((int)min64(TILE_ROWS, rows - row), F32, &offsets);
        }
    }
    for (int row = 0; row < rows; row++) memcpy(tile->out + row * tile->out_stride, totals[row], sizeof *totals);
}

#define CODE_CASE(dtype) \
    case dtype: \
        if (common_step(tile->matrix, RUN) == RUN) \
            multiply_typed_runs(dtype, 1, rows, tile); \
        else \
            multiply_typed_runs(dtype, 2, rows, tile); \
        break;

TARGET static void multiply_quantized(int rows, const struct product_tile *tile) {
    switch (tile->matrix->dtype) {
        CODE_CASE(UINT4) CODE_CASE(UINT5) CODE_CASE(UINT6) CODE_CASE(UINT8) CODE_CASE(E2M1)
    }
}

INLINE struct product_kernel quantized_kernel(const struct matrix *matrix) {
    int64_t row_bytes = runs_of(matrix) * (sizeof(struct activation_run) + 2 * sizeof(float));
    return (struct product_kernel){MAX_TILE_ROWS, row_bytes, quantized_panel_bytes(matrix),
                                   prepare_quantized, multiply_quantized};
}
