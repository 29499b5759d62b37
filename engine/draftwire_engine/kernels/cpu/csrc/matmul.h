/* Matrices of floats, multiplied by f32 activations. A panel is [depth][PANEL]. */
#include "product.h"

INLINE int64_t panel_row_bytes(const struct matrix *matrix) {
    return PANEL * element_bytes(matrix->dtype);
}

INLINE char *panel_at(const struct matrix *matrix, int64_t panel) {
    return matrix->panels + panel * matrix->depth * panel_row_bytes(matrix);
}

#define PACK_COLUMN(type) \
    for (int64_t k = 0; k < depth; k++) ((type *)out)[k * PANEL + lane] = ((const type *)in)[k]

TARGET static void pack_floats(const struct matrix *matrix, int64_t column, const void *in) {
    void *out = panel_at(matrix, column / PANEL);
    int64_t depth = matrix->depth, lane = lane_of_column(matrix->dtype, column % PANEL);
    if (matrix->dtype == F32)
        PACK_COLUMN(uint32_t);
    else
        PACK_COLUMN(uint16_t);
}

TARGET static void read_floats(float *out, const struct matrix *matrix, int64_t column) {
    const char *panel = panel_at(matrix, column / PANEL);
    for (int64_t k = 0; k < matrix->depth; k++) {
        floats halves[2];
        load_panel_row(matrix->dtype, panel + k * panel_row_bytes(matrix), halves, halves + 1);
        out[k] = halves[column % PANEL / LANES][column % LANES];
    }
}

TARGET static void prepare_floats(void *out, const float *x, int rows, int64_t depth) {
    for (int row = 0; row < rows; row++)
        memcpy((float *)out + row * (depth + ROW_GAP), x + row * depth, depth * sizeof(float));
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

INLINE struct product float_product(const struct matrix *matrix) {
    return (struct product){TILE_ROWS, (matrix->depth + ROW_GAP) * sizeof(float),
                            matrix->depth * panel_row_bytes(matrix), prepare_floats, multiply_floats};
}
