/* Chooses each row's experts, as reference/experts.py does. */
#include "rowwise.h"

/* Takes the highest value that is not yet taken, ties to the lowest index. */
INLINE int64_t take_best(const float *values, bool *is_taken, int64_t count) {
    int64_t best = -1;
    for (int64_t i = 0; i < count; i++)
        if (!is_taken[i] && (best < 0 || values[i] > values[best])) best = i;
    is_taken[best] = true;
    return best;
}

TARGET static void score_experts(float *scores, const float *logits, const struct routing *routing) {
    int64_t count = routing->experts;
    float peak = logits[0], sum = 0;
    for (int64_t i = 1; i < count; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int64_t i = 0; i < count; i += LANES) {
        floats x = load_up_to(logits + i, count - i);
        store_up_to(scores + i, routing->is_sigmoid ? sigmoid(x) : exp_nonpositive(x - peak), count - i);
    }
    if (routing->is_sigmoid) return;
    for (int64_t i = 0; i < count; i++) sum += scores[i];
    for (int64_t i = 0; i < count; i++) scores[i] /= sum;
}

/* Marks as taken the experts of all but the best groups. */
TARGET static void limit_groups(bool *is_taken, const float *ranks, const struct routing *routing) {
    int64_t size = routing->experts / routing->groups;
    float sums[routing->groups];
    bool is_kept[routing->groups];
    for (int64_t group = 0; group < routing->groups; group++) {
        const float *own = ranks + group * size;
        sums[group] = own[take_best(own, is_taken + group * size, size)];
        sums[group] += own[take_best(own, is_taken + group * size, size)];
        is_kept[group] = false;
    }
    for (int64_t i = 0; i < routing->top_groups; i++) take_best(sums, is_kept, routing->groups);
    for (int64_t i = 0; i < routing->experts; i++) is_taken[i] = !is_kept[i / size];
}

struct routing_job {
    int64_t *expert_ids;
    float *weights;
    const float *logits;
    const struct routing *routing;
};

TARGET static void route_row(void *context, int64_t row) {
    const struct routing_job *job = context;
    const struct routing *routing = job->routing;
    int64_t count = routing->experts, *ids = job->expert_ids + row * routing->top_k;
    const float *logits = job->logits + row * count;
    float scores[count], ranks[count], *weights = job->weights + row * routing->top_k, sum = 0;
    bool is_taken[count];
    int is_finite = true;
    score_experts(scores, logits, routing);
    for (int64_t i = 0; i < count; i++) {
        ranks[i] = routing->bias ? scores[i] + routing->bias[i] : routing->is_sigmoid ? scores[i] : logits[i];
        is_taken[i] = false;
        is_finite &= fabsf(ranks[i]) < INFINITY;
    }
    if (routing->top_groups < routing->groups) limit_groups(is_taken, ranks, routing);
    for (int64_t i = 0; i < routing->top_k; i++) sum += scores[ids[i] = take_best(ranks, is_taken, count)];
    sum = routing->renormalizes ? sum + 1e-20f : 1;
    /* A broken score fails the row, even if its expert was not chosen. */
    if (!is_finite) sum = NAN;
    for (int64_t i = 0; i < routing->top_k; i++) weights[i] = scores[ids[i]] / sum * routing->gains[ids[i]];
}

TARGET static void route(int64_t *expert_ids, float *weights, const float *logits, int64_t rows,
                         const struct routing *routing) {
    struct routing_job job = {expert_ids, weights, logits, routing};
    run_tasks(route_row, &job, rows, MIN_TASK_FLOATS / (routing->experts * routing->top_k));
}
