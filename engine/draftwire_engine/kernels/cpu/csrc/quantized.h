/* Matrices of codes of 1 to 8 bits, multiplied in integers.
 *
 * A run's sum is exact, and runs are added in order, so the result is batch-invariant. Offsets
 * multiply the runs' sums of activations, in a small matmul of their own.
 */
#include "activations.h"
#include "product.h"

#define CHUNK_RUNS 32 /* The factors of this many runs are read at once. */

/* A float scale is for a whole run or for each half. With sub-scales, it is for a span of runs. */
enum scaling { BY_RUN, BY_HALF_RUN, BY_SPAN };

/* Each loop is compiled for one value of this. */
struct form {
    int bits;
    bool has_levels, is_small;
    enum scaling scaling;
};

/* A few rows of a tile, which share the unpacking, times the runs of one chunk. */
struct block {
    floats (*totals)[2], (*span_totals)[2], (*scales)[2];
    const struct activation_run *x;
    int64_t x_stride, runs, span_runs;
    const char *codes, *subscales, *prefetch;
    int64_t subscale_stride, prefetch_stride;
    const uint8_t *levels;
};

/* Each height compiles to a loop of its own. Where loops are long, rare forms get fewer heights, to
 * keep the build short. */
INLINE int block_rows(const struct form form) {
    const bool is_common = form.scaling == BY_SPAN || (form.scaling == BY_RUN && form.bits >= 4 && form.bits != 6);
    return is_common || !HAS_NARROW_SUMS ? BLOCK_ROWS : BLOCK_ROWS / 2;
}

/* Prefetches in a burst stall the loop until memory takes them, so each quad has its share. */
INLINE void prefetch_for_quad(const char *start, const int bits, const int quad) {
    const int factor_bytes = (bits < 3 ? 5 : 4) * PANEL;
    const int lines = ceil_div(run_bytes(bits) + factor_bytes, 64), done = quad * lines / QUADS;
    EACH(line, (quad + 1) * lines / QUADS - done) __builtin_prefetch(start + (done + line) * 64, 0, 2);
    __asm__ volatile("" ::: "memory");
}

/* Each lane gets its column's sub-scales for the two halves of the run. */
INLINE void read_subscales(shorts subscales[2], const struct block *block) {
    words early = (words)WIDEN_INT8(block->subscales);
    words late = (words)WIDEN_INT8(block->subscales + block->subscale_stride - PANEL);
    subscales[0] = (shorts)((early & 0xffff) | late << 16);
    subscales[1] = (shorts)(early >> 16 | (late & 0xffff0000));
}

#define EACH_SUM EACH(row, rows) EACH(half, 2)

INLINE void multiply_run(const int rows, const struct form form, const struct block *block, floats (*totals)[2]) {
    const int most = narrow_quads_of(form.bits, form.is_small);
    const bool is_wide = most == 1, has_zero = form.scaling != BY_SPAN || subscaled_zero(form.bits);
    const int scaled_quads = form.scaling == BY_HALF_RUN ? QUADS / 2 : QUADS;
    const int summed_quads = is_wide || most > scaled_quads ? scaled_quads : most;
    const struct activation_run *x = block->x;
    ints wide[BLOCK_ROWS][2];
    shorts narrow[BLOCK_ROWS][2], subscales[2];
    EACH(quad, QUADS) {
        prefetch_for_quad(block->prefetch, form.bits, quad);
        words levels[2];
        EACH(half, 2) {
            levels[half] = unpack(form.bits, block->codes + half * run_bytes(form.bits) / 2, quad);
            if (form.has_levels) levels[half] = LOOK_UP_BYTES(block->levels, levels[half]);
            if (is_wide) levels[half] ^= WIDE_BIAS * EVERY_BYTE;
        }
        EACH_SUM {
            ints inputs = x[row].quads[quad] + (ints){0};
            if (quad % summed_quads == 0) {
                ints start = (has_zero ? x[row].starts[quad != 0] : 0) + (ints){0};
                if (quad % scaled_quads == 0) wide[row][half] = is_wide ? start : (ints){0};
                narrow[row][half] = (shorts)start;
            }
            if (is_wide)
                wide[row][half] = add_wide(wide[row][half], levels[half], inputs);
            else
                narrow[row][half] = add_narrow(narrow[row][half], levels[half], inputs);
        }
        if ((quad + 1) % summed_quads) continue;
        if (form.scaling == BY_SPAN && quad < summed_quads) read_subscales(subscales, block);
        EACH_SUM {
            if (form.scaling == BY_SPAN)
                wide[row][half] += MULTIPLY_SHORTS(narrow[row][half], subscales[half]);
            else if (!is_wide)
                wide[row][half] += ADD_PAIRS(narrow[row][half]);
            PIN(wide[row][half]);
        }
        if ((quad + 1) % scaled_quads) continue;
        EACH(row, rows) {
            floats scale = SPLAT(x[row].scale);
            EACH(half, 2) {
                floats product = __builtin_convertvector(wide[row][half], floats);
                if (form.scaling != BY_SPAN) product *= block->scales[quad / scaled_quads][half];
                totals[row][half] = MULTIPLY_ADD(product, scale, totals[row][half]);
            }
        }
    }
}

