/* What every matrix product shares: rows are cut into tiles, each tile's activations are copied
 * into the form that its inner loop reads, and threads take the weights a few panels at a time.
 * Several products run as one job: a layer's experts, or fused matrices of different formats. */
#ifndef DRAFTWIRE_PRODUCT_H
#define DRAFTWIRE_PRODUCT_H

#include <stdlib.h>

#include "tile.h"

#define MAX_TILE_ROWS 32
#define MIN_TASK_BYTES (96 << 10)
#define TASKS_PER_THREAD 16

/* One tile of rows times one panel. */
struct product_tile {
    float *out;
    int64_t out_stride; /* It counts floats. */
    const void *x;
    const char *panel;
    const struct matrix *matrix;
    /* The tile prefetches from here, this many times more slowly than it reads its panel. */
    const char *prefetch;
    int64_t prefetch_divisor;
};

struct product_kernel {
    int64_t tile_rows, row_bytes, panel_bytes;
    void (*prepare)(void *out, const float *const *x, int rows, const struct matrix *);
    void (*multiply)(int rows, const struct product_tile *);
};

struct product {
    struct product_kernel kernel;
    const struct matrix *matrix;
    const float *const *x; /* The address of each row. */
    float *out;
    int64_t rows, out_stride;
    /* run_products sets the rest. Tiles and panels are numbered through the whole job. */
    int64_t tiles, first_tile, first_panel, first_byte;
};

/* Independent work that shares a job with the products, and so needs no barrier of its own. */
struct side_tasks {
    void (*run)(void *job, int64_t index);
    void *job;
    int64_t count;
};

struct product_job {
    const struct product *products;
    int64_t count, prefetch_bytes;
    char *prepared;
    struct side_tasks side;
    int64_t grain; /* A thread takes this many panels at a time. */
};

/* Tiles get equal numbers of rows, since a short one stalls on multiply-add latency. */
INLINE int64_t first_row_of(const struct product *product, int64_t tile) {
    return tile * product->rows / product->tiles;
}

INLINE char *prepared_row(const struct product_job *job, const struct product *product, int64_t row) {
    return job->prepared + product->first_byte + row * product->kernel.row_bytes;
}

TARGET static void prepare_tile(void *context, int64_t tile) {
    const struct product_job *job = context;
    const struct product *product = job->products + job->count - 1;
    while (product->first_tile > tile) product--;
    tile -= product->first_tile;
    int64_t first = first_row_of(product, tile);
    product->kernel.prepare(prepared_row(job, product, first), product->x + first,
                            (int)(first_row_of(product, tile + 1) - first), product->matrix);
}

TARGET static void multiply_panel(void *context, int64_t panel) {
    const struct product_job *job = context;
    const struct product *last = job->products + job->count - 1, *product = last;
    while (product->first_panel > panel) product--;
    panel -= product->first_panel;
    int64_t panel_bytes = product->kernel.panel_bytes, tiles = product->tiles;
    int64_t columns = product->matrix->columns - panel * PANEL;
    struct product_tile tile = {
        .panel = product->matrix->panels + panel * panel_bytes,
        .matrix = product->matrix,
        .prefetch_divisor = tiles,
    };
    /* One tile reads just ahead of itself. Several each fetch a share of the next panel, so that
     * memory is busy during all of them and not only the first. */
    tile.prefetch = tile.panel + (tiles == 1 ? job->prefetch_bytes : panel_bytes);
    if (tiles > 1 && columns <= PANEL && product < last) tile.prefetch = product[1].matrix->panels;
    for (int64_t index = 0; index < tiles; index++, tile.prefetch += panel_bytes / tiles) {
        int64_t first = first_row_of(product, index);
        int rows = (int)(first_row_of(product, index + 1) - first);
        float *out = product->out + first * product->out_stride + panel * PANEL;
        float padded[MAX_TILE_ROWS][PANEL];
        tile.x = prepared_row(job, product, first);
        tile.out = columns < PANEL ? (float *)padded : out;
        tile.out_stride = columns < PANEL ? PANEL : product->out_stride;
        product->kernel.multiply(rows, &tile);
        for (int row = 0; columns < PANEL && row < rows; row++)
            memcpy(out + row * product->out_stride, padded[row], columns * sizeof(float));
    }
}

/* The side tasks come first, and each fills a grain, so that any thread may take one. */
TARGET static void run_side_or_panel(void *context, int64_t index) {
    const struct product_job *job = context;
    if (index >= job->side.count * job->grain)
        multiply_panel(context, index - job->side.count * job->grain);
    else if (index % job->grain == 0)
        job->side.run(job->side.job, index / job->grain);
}

/* Every product must have rows. Returns false if scratch memory ran out. */
TARGET static bool run_products_beside(struct product *products, int64_t count, struct tiling tiling,
                                       struct side_tasks side) {
    int64_t rows = 0, tiles = 0, panels = 0, bytes = 0;
    if (count == 0) return true;
    for (struct product *each = products; each < products + count; each++) {
        int64_t most = each->kernel.tile_rows;
        each->tiles = each->rows <= most ? 1 : ceil_div(each->rows, most * tiling.percent / 100);
        each->first_tile = tiles, each->first_panel = panels, each->first_byte = bytes;
        rows += each->rows, tiles += each->tiles, panels += ceil_div(each->matrix->columns, PANEL);
        bytes += ceil_div(each->rows * each->kernel.row_bytes, 64) * 64;
    }
    struct product_job job = {products, count, tiling.prefetch_bytes, aligned_alloc(64, bytes), side};
    if (!job.prepared) return false;
    run_tasks(prepare_tile, &job, tiles, 2 * TILE_ROWS * tiles / rows);
    int64_t least = MIN_TASK_BYTES / products->kernel.panel_bytes;
    job.grain = max64(panels / (thread_count() * TASKS_PER_THREAD), max64(least, 1));
    run_tasks(run_side_or_panel, &job, side.count * job.grain + panels, job.grain);
    free(job.prepared);
    return true;
}

INLINE bool run_products(struct product *products, int64_t count, struct tiling tiling) {
    return run_products_beside(products, count, tiling, (struct side_tasks){0});
}

#endif
