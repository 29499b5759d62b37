/* The small ops, which work on one row at a time. */
#ifndef DRAFTWIRE_ROWWISE_H
#define DRAFTWIRE_ROWWISE_H

#include <math.h>

#include "vector.h"

/* Below this many floats, waking a second thread costs more than it saves. */
#define MIN_TASK_FLOATS 8192
#define F16_MAX 65504.f

struct norm_job {
    float *out, *residual;
    const float *delta, *weight;
    int64_t width;
    float epsilon;
};

/* Returns NaN if the squares overflowed, since a scale of zero would pass for a result. */
INLINE float inverse_root(float squares) { return 1 / sqrtf(squares) + NAN_UNLESS_FINITE(squares); }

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
    float scale = inverse_root(sum_lanes(squares) / job.width + job.epsilon);
    for (int64_t i = 0; i < job.width; i++)
        job.out[row * job.width + i] = residual[i] * scale * job.weight[i];
}

TARGET static void add_norm(float *out, float *residual, const float *delta, const float *weight,
                            int64_t rows, int64_t width, float epsilon) {
    struct norm_job job = {out, residual, delta, weight, width, epsilon};
    run_tasks(add_norm_row, &job, rows, MIN_TASK_FLOATS / width);
}

struct heads_job {
    float *x;
    const float *weights; /* [heads][head_dim] */
    int64_t width, heads, head_dim;
    float epsilon;
};

TARGET static void norm_heads_row(void *context, int64_t row) {
    const struct heads_job job = *(struct heads_job *)context;
    for (int64_t at = 0; at < job.heads * job.head_dim; at += job.head_dim) {
        float *head = job.x + row * job.width + at;
        add_norm_row(&(struct norm_job){head, head, NULL, job.weights + at, job.head_dim, job.epsilon}, 0);
    }
}

TARGET static void norm_heads(float *x, const float *weights, int64_t rows, int64_t width,
                              int64_t heads, int64_t head_dim, float epsilon) {
    struct heads_job job = {x, weights, width, heads, head_dim, epsilon};
    run_tasks(norm_heads_row, &job, rows, MIN_TASK_FLOATS / width);
}

/* With e = exp(-|x|), it is 1 / (1 + e) for x > 0 and e / (1 + e) otherwise. */
INLINE floats sigmoid(floats x) {
    floats e = exp_nonpositive(-larger(x, -x));
    floats one_if_positive = (floats)((words)(x > 0.f) & (words)SPLAT(1.f));
    return larger(one_if_positive, e) / (1.f + e + NAN_UNLESS_FINITE(x));
}

struct gate_job {
    float *out;
    const float *x; /* [rows][gate, up][width] */
    int64_t width;
    enum activation activation;
};

/* RELU2 has no gates, so it takes one input for each output. */
INLINE int64_t inputs_per_output(enum activation activation) { return activation == RELU2 ? 1 : 2; }

TARGET static void gated_row(void *context, int64_t row) {
    const struct gate_job job = *(struct gate_job *)context;
    int64_t stride = inputs_per_output(job.activation) * job.width;
    const float *gates = job.x + row * stride, *ups = gates + stride - job.width;
    for (int64_t i = 0; i < job.width; i += LANES) {
        floats gate = load_up_to(gates + i, job.width - i), up = load_up_to(ups + i, job.width - i);
        if (job.activation == RELU2) { /* Multiplying by `up` keeps a NaN, and makes one of -inf. */
            store_up_to(job.out + row * job.width + i, larger(up, SPLAT(0.f)) * up, job.width - i);
            continue;
        }
        /* This is GELU's tanh form, since (1 + tanh(z)) / 2 is sigmoid(2z). */
        floats x = job.activation == GELU ? (1.59576912f + 0.0713548163f * gate * gate) * gate : gate;
        if (job.activation == SWIGLU_OAI) {
            floats one = 1.f + NAN_UNLESS_FINITE(gate + up);
            gate = -larger(-gate, SPLAT(-7.f)), x = 1.702f * gate;
            up = larger(-larger(-up, SPLAT(-7.f)), SPLAT(-7.f)) + one;
        }
        store_up_to(job.out + row * job.width + i, gate * sigmoid(x) * up, job.width - i);
    }
}

TARGET static void gated(float *out, const float *x, int64_t rows, int64_t width,
                         enum activation activation) {
    struct gate_job job = {out, x, width, activation};
    run_tasks(gated_row, &job, rows, MIN_TASK_FLOATS / width);
}

struct sigmoid_job {
    float *x;
    const float *gates;
    int64_t width;
};