INLINE void multiply_block_fixed(const int rows, const struct form form, struct block block) {
    if (rows > block_rows(form)) return;
    floats(*const totals)[2] = form.scaling == BY_SPAN ? block.span_totals : block.totals;
    for (; block.runs > 0; block.runs -= block.span_runs) {
        const char *end = block.codes + min64(block.runs, block.span_runs) * run_bytes(form.bits);
        do {
            multiply_run(rows, form, &block, totals);
            block.x += block.x_stride, block.prefetch += block.prefetch_stride;
            block.subscales += block.subscale_stride;
            block.scales += form.scaling == BY_SPAN ? 0 : form.scaling == BY_RUN ? 1 : 2;
        } while ((block.codes += run_bytes(form.bits)) != end);
        if (form.scaling != BY_SPAN) return;
        EACH_SUM {
            block.totals[row][half] = MULTIPLY_ADD(totals[row][half], (*block.scales)[half], block.totals[row][half]);
            totals[row][half] = (floats){0};
        }
        block.scales++;
    }
}

#define HEIGHT_CASE(height) \
    if (height <= BLOCK_ROWS && rows == height) multiply_block_fixed(height, form, *block);

INLINE void multiply_block(int rows, const struct form form, const struct block *block) {
    if (form.scaling == BY_SPAN && !HAS_NARROW_SUMS) return;
    HEIGHT_CASE(1) HEIGHT_CASE(2) HEIGHT_CASE(3) HEIGHT_CASE(4) HEIGHT_CASE(5) HEIGHT_CASE(6)
}

/* The integer codes of quantization/weight.py, each with every scaling that it can have. */
#define FLOAT_SCALED(DO, ...) DO(__VA_ARGS__, BY_RUN) DO(__VA_ARGS__, BY_HALF_RUN)
#define SUBSCALED(DO, ...) FLOAT_SCALED(DO, __VA_ARGS__) DO(__VA_ARGS__, BY_SPAN)
#define EVERY_FORM(DO) \
    SUBSCALED(DO, 2, 0, 1) SUBSCALED(DO, 3, 0, 1) SUBSCALED(DO, 4, 0, 1) SUBSCALED(DO, 5, 0, 0) SUBSCALED(DO, 6, 0, 0) \
    FLOAT_SCALED(DO, 8, 0, 0) FLOAT_SCALED(DO, 1, 1, 1) FLOAT_SCALED(DO, 3, 1, 0) FLOAT_SCALED(DO, 3, 1, 1) \
    FLOAT_SCALED(DO, 4, 1, 0) FLOAT_SCALED(DO, 4, 1, 1)

