/* The small ops, which work on one row at a time. */
#include <math.h>

#include "vector.h"

/* Fewer floats than this are done sooner than a second thread can be told of them. */
#define MIN_TASK_FLOATS 8192
#define F16_MAX 65504.f

struct norm_job {
    float *out, *residual;
    const float *delta, *weight;
    int64_t width;
    float epsilon;
};

TARGET static void add_norm_row(void *context, int64_t row) {
    const struct norm_job job = *(struct norm_job *)context;
    float *residual = job.residual + row * job.width;
    floats squares = {0};
    for (int64_t i = 0; i < job.width; i += LANES) {
        floats x = load_up_to(residual + i, job.width - i);
        if (job.delta) x += load_up_to(job.delta + row * job.width + i, job.width - i);
        store_up_to(residual + i, x, job.width - i);
        squares = MULTIPLY_ADD(x, x, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / job.width + job.epsilon);
    for (int64_t i = 0; i < job.width; i++)
        job.out[row * job.width + i] = residual[i] * scale * job.weight[i];
}

TARGET static void add_norm(float *out, float *residual, const float *delta, const float *weight,
                            int64_t rows, int64_t width, float epsilon) {
    struct norm_job job = {out, residual, delta, weight, width, epsilon};
    run_tasks(add_norm_row, &job, rows, MIN_TASK_FLOATS / width);
}

struct silu_job {
    float *out;
    const float *x; /* [rows][gate, up][width] */
    int64_t width;
};

TARGET static void gated_silu_row(void *context, int64_t row) {
    const struct silu_job job = *(struct silu_job *)context;
    const float *gates = job.x + row * 2 * job.width, *ups = gates + job.width;
    for (int64_t i = 0; i < job.width; i += LANES) {
        floats gate = load_up_to(gates + i, job.width - i);
        /* With e = exp(-|g|), sigmoid(g) is 1 / (1 + e) for g > 0 and e / (1 + e) otherwise. */
        floats e = exp_nonpositive(-larger(gate, -gate));
        floats one_if_positive = (floats)((words)(gate > 0.f) & (words)SPLAT(1.f));
        floats sigmoid = larger(one_if_positive, e) / (1.f + e);
        floats up = load_up_to(ups + i, job.width - i);
        store_up_to(job.out + row * job.width + i, gate * sigmoid * up, job.width - i);
    }
}

TARGET static void gated_silu(float *out, const float *x, int64_t rows, int64_t width) {
    struct silu_job job = {out, x, width};
    run_tasks(gated_silu_row, &job, rows, MIN_TASK_FLOATS / width);
}

struct rotary_job {
    float *queries;
    const float *qkv, *rotary; /* [rows][q, k, v heads][head_dim], [position][cos, sin][half] */
    int64_t query_heads;
    const struct batch *batch;
    const struct layer_cache *cache;
};

INLINE void rotate(float *restrict out, const float *x, const float *cos_sin, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        out[i] = x[i] * cos_sin[i] - x[half + i] * cos_sin[half + i];
        out[half + i] = x[half + i] * cos_sin[i] + x[i] * cos_sin[half + i];
    }
}

INLINE void store_f16(uint16_t *out, int64_t stride, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float capped = x[i] < F16_MAX ? x[i] : F16_MAX;
        out[i * stride] = NARROW_F16(capped > -F16_MAX ? capped : -F16_MAX);
    }
}

/* A task is a head, not a row, because neighbouring tokens' keys share cache lines. */
TARGET static void rotate_and_store_head(void *context, int64_t head) {
    const struct rotary_job *job = context;
    const struct layer_cache *cache = job->cache;
    int64_t dim = cache->head_dim, group = job->query_heads / cache->heads;
    for (int64_t row = 0; row < job->batch->rows; row++) {
        const float *cos_sin = job->rotary + job->batch->positions[row] * dim;
        const float *q = job->qkv + row * (job->query_heads + 2 * cache->heads) * dim;
        const float *k = q + (job->query_heads + head) * dim, *v = k + cache->heads * dim;
        for (int64_t h = head * group; h < (head + 1) * group; h++)
            rotate(job->queries + (row * job->query_heads + h) * dim, q + h * dim, cos_sin, dim / 2);

        int64_t slot = job->batch->slots[row], token = slot % PAGE_TOKENS;
        if (slot < 0) continue; /* Padding. */
        float key[MAX_HEAD_DIM];
        rotate(key, k, cos_sin, dim / 2);
        int64_t block = (slot / PAGE_TOKENS * cache->heads + head) * PAGE_TOKENS;
        store_f16(cache->keys + block * dim + token, PAGE_TOKENS, key, dim);
        store_f16(cache->values + (block + token) * cache->value_stride, 1, v, dim);
    }
}

TARGET static void rotate_and_store(float *queries, const float *qkv, int64_t query_heads,
                                    const float *rotary, const struct batch *batch,
                                    const struct layer_cache *cache) {
    struct rotary_job job = {queries, qkv, rotary, query_heads, batch, cache};
    int64_t floats_per_head = max64(batch->rows, 1) * cache->head_dim * 8; /* Stores scatter. */
    run_tasks(rotate_and_store_head, &job, cache->heads, MIN_TASK_FLOATS / floats_per_head);
}
