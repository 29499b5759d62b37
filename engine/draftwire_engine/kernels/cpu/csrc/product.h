/* What every matrix product shares: rows are cut into tiles, each tile's activations are copied
 * into the form that its inner loop reads, and threads take the weights a few panels at a time. */
#ifndef DRAFTWIRE_PRODUCT_H
#define DRAFTWIRE_PRODUCT_H

#include <stdlib.h>

#include "tile.h"

#define MIN_TASK_BYTES (96 << 10)
#define TASKS_PER_THREAD 16

/* One tile of rows times one panel. */
struct product_tile {
    float *out;
    int64_t out_stride; /* In floats. */
    const void *x;
    const char *panel;
    const struct matrix *matrix;
    /* Where to prefetch from, and how many times slower than the panel is read. */
    const char *prefetch;
    int64_t prefetch_divisor;
};

struct product {
    int64_t tile_rows, row_bytes, panel_bytes;
    void (*prepare)(void *out, const float *x, int rows, int64_t depth);
    void (*multiply)(int rows, const struct product_tile *);
};

struct product_job {
    struct product product;
    const struct matrix *matrix;
    float *out; /* [rows][columns rounded up to whole panels] */
    const float *x;
    char *prepared;
    int64_t rows, tiles, prefetch_bytes;
};

/* Tiles get equal numbers of rows, since a short one stalls on multiply-add latency. */
INLINE int64_t first_row_of(const struct product_job *job, int64_t tile) {
    return tile * job->rows / job->tiles;
}

TARGET static void prepare_tile(void *context, int64_t tile) {
    const struct product_job *job = context;
    int64_t first = first_row_of(job, tile), depth = job->matrix->depth;
    job->product.prepare(job->prepared + first * job->product.row_bytes, job->x + first * depth,
                         (int)(first_row_of(job, tile + 1) - first), depth);
}

TARGET static void multiply_panel(void *context, int64_t panel) {
    const struct product_job *job = context;
    int64_t panel_bytes = job->product.panel_bytes;
    struct product_tile tile = {
        .out_stride = ceil_div(job->matrix->columns, PANEL) * PANEL,
        .panel = job->matrix->panels + panel * panel_bytes,
        .matrix = job->matrix,
        .prefetch_divisor = job->tiles,
    };
    /* One tile reads just ahead of itself. Several each fetch a share of the next panel, so that
     * memory is busy during all of them and not only the first. */
    tile.prefetch = tile.panel + (job->tiles == 1 ? job->prefetch_bytes : panel_bytes);
    for (int64_t index = 0; index < job->tiles; index++) {
        int64_t first = first_row_of(job, index);
        tile.out = job->out + first * tile.out_stride + panel * PANEL;
        tile.x = job->prepared + first * job->product.row_bytes;
        job->product.multiply((int)(first_row_of(job, index + 1) - first), &tile);
        tile.prefetch += panel_bytes / job->tiles;
    }
}

TARGET static bool run_product(struct product product, float *out, const float *x, int64_t rows,
                               const struct matrix *matrix, struct tiling tiling) {
    if (rows == 0) return true;
    char *prepared = aligned_alloc(64, ceil_div(rows * product.row_bytes, 64) * 64);
    if (!prepared) return false;
    int64_t tiles = rows <= product.tile_rows ? 1 : ceil_div(rows, min64(tiling.rows, product.tile_rows));
    struct product_job job = {product, matrix, out, x, prepared, rows, tiles, tiling.prefetch_bytes};
    run_tasks(prepare_tile, &job, job.tiles, 2);
    int64_t panels = ceil_div(matrix->columns, PANEL);
    run_tasks(multiply_panel, &job, panels,
              max64(panels / (thread_count() * TASKS_PER_THREAD), MIN_TASK_BYTES / product.panel_bytes));
    free(prepared);
    return true;
}

#endif
