/* Packing a matrix, reading it back and multiplying by it, in the format that suits its type. */
#ifndef DRAFTWIRE_MATRICES_H
#define DRAFTWIRE_MATRICES_H

#include "fp8.h"
#include "matmul.h"
#include "quantized.h"
#ifdef DOT_BF16
#include "bf16_pairs.h"
#elif defined(AMX)
#include "amx.h"
#endif

struct format {
    void (*pack_column)(const struct matrix *, int64_t column, const char *const *sources);
    void (*read_column)(float *out, const struct matrix *, int64_t column);
    struct product_kernel kernel;
};

TARGET static struct format format_of(const struct matrix *matrix) {
    if (matrix->dtype == E4M3) return (struct format){pack_fp8, read_fp8, fp8_kernel(matrix)};
    if (matrix->factors[SCALES].group)
        return (struct format){pack_quantized, read_quantized, quantized_kernel(matrix)};
#ifdef DOT_BF16
    if (matrix->dtype == BF16 && matrix->depth % 2 == 0)
        return (struct format){pack_pairs, read_pairs, pair_kernel(matrix)};
#elif defined(AMX)
    if (matrix->dtype == BF16 && matrix->depth % AMX_DEPTH == 0)
        return (struct format){pack_pairs, read_pairs, bf16_tile_kernel(matrix)};
#endif
    return (struct format){pack_floats, read_floats, float_kernel(matrix)};
}

TARGET static int64_t panel_bytes(const struct matrix *matrix) {
    return format_of(matrix).kernel.panel_bytes;
}

TARGET static int64_t tile_rows(const struct matrix *matrix) {
    return format_of(matrix).kernel.tile_rows;
}

struct pack_job {
    struct format format;
    const struct matrix *matrix;
    const char *const *sources;
};

TARGET static void pack_column(void *context, int64_t column) {
    const struct pack_job *job = context;
    job->format.pack_column(job->matrix, column, job->sources);
}

TARGET static void pack(const struct matrix *matrix, const char *const *sources) {
    run_tasks(pack_column, &(struct pack_job){format_of(matrix), matrix, sources}, matrix->columns, 2 * PANEL);
}

/* Reads embeddings out of the panels, so that a tied output matrix is held only once. */
TARGET static void embed(float *out, const struct matrix *matrix, const int64_t *token_ids,
                         int64_t rows) {
    const int64_t *order = matrix->order;
    float stored[order ? matrix->depth : 1];
    for (int64_t row = 0; row < rows; row++) {
        format_of(matrix).read_column(order ? stored : out, matrix, token_ids[row]);
        int64_t inputs = order ? 0 : matrix->depth;
        /* Act-order permutes the inputs, and pads its groups with entries of -1. */
        for (int64_t k = 0; order && k < matrix->depth; k++)
            if (order[k] >= 0) out[order[k]] = stored[k], inputs++;
        out += inputs;
    }
}

INLINE int64_t width_of(struct fused fused) {
    int64_t width = 0;
    for (int64_t part = 0; part < fused.count; part++) width += fused.parts[part].columns;
    return width;
}

/* Writes a product for each part, side by side in `out`. Returns where they end. */
TARGET static struct product *list_products(struct product *products, float *out,
                                            const float *const *x, int64_t rows, struct fused fused) {
    for (const struct matrix *part = fused.parts; rows && part < fused.parts + fused.count; part++) {
        *products++ = (struct product){format_of(part).kernel, part, x, out, rows, width_of(fused)};
        out += part->columns;
    }
    return products;
}

TARGET static bool linear_beside(float *out, const float *x, int64_t rows, int64_t inputs, struct fused fused,
                                 struct tiling tiling, struct side_tasks side) {
    struct product products[fused.count];
    const float **addresses = malloc(max64(rows, 1) * sizeof *addresses);
    if (!addresses) return false;
    for (int64_t row = 0; row < rows; row++) addresses[row] = x + row * inputs;
    int64_t count = list_products(products, out, addresses, rows, fused) - products;
    bool done = run_products_beside(products, count, tiling, side);
    free(addresses);
    return done;
}

TARGET static bool linear(float *out, const float *x, int64_t rows, int64_t inputs, struct fused fused,
                          struct tiling tiling) {
    return linear_beside(out, x, rows, inputs, fused, tiling, (struct side_tasks){0});
}

#endif
