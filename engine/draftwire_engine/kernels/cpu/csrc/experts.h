/* A layer of experts. Each (row, expert) pair is a row of that expert's ordinary products, so it
 * does not depend on the other rows that chose the expert. A row adds its pairs in the order given. */
#include "matrices.h"
#include "rowwise.h"

struct experts_job {
    const struct experts *experts;
    float *out;
    const float *weights;
    int64_t top_k, hidden, width;
    int64_t *places; /* Each pair's row in the arrays below, or -1 for another rank's expert. */
    int64_t *owners; /* The expert of each of those rows. */
    int64_t *ends;   /* Where each expert's rows end. */
    const float **inputs;
    float *gate_up, *inner, *outputs;
    struct product *products;
};

/* Sorts the pairs by expert, with a counting sort. Returns how many this rank runs. */
TARGET static int64_t group_by_expert(struct experts_job *job, const int64_t *expert_ids, int64_t pairs,
                                      const float *x) {
    uint64_t first = job->experts->first, count = job->experts->count;
    int64_t total = 0;
    memset(job->ends, 0, count * sizeof *job->ends);
    for (int64_t pair = 0; pair < pairs; pair++)
        if (expert_ids[pair] - first < count) job->ends[expert_ids[pair] - first]++;
    for (uint64_t expert = 0; expert < count; expert++) {
        total += job->ends[expert];
        job->ends[expert] = total - job->ends[expert];
    }
    for (int64_t pair = 0; pair < pairs; pair++) {
        uint64_t expert = expert_ids[pair] - first;
        int64_t place = job->places[pair] = expert < count ? job->ends[expert]++ : -1;
        if (place >= 0) job->owners[place] = expert, job->inputs[place] = x + pair / job->top_k * job->hidden;
    }
    return total;
}

/* `fused` is the first expert's matrix, and the others' parts follow its own. */
TARGET static bool multiply_experts(const struct experts_job *job, float *out, struct fused fused,
                                    struct tiling tiling) {
    struct product *end = job->products;
    for (int64_t expert = 0, first = 0; expert < job->experts->count; first = job->ends[expert++]) {
        end = list_products(end, out + first * width_of(fused), job->inputs + first, job->ends[expert] - first, fused);
        fused.parts += fused.count;
    }
    return run_products(job->products, end - job->products, tiling);
}

TARGET static void activate_pair(void *context, int64_t place) {
    const struct experts_job *job = context;
    const float *bias = job->experts->gate_up_bias;
    int64_t inputs = width_of(job->experts->gate_up);
    float *gate_up = job->gate_up + place * inputs;
    for (int64_t i = 0; bias && i < inputs; i++) gate_up[i] += bias[job->owners[place] * inputs + i];
    gated_row(&(struct gate_job){job->inner, job->gate_up, job->width, job->experts->activation}, place);
    job->inputs[place] = job->inner + place * job->width;
}

TARGET static void add_pairs_of_row(void *context, int64_t row) {
    const struct experts_job *job = context;
    const float *bias = job->experts->down_bias;
    int64_t hidden = job->hidden;
    float *restrict out = memset(job->out + row * hidden, 0, hidden * sizeof(float));
    for (int64_t pair = row * job->top_k; pair < (row + 1) * job->top_k; pair++) {
        int64_t place = job->places[pair];
        if (place < 0) continue;
        float *output = job->outputs + place * hidden, weight = job->weights[pair];
        for (int64_t i = 0; bias && i < hidden; i++) output[i] += bias[job->owners[place] * hidden + i];
        for (int64_t i = 0; i < hidden; i++) out[i] += output[i] * weight;
    }
}

TARGET static bool run_experts(float *out, const float *x, int64_t rows, const int64_t *expert_ids,
                               const float *weights, int64_t top_k, const struct experts *experts,
                               struct tiling tiling) {
    int64_t pairs = rows * top_k, hidden = width_of(experts->down);
    int64_t width = width_of(experts->gate_up) / inputs_per_output(experts->activation);
    int64_t products = experts->count * max64(experts->gate_up.count, experts->down.count);
    struct experts_job job = {experts, out, weights, top_k, hidden, width};
    /* The outputs reuse the memory of the gates and ups. */
    int64_t widest = max64(width_of(experts->gate_up), hidden);
    job.gate_up = job.outputs = aligned_alloc(64, (pairs * (widest + width) / 16 + 1) * 64);
    job.products = malloc(products * sizeof *job.products + (3 * pairs + experts->count) * sizeof(int64_t));
    bool done = job.gate_up && job.products;
    if (done) {
        job.inner = job.gate_up + pairs * widest;
        job.places = (int64_t *)(job.products + products), job.owners = job.places + pairs;
        job.ends = job.owners + pairs, job.inputs = (const float **)(job.ends + experts->count);
        int64_t own_pairs = group_by_expert(&job, expert_ids, pairs, x);
        done = multiply_experts(&job, job.gate_up, experts->gate_up, tiling);
        if (done) run_tasks(activate_pair, &job, own_pairs, MIN_TASK_FLOATS / width);
        done = done && multiply_experts(&job, job.outputs, experts->down, tiling);
        if (done) run_tasks(add_pairs_of_row, &job, rows, 4 * MIN_TASK_FLOATS / (top_k * hidden));
    }
    free(job.gate_up), free(job.products);
    return done;
}
