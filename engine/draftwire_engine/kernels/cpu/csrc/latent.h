/* What latent attention needs around `attend`. */
#include "matrices.h"
#include "rowwise.h"

/* `fused` is the first head's matrix, and the others' parts follow its own. */
TARGET static bool head_linear(float *out, const float *x, int64_t rows, int64_t heads, int64_t inputs,
                               struct fused fused, struct tiling tiling) {
    struct product *products = malloc(heads * (fused.count * sizeof *products + rows * sizeof x));
    if (!products) return false;
    struct product *end = products;
    const float **addresses = (const float **)(products + heads * fused.count);
    int64_t width = width_of(fused);
    for (int64_t head = 0; head < heads; head++, addresses += rows, fused.parts += fused.count) {
        for (int64_t row = 0; row < rows; row++) addresses[row] = x + (row * heads + head) * inputs;
        end = list_products(end, out + head * width, addresses, rows, fused);
    }
    for (struct product *each = products; each < end; each++) each->out_stride = heads * width;
    bool done = run_products(products, end - products, tiling);
    free(products);
    return done;
}

struct latent_job {
    float *queries;
    const float *kv, *absorbed, *rope, *rotary;
    int64_t heads;
    const struct batch *batch;
    const struct layer_cache *cache;
};

TARGET static void rotate_and_store_latent_row(void *context, int64_t row) {
    const struct latent_job job = *(struct latent_job *)context;
    int64_t width = job.cache->head_dim, rank = job.cache->value_dim, dim = width - rank;
    const float *cos_sin = job.rotary + job.batch->positions[row] * dim, *kv = job.kv + row * width;
    for (int64_t head = row * job.heads; head < (row + 1) * job.heads; head++) {
        memcpy(job.queries + head * width, job.absorbed + head * rank, rank * sizeof(float));
        rotate(job.queries + head * width + rank, job.rope + head * dim, cos_sin, dim / 2, dim);
    }
    if (job.batch->slots[row] < 0) return; /* The row is padding. */
    float key[MAX_ROPE_DIM], *query = job.queries + row * job.heads * width;
    rotate(key, kv + rank, cos_sin, dim / 2, dim);
    uint16_t *entry = job.cache->keys + job.batch->slots[row] * width;
    store_f16(entry, 1, kv, rank, query);
    store_f16(entry + rank, 1, key, dim, query);
}

TARGET static void rotate_and_store_latent(float *queries, const float *kv, const float *absorbed,
                                           const float *rope, int64_t heads, const float *rotary,
                                           const struct batch *batch, const struct layer_cache *cache) {
    struct latent_job job = {queries, kv, absorbed, rope, rotary, heads, batch, cache};
    run_tasks(rotate_and_store_latent_row, &job, batch->rows, MIN_TASK_FLOATS / ((heads + 1) * cache->head_dim));
}
