/* A linear layer with adapters. A task multiplies a tile of one slot's rows by one part's A and B.
 * The tasks run within the base matmul's job, so a small batch waits at no further barrier. Their
 * results are added to the base's afterwards, and a row of the base is never touched. */
#include "matrices.h"
#include "rowwise.h"

#define MAX_LORA_RANK 512
#define LORA_DEPTH 512 /* This many inputs of each row are gathered at a time. */
#define A_PREFETCH_BYTES 1024
#define B_PREFETCH_BYTES 256

struct lora_task {
    int64_t slot, part, count, rows[TILE_ROWS];
    float *delta; /* [count][the part's columns, padded to whole panels] */
};

struct lora_job {
    const struct lora *lora;
    float *out;
    const float *x;
    int64_t inputs;
    struct lora_task *tasks;
};

INLINE int64_t part_columns(const struct lora *lora, int64_t part) {
    return lora->bounds[part + 1] - lora->bounds[part];
}

INLINE int64_t whole_panels(int64_t columns) { return ceil_div(columns, PANEL) * PANEL; }

/* A and B serve as panels as they are. The lanes past the end of their rows are never read. */
TARGET static void compute_delta(void *context, int64_t index) {
    const struct lora_job *job = context;
    const struct lora *lora = job->lora;
    const struct lora_task *task = job->tasks + index;
    int64_t place = task->slot * lora->parts + task->part, rank = lora->ranks[place];
    int64_t columns = part_columns(lora, task->part), stride = whole_panels(rank) + ROW_GAP;
    const uint16_t *a = lora->a + task->slot * lora->a_stride + task->part * job->inputs * lora->max_rank;
    const uint16_t *b = lora->b + task->slot * lora->b_stride + lora->bounds[task->part] * lora->max_rank;
    int rows = (int)task->count;
    float x[TILE_ROWS][LORA_DEPTH + ROW_GAP], shrunk[TILE_ROWS * (MAX_LORA_RANK + ROW_GAP)];

    struct tile tile = {.out_stride = stride, .x = x[0], .x_stride = LORA_DEPTH + ROW_GAP};
    tile.panel_stride = tile.prefetch_stride = rank * sizeof *a;
    for (int64_t first = 0; first < job->inputs; first += LORA_DEPTH) {
        tile.resume = first > 0, tile.depth = min64(LORA_DEPTH, job->inputs - first);
        for (int row = 0; row < rows; row++)
            memcpy(x[row], job->x + task->rows[row] * job->inputs + first, tile.depth * sizeof(float));
        for (int64_t column = 0; column < rank; column += PANEL) {
            tile.out = shrunk + column, tile.panel = (const char *)(a + first * rank + column);
            tile.prefetch = tile.panel + A_PREFETCH_BYTES;
            multiply(rows, F16, &tile);
        }
    }
    for (int row = 0; row < rows; row++)
        for (int64_t i = 0; i < rank; i++) shrunk[row * stride + i] *= lora->scales[place];

    tile = (struct tile){.out_stride = whole_panels(columns), .x = shrunk, .x_stride = stride, .depth = rank};
    tile.panel_stride = tile.prefetch_stride = columns * sizeof *b;
    for (int64_t column = 0; column < columns; column += PANEL) {
        tile.out = task->delta + column, tile.panel = (const char *)(b + column);
        tile.prefetch = tile.panel + B_PREFETCH_BYTES;
        multiply(rows, F16, &tile);
    }
}

TARGET static void add_delta(void *context, int64_t index) {
    const struct lora_job *job = context;
    const struct lora_task *task = job->tasks + index;
    const int64_t *bounds = job->lora->bounds, columns = part_columns(job->lora, task->part);
    for (int64_t row = 0; row < task->count; row++) {
        float *restrict out = job->out + task->rows[row] * bounds[job->lora->parts] + bounds[task->part];
        const float *delta = task->delta + row * whole_panels(columns);
        for (int64_t i = 0; i < columns; i++) out[i] += delta[i];
    }
}

/* Returns the number of tasks. `delta` has room for every row of every part. */
TARGET static int64_t list_lora_tasks(struct lora_task *tasks, float *delta, const struct lora *lora,
                                      const int64_t *slots, int64_t rows) {
    int64_t count = 0;
    for (int64_t slot = 0; slot < lora->slots; slot++)
        for (int64_t part = 0; part < lora->parts; part++) {
            struct lora_task *task = NULL;
            for (int64_t row = 0; row < rows && lora->ranks[slot * lora->parts + part]; row++) {
                if (slots[row] != slot) continue;
                if (!task || task->count == TILE_ROWS)
                    *(task = tasks + count++) = (struct lora_task){slot, part, .delta = delta};
                task->rows[task->count++] = row;
                delta += whole_panels(part_columns(lora, part));
            }
        }
    return count;
}

TARGET static bool lora_linear(float *out, const float *x, int64_t rows, int64_t inputs, struct fused fused,
                               const struct lora *lora, const int64_t *slots, struct tiling tiling) {
    int64_t adapted = 0, width = width_of(fused) + lora->parts * PANEL;
    for (int64_t row = 0; row < rows; row++) adapted += slots[row] >= 0;
    if (!adapted) return linear(out, x, rows, inputs, fused, tiling);

    struct lora_job job = {lora, out, x, inputs, malloc(adapted * lora->parts * sizeof *job.tasks)};
    float *delta = aligned_alloc(64, ceil_div(adapted * width, 16) * 64);
    bool done = job.tasks && delta;
    if (done) {
        struct side_tasks side = {compute_delta, &job, list_lora_tasks(job.tasks, delta, lora, slots, rows)};
        done = linear_beside(out, x, rows, inputs, fused, tiling, side);
        if (done) run_tasks(add_delta, &job, side.count, 16 * MIN_TASK_FLOATS * side.count / (adapted * width));
    }
    free(job.tasks), free(delta);
    return done;
}