TARGET static void multiply_row_by_sigmoid(void *context, int64_t row) {
    const struct sigmoid_job job = *(struct sigmoid_job *)context;
    for (int64_t i = row * job.width, left = job.width; left > 0; i += LANES, left -= LANES)
        store_up_to(job.x + i, load_up_to(job.x + i, left) * sigmoid(load_up_to(job.gates + i, left)), left);
}

TARGET static void multiply_by_sigmoid(float *x, const float *gates, int64_t rows, int64_t width) {
    run_tasks(multiply_row_by_sigmoid, &(struct sigmoid_job){x, gates, width}, rows, MIN_TASK_FLOATS / width);
}

struct cap_job {
    float *x;
    int64_t width;
    float cap;
};

TARGET static void soft_cap_row(void *context, int64_t row) {
    const struct cap_job job = *(struct cap_job *)context;
    float *x = job.x + row * job.width;
    for (int64_t i = 0; i < job.width; i += LANES) {
        floats share = sigmoid(load_up_to(x + i, job.width - i) * (2 / job.cap));
        store_up_to(x + i, (2.f * share - 1.f) * job.cap, job.width - i);
    }
}

TARGET static void soft_cap(float *x, int64_t rows, int64_t width, float cap) {
    run_tasks(soft_cap_row, &(struct cap_job){x, width, cap}, rows, MIN_TASK_FLOATS / width);
}

struct rotary_job {
    float *queries;
    const float *qkv, *rotary; /* [rows][q, k, v heads][head_dim], [position][cos, sin][half] */
    int64_t query_heads, rotary_dim;
    const struct batch *batch;
    const struct layer_cache *cache;
};

INLINE void rotate(float *restrict out, const float *x, const float *cos_sin, int64_t half, int64_t dim) {
    for (int64_t i = 0; i < half; i++) {
        out[i] = x[i] * cos_sin[i] - x[half + i] * cos_sin[half + i];
        out[half + i] = x[half + i] * cos_sin[i] + x[i] * cos_sin[half + i];
    }
    for (int64_t i = 2 * half; i < dim; i++) out[i] = x[i];
}

/* A value that f16 cannot hold is stored as zero, and makes the row's `query` NaN. */
INLINE void store_f16(uint16_t *out, int64_t stride, const float *x, int64_t count, float *query) {
    for (int64_t i = 0; i < count; i++) {
        if (__builtin_expect(fabsf(x[i]) <= F16_MAX, 1))
            out[i * stride] = NARROW_F16(x[i]);
        else
            out[i * stride] = 0, *query = NAN;
    }
}

/* A task is a head, not a row, because neighbouring tokens' keys share cache lines. */
TARGET static void rotate_and_store_head(void *context, int64_t head) {
    const struct rotary_job *job = context;
    const struct layer_cache *cache = job->cache;
    int64_t dim = cache->head_dim, half = job->rotary_dim / 2, group = job->query_heads / cache->heads;
    for (int64_t row = 0; row < job->batch->rows; row++) {
        const float *cos_sin = job->rotary + job->batch->positions[row] * 2 * half;
        const float *q = job->qkv + row * (job->query_heads + 2 * cache->heads) * dim;
        const float *k = q + (job->query_heads + head) * dim, *v = k + cache->heads * dim;
        for (int64_t h = head * group; h < (head + 1) * group; h++)
            rotate(job->queries + (row * job->query_heads + h) * dim, q + h * dim, cos_sin, half, dim);

        int64_t slot = job->batch->slots[row], token = slot % PAGE_TOKENS;
        if (slot < 0) continue; /* The row is padding. */
        float key[MAX_HEAD_DIM], *query = job->queries + (row * job->query_heads + head * group) * dim;
        rotate(key, k, cos_sin, half, dim);
        int64_t block = (slot / PAGE_TOKENS * cache->heads + head) * PAGE_TOKENS;
        store_f16(cache->keys + block * dim + token, PAGE_TOKENS, key, dim, query);
        store_f16(cache->values + (block + token) * cache->value_stride, 1, v, dim, query);
    }
}

TARGET static void rotate_and_store(float *queries, const float *qkv, int64_t query_heads,
                                    const float *rotary, int64_t rotary_dim,
                                    const struct batch *batch, const struct layer_cache *cache) {
    struct rotary_job job = {queries, qkv, rotary, query_heads, rotary_dim, batch, cache};
    /* Scattered stores cost about eight times as much. */
    int64_t floats_per_head = max64(batch->rows, 1) * cache->head_dim * 8;
    run_tasks(rotate_and_store_head, &job, cache->heads, MIN_TASK_FLOATS / floats_per_head);
}

#endif
