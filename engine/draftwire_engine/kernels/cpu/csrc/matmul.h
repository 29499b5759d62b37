/* Matrices in panel layout: packing them, reading rows back, and multiplying by them. */
#include "tile.h"

#define PREFETCH_BYTES 2048
#define MIN_TASK_BYTES (96 << 10)
#define TASKS_PER_THREAD 16

INLINE int64_t panel_row_bytes(const struct matrix *matrix) {
    return PANEL * element_bytes(matrix->dtype);
}

INLINE char *panel_at(const struct matrix *matrix, int64_t panel) {
    return matrix->panels + panel * matrix->depth * panel_row_bytes(matrix);
}

struct pack_job {
    const struct matrix *matrix;
    const char *source; /* [columns][depth] */
};

#define PACK_COLUMN(type) \
    for (int64_t k = 0; k < matrix.depth; k++) ((type *)out)[k * PANEL + lane] = ((const type *)in)[k]

TARGET static void pack_panel(void *context, int64_t panel) {
    const struct pack_job *job = context;
    const struct matrix matrix = *job->matrix;
    void *out = panel_at(&matrix, panel);
    int columns = (int)min64(PANEL, matrix.columns - panel * PANEL);
    for (int column = 0; column < columns; column++) {
        int lane = lane_of_column(matrix.dtype, column);
        const void *in =
            job->source + (panel * PANEL + column) * matrix.depth * element_bytes(matrix.dtype);
        if (matrix.dtype == F32)
            PACK_COLUMN(uint32_t);
        else
            PACK_COLUMN(uint16_t);
    }
}

TARGET static void pack(const struct matrix *matrix, const char *source) {
    struct pack_job job = {matrix, source};
    run_tasks(pack_panel, &job, ceil_div(matrix->columns, PANEL), 16);
}

/* Reads embeddings out of the panels, so that a tied output matrix is held only once. */
TARGET static void embed(float *out, const struct matrix *matrix, const int64_t *token_ids,
                         int64_t rows) {
    for (int64_t row = 0; row < rows; row++) {
        const char *panel = panel_at(matrix, token_ids[row] / PANEL);
        int column = token_ids[row] % PANEL;
        for (int64_t k = 0; k < matrix->depth; k++) {
            floats halves[2];
            load_panel_row(matrix->dtype, panel + k * panel_row_bytes(matrix), halves, halves + 1);
            *out++ = halves[column / LANES][column % LANES];
        }
    }
}

struct linear_job {
    float *out; /* [rows][columns rounded up to whole panels] */
    const float *x;
    int64_t rows;
    const struct matrix *matrix;
};

TARGET static void multiply_panel(void *context, int64_t panel) {
    const struct linear_job *job = context;
    const struct matrix *matrix = job->matrix;
    int64_t tiles = ceil_div(job->rows, TILE_ROWS);
    struct tile tile = {
        .out_stride = ceil_div(matrix->columns, PANEL) * PANEL,
        .x_stride = matrix->depth,
        .panel = panel_at(matrix, panel),
        .panel_stride = panel_row_bytes(matrix),
        .depth = matrix->depth,
        .prefetch_stride = ceil_div(panel_row_bytes(matrix), tiles),
    };
    /* One tile reads just ahead of itself. Several each fetch a share of the next panel, so that
     * memory is busy during all of them and not only the first. */
    tile.prefetch = tiles == 1 ? tile.panel + PREFETCH_BYTES : panel_at(matrix, panel + 1);
    for (int64_t row = 0; tiles > 0; tiles--) {
        /* Even tiles, since one with few rows waits on its own chains. */
        int rows = (int)ceil_div(job->rows - row, tiles);
        tile.out = job->out + row * tile.out_stride + panel * PANEL;
        tile.x = job->x + row * tile.x_stride;
        multiply(rows, matrix->dtype, &tile);
        tile.prefetch += tile.depth * tile.prefetch_stride;
        row += rows;
    }
}

INLINE int64_t panels_per_task(int64_t panels, int64_t panel_bytes) {
    return max64(panels / (thread_count() * TASKS_PER_THREAD), MIN_TASK_BYTES / panel_bytes);
}

TARGET static void linear(float *out, const float *x, int64_t rows, const struct matrix *matrix) {
    if (rows == 0) return;
    struct linear_job job = {out, x, rows, matrix};
    int64_t panels = ceil_div(matrix->columns, PANEL);
    int64_t grain = panels_per_task(panels, matrix->depth * panel_row_bytes(matrix));
    run_tasks(multiply_panel, &job, panels, grain);
}
