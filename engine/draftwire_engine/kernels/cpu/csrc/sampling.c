/* Picks tokens: truncates by top-k and top-p, adds the shared noise and keeps the best scores.
 * reference_sampling.py states the rule. */
#include <math.h>
#include <string.h>

#include "kernels.h"

#define LN_2 0.6931472f
/* Probability is summed as integers, so that no order of addition can change a cut. */
#define MASS_UNIT 0x1p40f

/* Philox4x32-10 (Salmon et al., 2011). One block serves four neighbouring tokens. */
static void random_block(uint32_t out[4], uint64_t seed, uint32_t block, uint32_t position) {
    uint32_t a = block, b = position, c = 0, d = 0;
    uint32_t low_key = (uint32_t)seed, high_key = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++) {
        uint64_t first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
        a = (uint32_t)(second >> 32) ^ b ^ low_key;
        b = (uint32_t)second;
        c = (uint32_t)(first >> 32) ^ d ^ high_key;
        d = (uint32_t)first;
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
}

static float gumbel(uint32_t bits) {
    return (float)-log(-log1p(-(bits + 0.5) * 0x1p-32));
}

/* At least gumbel(bits), without a logarithm: most tokens lose even with this. */
static float gumbel_bound(uint32_t bits) { return (__builtin_clz(bits | 1) + 2) * LN_2 + 0.01f; }

/* Maps floats to integers in the same order. */
static uint32_t sort_key(float value) {
    uint32_t bits;
    value += 0.f; /* -0 becomes 0. */
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct row {
    const float *logits;
    int64_t vocab;
    float peak, temperature;
    uint32_t floor; /* Tokens whose key is below this are cut. */
};

static uint64_t mass(const struct row *row, float logit) {
    float exponent = (logit - row->peak) / row->temperature;
    return exponent > -28.f ? (uint64_t)(int64_t)(expf(exponent) * MASS_UNIT) : 0;
}

/* The highest key at which the uncut tokens, taken from the top, number `top_k`; or, when `top_k`
 * is zero, hold `top_p` of their mass. Found a byte at a time from histograms. */
static uint32_t find_floor(const struct row *row, uint64_t top_k, double top_p) {
    uint64_t goal = top_k;
    uint32_t prefix = 0, prefix_mask = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint64_t histogram[256] = {0}, total = 0;
        for (int64_t token = 0; token < row->vocab; token++) {
            uint32_t key = sort_key(row->logits[token]);
            if ((key & prefix_mask) != prefix || key < row->floor) continue;
            uint64_t weight = top_k ? 1 : mass(row, row->logits[token]);
            histogram[key >> shift & 255] += weight;
            total += weight;
        }
        if (!top_k && shift == 24) goal = (uint64_t)ceil(top_p * (double)total);
        uint32_t digit = 255;
        for (; digit > 0 && histogram[digit] < goal; digit--) goal -= histogram[digit];
        prefix |= digit << shift;
        prefix_mask |= 255u << shift;
    }
    return prefix > row->floor ? prefix : row->floor;
}

struct top_job {
    int64_t *token_ids;
    float *scores;
    int64_t count, vocab;
    const float *logits;
    const struct sampling *sampling;
};

/* Tokens arrive in rising order and must be strictly better, so ties go to the lowest id. */
static inline void offer(int64_t *token_ids, float *scores, int64_t count, int64_t token,
                         float score) {
    if (!(score > scores[count - 1])) return;
    int64_t place = count - 1;
    for (; place > 0 && score > scores[place - 1]; place--)
        token_ids[place] = token_ids[place - 1], scores[place] = scores[place - 1];
    token_ids[place] = token, scores[place] = score;
}

static void top_tokens_row(void *context, int64_t index) {
    const struct top_job *job = context;
    const struct sampling *sampling = job->sampling;
    int64_t count = job->count, *token_ids = job->token_ids + index * count;
    float *scores = job->scores + index * count;
    for (int64_t i = 0; i < count; i++) token_ids[i] = 0, scores[i] = -INFINITY;

    struct row row = {job->logits + index * job->vocab, job->vocab, -INFINITY,
                      (float)sampling->temperatures[index], 0};
    if (row.temperature == 0) {
        for (int64_t token = 0; token < row.vocab; token++)
            offer(token_ids, scores, count, token, row.logits[token]);
        return;
    }

    for (int64_t token = 0; token < row.vocab; token++)
        if (row.logits[token] > row.peak) row.peak = row.logits[token];
    int64_t top_k = sampling->top_ks[index];
    if (top_k > 0 && top_k < row.vocab) row.floor = find_floor(&row, top_k, 0);
    if (sampling->top_ps[index] < 1) row.floor = find_floor(&row, 0, sampling->top_ps[index]);

    uint32_t bits[4];
    for (int64_t token = 0, block = -1; token < row.vocab; token++) {
        float logit = row.logits[token];
        if (sort_key(logit) < row.floor) continue;
        if (block != token / 4)
            random_block(bits, sampling->seeds[index], block = token / 4, sampling->positions[index]);
        if (logit + row.temperature * gumbel_bound(bits[token % 4]) > scores[count - 1])
            offer(token_ids, scores, count, token, logit + row.temperature * gumbel(bits[token % 4]));
    }
}

void top_tokens(int64_t *token_ids, float *scores, int64_t count, const float *logits, int64_t rows,
                int64_t vocab, const struct sampling *sampling) {
    struct top_job job = {token_ids, scores, count, vocab, logits, sampling};
    run_tasks(top_tokens_row, &job, rows, 1);
}
