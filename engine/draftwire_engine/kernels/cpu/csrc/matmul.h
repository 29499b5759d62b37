/* Matrices of floats, multiplied by f32 activations. A panel is [depth][PANEL]. */
#ifndef DRAFTWIRE_MATMUL_H
#define DRAFTWIRE_MATMUL_H

#include "product.h"

INLINE int64_t panel_row_bytes(const struct matrix *matrix) {
    return PANEL * element_bytes(matrix->dtype);
}

INLINE char *panel_at(const struct matrix *matrix, int64_t panel) {
    return matrix->panels + panel * matrix->depth * panel_row_bytes(matrix);
}

TARGET static void pack_floats(const struct matrix *matrix, int64_t column, const char *const *sources) {
    const char *in = sources[0] + column * matrix->depth * element_bytes(matrix->dtype);
    pack_lane(panel_at(matrix, column / PANEL), matrix->dtype, column % PANEL, in, matrix->depth);
}

TARGET static void read_floats(float *out, const struct matrix *matrix, int64_t column) {
    const char *panel = panel_at(matrix, column / PANEL);
    for (int64_t k = 0; k < matrix->depth; k++) {
        floats halves[2];
        load_panel_row(matrix->dtype, panel + k * panel_row_bytes(matrix), halves, halves + 1);
        out[k] = halves[column % PANEL / LANES][column % LANES];
    }
}

TARGET static void prepare_floats(void *out, const float *const *x, int rows, const struct matrix *matrix) {
    for (int row = 0; row < rows; row++)
        memcpy((float *)out + row * (matrix->depth + ROW_GAP), x[row], matrix->depth * sizeof(float));
}

TARGET static void multiply_floats(int rows, const struct product_tile *of) {
    const struct matrix *matrix = of->matrix;
    struct tile tile = {
        .out = of->out,
        .out_stride = of->out_stride,
        .x = of->x,
        .x_stride = matrix->depth + ROW_GAP,
        .panel = of->panel,
        .panel_stride = panel_row_bytes(matrix),
        .depth = matrix->depth,
        .prefetch = of->prefetch,
        .prefetch_stride = ceil_div(panel_row_bytes(matrix), of->prefetch_divisor),
    };
    multiply(rows, matrix->dtype, &tile);
}

INLINE struct product_kernel float_kernel(const struct matrix *matrix) {
    return (struct product_kernel){TILE_ROWS, (matrix->depth + ROW_GAP) * sizeof(float),
                                   matrix->depth * panel_row_bytes(matrix), prepare_floats, multiply_floats};
}

#endif
