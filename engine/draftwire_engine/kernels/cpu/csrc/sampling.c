/* Picks tokens: truncates, adds the shared noise and keeps the best scores.
 * reference/sampling.py states the rule. */
#include <math.h>

#include "truncation.h"

#define LN_2 0.6931472f
#define NOISE_TOKENS 128 /* Noise is made for this many neighbouring tokens at once. */

/* Integers give the same bits on any instruction set, so the loader may choose one. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

/* Philox4x32-10 (Salmon et al., 2011). One block serves four neighbouring tokens. The blocks take
 * each round together, so that the compiler can vectorize it. Returns the lowest of `out`. */
WIDEST_VECTORS static uint32_t random_bits(uint32_t out[NOISE_TOKENS], uint64_t seed, uint32_t first_token,
                                           uint32_t position) {
    enum { BLOCKS = NOISE_TOKENS / 4 };
    uint32_t a[BLOCKS], b[BLOCKS], c[BLOCKS] = {0}, d[BLOCKS] = {0};
    for (int i = 0; i < BLOCKS; i++) a[i] = first_token / 4 + i, b[i] = position;
    uint32_t low_key = (uint32_t)seed, high_key = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++) {
        for (int i = 0; i < BLOCKS; i++) {
            uint64_t first = (uint64_t)0xD2511F53u * a[i], second = (uint64_t)0xCD9E8D57u * c[i];
            a[i] = (uint32_t)(second >> 32) ^ b[i] ^ low_key;
            b[i] = (uint32_t)second;
            c[i] = (uint32_t)(first >> 32) ^ d[i] ^ high_key;
            d[i] = (uint32_t)first;
        }
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
    for (int i = 0; i < BLOCKS; i++)
        out[4 * i] = a[i], out[4 * i + 1] = b[i], out[4 * i + 2] = c[i], out[4 * i + 3] = d[i];
    uint32_t lowest = UINT32_MAX;
    for (int i = 0; i < NOISE_TOKENS; i++) lowest = out[i] < lowest ? out[i] : lowest;
    return lowest;
}

static float gumbel(uint32_t bits) {
    return (float)-log(-log1p(-(bits + 0.5) * 0x1p-32));
}

/* At least gumbel(bits), without a logarithm: most tokens lose even with this. */
static float gumbel_bound(uint32_t bits) { return (__builtin_clz(bits | 1) + 2) * LN_2 + 0.01f; }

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

    const float *logits = job->logits + index * job->vocab;
    struct row row = {logits, job->vocab};
    if ((float)sampling->temperatures[index] != 0) row = truncated_row(logits, job->vocab, sampling, index);
    const float *to_beat = scores + count - 1, temperature = row.temperature;
    for (int64_t first = 0; first < row.vocab; first += NOISE_TOKENS) {
        /* Most runs of tokens lose even with their best logit and their best noise. */
        int64_t end = min64(first + NOISE_TOKENS, row.vocab);
        float peak = highest(logits + first, end - first);
        if (peak + temperature * gumbel_bound(0) <= *to_beat || sort_key(peak) < row.floor) continue;
        if (temperature == 0) {
            for (int64_t token = first; token < end; token++)
                offer(token_ids, scores, count, token, logits[token]);
            continue;
        }
        uint32_t noise[NOISE_TOKENS];
        uint32_t lowest = random_bits(noise, sampling->seeds[index], first, sampling->positions[index]);
        if (peak + temperature * gumbel_bound(lowest) <= *to_beat) continue;
        for (int64_t token = first; token < end; token++) {
            float logit = logits[token];
            uint32_t bits = noise[token - first];
            if (logit + temperature * gumbel_bound(bits) > *to_beat && sort_key(logit) >= row.floor)
                offer(token_ids, scores, count, token, logit + temperature * gumbel(bits));
        }
    }
}

void top_tokens(int64_t *token_ids, float *scores, int64_t count, const float *logits, int64_t rows,
                int64_t vocab, const struct sampling *sampling) {
    struct top_job job = {token_ids, scores, count, vocab, logits, sampling};
    run_tasks(top_tokens_row, &job, rows, 1);
}

struct normalizer_job {
    float *out;
    const float *logits;
    int64_t vocab;
};

static void normalizer_row(void *context, int64_t index) {
    const struct normalizer_job *job = context;
    struct row row = whole_row(job->logits + index * job->vocab, job->vocab, 1);
    job->out[index] = (float)(row.peak + log((double)kept_mass(&row) / MASS_UNIT));
}

void log_normalizers(float *out, const float *logits, int64_t rows, int64_t vocab) {
    struct normalizer_job job = {out, logits, vocab};
    run_tasks(normalizer_row, &job, rows, 1);
}
