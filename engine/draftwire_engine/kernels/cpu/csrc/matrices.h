/* Packing a matrix, reading it back and multiplying by it, in the format that suits its type. */
#include "matmul.h"
#include "quantized.h"
#ifdef DOT_BF16
#include "bf16_pairs.h"
#elif defined(AMX)
#include "amx.h"
#endif

struct format {
    void (*pack_column)(const struct matrix *, int64_t column, const void *in);
    void (*read_column)(float *out, const struct matrix *, int64_t column);
    struct product product;
};

INLINE struct format format_of(const struct matrix *matrix) {
    if (matrix->dtype == INT8)
        return (struct format){pack_quantized, read_quantized, quantized_product(matrix)};
#ifdef DOT_BF16
    if (matrix->dtype == BF16 && matrix->depth % 2 == 0)
        return (struct format){pack_pairs, read_pairs, pair_product(matrix)};
#elif defined(AMX)
    if (matrix->dtype == BF16 && matrix->depth % AMX_DEPTH == 0)
        return (struct format){pack_pairs, read_pairs, bf16_tile_product(matrix)};
#endif
    return (struct format){pack_floats, read_floats, float_product(matrix)};
}

TARGET static int64_t panel_bytes(const struct matrix *matrix) {
    return format_of(matrix).product.panel_bytes;
}

TARGET static int64_t tile_rows(const struct matrix *matrix) {
    return format_of(matrix).product.tile_rows;
}

struct pack_job {
    const struct matrix *matrix;
    const char *source;
};

TARGET static void pack_column(void *context, int64_t column) {
    const struct pack_job *job = context;
    int64_t column_bytes = job->matrix->depth * element_bytes(job->matrix->dtype);
    format_of(job->matrix).pack_column(job->matrix, column, job->source + column * column_bytes);
}

TARGET static void pack(const struct matrix *matrix, const char *source) {
    struct pack_job job = {matrix, source};
    run_tasks(pack_column, &job, matrix->columns, 4 * PANEL);
}

/* Reads embeddings out of the panels, so that a tied output matrix is held only once. */
TARGET static void embed(float *out, const struct matrix *matrix, const int64_t *token_ids,
                         int64_t rows) {
    for (int64_t row = 0; row < rows; row++)
        format_of(matrix).read_column(out + row * matrix->depth, matrix, token_ids[row]);
}

TARGET static bool linear(float *out, const float *x, int64_t rows, const struct matrix *matrix,
                          struct tiling tiling) {
    return run_product(format_of(matrix).product, out, x, rows, matrix, tiling);
}
