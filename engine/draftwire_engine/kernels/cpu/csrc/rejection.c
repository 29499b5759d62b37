/* Rejection sampling by the rule in reference/rejection.py. The draft's distribution covers a few
 * tokens, so only their weights change. All other tokens share one total. */
#include "truncation.h"

struct residual_job {
    float *out;
    const float *logits;
    int64_t vocab;
    const struct sampling *sampling;
    const struct draws *draws;
};

/* Tries the first of the `count` tokens that the draft had left. Unless it is accepted, `weights`
 * become the residual max(p - q, 0). */
static bool try_child(double *weights, double rest, const float *draft, int count, float threshold) {
    double q[MAX_DRAW_TOKENS], peak = -INFINITY, draft_total = 0, total = rest, beyond = rest;
    for (int i = 0; i < count; i++) peak = fmax(peak, draft[i]), total += weights[i];
    for (int i = 0; i < count; i++) draft_total += q[i] = exp(draft[i] - peak);
    if (threshold * total / draft_total * exp(draft[0] - peak) < weights[0]) return true;
    for (int i = 0; i < count; i++)
        beyond += weights[i] = fmax(weights[i] - q[i] * total / draft_total, 0);
    return beyond == 0;
}

static void residual_row(void *context, int64_t index) {
    const struct residual_job *job = context;
    const int64_t *token_ids = job->draws->token_ids + index * MAX_DRAW_TOKENS;
    const float *draft = job->draws->logits + index * MAX_DRAW_TOKENS;
    const float *thresholds = job->draws->thresholds + index * MAX_DRAW_TOKENS;
    struct row row = truncated_row(job->logits + index * job->vocab, job->vocab, job->sampling, index);

    double weights[MAX_DRAW_TOKENS];
    uint64_t rest = kept_mass(&row);
    int listed = 0;
    for (; listed < MAX_DRAW_TOKENS && draft[listed] > -INFINITY; listed++) {
        float logit = row.logits[token_ids[listed]];
        uint64_t weight = sort_key(logit) >= row.floor ? mass(&row, logit) : 0;
        weights[listed] = (double)weight, rest -= weight;
    }

    /* A rejected child has no weight left, so each try can leave out the children before it. */
    int child = 0, children = (int)min64(job->draws->children[index], listed);
    while (child < children &&
           !try_child(weights + child, (double)rest, draft + child, listed - child, thresholds[child]))
        child++;

    float *out = job->out + index * job->vocab;
    bool accepted = child < children;
    for (int64_t token = 0; token < row.vocab; token++) {
        bool kept = !accepted && sort_key(row.logits[token]) >= row.floor;
        out[token] = kept ? (row.logits[token] - row.peak) / row.temperature : -INFINITY;
    }
    if (accepted) out[token_ids[child]] = 0;
    else for (int i = 0; i < listed; i++) out[token_ids[i]] = (float)log(weights[i] / MASS_UNIT);
}

void residual_logits(float *out, const float *logits, int64_t rows, int64_t vocab,
                     const struct sampling *sampling, const struct draws *draws) {
    struct residual_job job = {out, logits, vocab, sampling, draws};
    run_tasks(residual_row, &job, rows, 1);
}
