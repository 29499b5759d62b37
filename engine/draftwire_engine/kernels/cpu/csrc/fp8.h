/* FP8 matrices, multiplied by f32 activations. The codes are [depth][PANEL].
 *
 * Each step of the depth that has one scale is a chain from zero, and the steps are added in order.
 */
#include "factors.h"
#include "matmul.h"

#define MAX_FP8_STEP 128

INLINE int64_t fp8_panel_bytes(const struct matrix *matrix) {
    return start_of(matrix, CODES) + runs_of(matrix) * RUN * PANEL;
}

TARGET static void pack_fp8(const struct matrix *matrix, int64_t column, const char *const *sources) {
    char *panel = matrix->panels + column / PANEL * fp8_panel_bytes(matrix);
    pack_factors(panel, matrix, column, sources + 1);
    pack_lane(panel + start_of(matrix, CODES), E4M3, column % PANEL,
              sources[0] + column * matrix->depth, matrix->depth);
}

TARGET static void read_fp8(float *out, const struct matrix *matrix, int64_t column) {
    const char *panel = matrix->panels + column / PANEL * fp8_panel_bytes(matrix);
    const char *codes = panel + start_of(matrix, CODES);
    struct factor_cursor cursors[FACTORS];
    start_cursors(cursors, matrix, panel);
    for (int64_t k = 0, half = column % PANEL / LANES; k < matrix->depth; k++) {
        floats values[2], scales[2];
        load_panel_row(E4M3, codes + k * PANEL, values, values + 1);
        read_factors(&scales, cursors + SCALES, 1, 1);
        out[k] = (values[half] * E4M3_GAIN * scales[half])[column % LANES];
    }
}

TARGET static void multiply_fp8(int rows, const struct product_tile *of) {
    const struct matrix *matrix = of->matrix;
    int64_t codes = start_of(matrix, CODES), step = common_step(matrix, MAX_FP8_STEP);
    floats sums[TILE_ROWS][2], totals[TILE_ROWS][2], scales[2];
    struct factor_cursor cursors[FACTORS];
    struct tile tile = {
        .out = (float *)sums,
        .out_stride = PANEL,
        .x = of->x,
        .x_stride = matrix->depth + ROW_GAP,
        .panel = of->panel + codes,
        .panel_stride = PANEL,
        .prefetch_stride = ceil_div(PANEL, of->prefetch_divisor),
    };
    int64_t prefetch_step = ceil_div(fp8_panel_bytes(matrix) * step, matrix->depth * of->prefetch_divisor);
    tile.prefetch = of->prefetch + codes;
    start_cursors(cursors, matrix, of->panel);
    memset(totals, 0, rows * sizeof *totals);
    for (int64_t k = 0; k < matrix->depth; k += step) {
        tile.depth = min64(step, matrix->depth - k);
        read_factors(&scales, cursors + SCALES, 1, step);
        multiply(rows, E4M3, &tile);
        for (int row = 0; row < rows; row++)
            for (int half = 0; half < 2; half++)
                totals[row][half] = MULTIPLY_ADD(sums[row][half], scales[half] * E4M3_GAIN, totals[row][half]);
        tile.x += step, tile.panel += step * PANEL, tile.prefetch += prefetch_step;
    }
    for (int row = 0; row < rows; row++) memcpy(of->out + row * of->out_stride, totals[row], sizeof *totals);
}

INLINE struct product_kernel fp8_kernel(const struct matrix *matrix) {
    struct product_kernel kernel = float_kernel(matrix);
    kernel.panel_bytes = fp8_panel_bytes(matrix), kernel.multiply = multiply_fp8;
    return kernel;
}