#define DEFINE_FORM(bits, has_levels, is_small, scaling) \
    TARGET static void multiply_##bits##has_levels##is_small##scaling(int rows, const struct block *block) { \
        multiply_block(rows, (struct form){bits, has_levels, is_small, scaling}, block); \
    }
#define LIST_FORM(bits, has_levels, is_small, scaling) \
    [bits][has_levels][is_small][scaling] = multiply_##bits##has_levels##is_small##scaling,

EVERY_FORM(DEFINE_FORM)
static void (*const MULTIPLY_BLOCK[UINT8 + 1][2][2][3])(int, const struct block *) = {EVERY_FORM(LIST_FORM)};

/* A chunk's factors are widened once, for all the blocks of the tile. */
TARGET static void multiply_quantized(int rows, const struct product_tile *tile) {
    const struct matrix *matrix = tile->matrix;
    int64_t runs = runs_of(matrix), step = common_step(matrix, RUN), scale_step = step;
    enum scaling scaling = has_subscales(matrix) ? BY_SPAN : step == RUN ? BY_RUN : BY_HALF_RUN;
    struct form form = {matrix->dtype, matrix->has_levels, is_small(matrix), scaling};
    int64_t factor_bytes = start_of(matrix, CODES), blocks = ceil_div(rows, block_rows(form));
    floats totals[MAX_TILE_ROWS][2], span_totals[BLOCK_ROWS][2] = {0}, factors[2 * CHUNK_RUNS][2];
    struct factor_cursor cursors[FACTORS];
    start_cursors(cursors, matrix, tile->panel);
    if (scaling == BY_SPAN) {
        cursors[SCALES] = cursors[SCALES + 1], cursors[SCALES + 1] = cursor_at(NULL, (struct factor){0});
        scale_step = step_of(cursors[SCALES].factor, CHUNK_RUNS * RUN);
    }
    /* The first block reads a whole chunk before the others have done their share of prefetching. */
    int64_t lead = CHUNK_RUNS * run_bytes(form.bits) * (blocks - 1) / blocks;
    struct block block = {
        .span_totals = span_totals,
        .scales = factors,
        .x_stride = rows,
        .span_runs = scaling == BY_SPAN ? scale_step / RUN : CHUNK_RUNS,
        .prefetch = tile->prefetch + factor_bytes + lead,
        .subscale_stride = matrix->factors[SCALES].group == RUN ? PANEL : 2 * PANEL,
        .prefetch_stride = ceil_div(factor_bytes + runs * run_bytes(form.bits), runs * blocks * tile->prefetch_divisor),
        .levels = matrix->levels,
    };
    struct tile offsets = {
        .out_stride = PANEL,
        .resume = true,
        .x_stride = 2 * runs,
        .panel = (const char *)factors,
        .panel_stride = sizeof *factors,
        .prefetch = (const char *)factors,
    };
    const struct activation_run *x = tile->x;
    const float *step_sums = (const float *)(x + runs * rows);
    memset(totals, 0, rows * sizeof *totals);
    for (int64_t first = 0; first < runs; first += CHUNK_RUNS) {
        block.runs = min64(CHUNK_RUNS, runs - first);
        block.codes = tile->panel + factor_bytes + first * run_bytes(form.bits);
        block.subscales = tile->panel + first * block.subscale_stride;
        read_factors(factors, cursors + SCALES, ceil_div(block.runs * RUN, scale_step), scale_step);
        for (int row = 0, left = (int)blocks, height; left; row += height, left--) {
            height = (rows - row) / left;
            block.totals = totals + row, block.x = x + first * rows + row;
            MULTIPLY_BLOCK[form.bits][form.has_levels][form.is_small][scaling](height, &block);
            block.prefetch += block.runs * block.prefetch_stride;
        }
        if (!matrix->factors[OFFSETS].group) continue;
        read_factors(factors, cursors + OFFSETS, offsets.depth = block.runs * RUN / step, step);
        for (int row = 0; row < rows; row += TILE_ROWS) {
            offsets.out = (float *)totals[row], offsets.x = step_sums + row * 2 * runs + first * RUN / step;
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
