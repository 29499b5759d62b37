/* A row of logits, and the cut that min-p, top-k and top-p make in it. */
#include <math.h>
#include <string.h>

#include "kernels.h"

/* Probability is summed as integers, so that no order of addition can change a cut. */
#define MASS_UNIT 0x1p40f
#define LEAST_EXPONENT -28.f /* Below this, a token has less than one unit. */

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

/* It ignores NaN. Compilers vectorize a maximum of floats only under fast-math. */
static inline float highest(const float *values, int64_t count) {
    typedef float floats __attribute__((vector_size(16)));
    typedef int32_t masks __attribute__((vector_size(16)));
    enum { CHAINS = 4, STEP = CHAINS * 4 };
    floats best[CHAINS];
    for (int i = 0; i < CHAINS; i++) best[i] = (floats){0} - INFINITY;
    for (; count >= STEP; count -= STEP)
        for (int i = 0; i < CHAINS; i++, values += 4) {
            floats next;
            memcpy(&next, values, sizeof next);
            masks is_higher = next > best[i];
            best[i] = (floats)(((masks)next & is_higher) | ((masks)best[i] & ~is_higher));
        }
    float peak = -INFINITY;
    for (int i = 0; i < STEP; i++) peak = best[i / 4][i % 4] > peak ? best[i / 4][i % 4] : peak;
    for (int64_t i = 0; i < count; i++) peak = values[i] > peak ? values[i] : peak;
    return peak;
}

static float exponent_of(const struct row *row, float logit) { return (logit - row->peak) / row->temperature; }

static uint64_t units(float exponent) { return (uint64_t)(int64_t)(expf(exponent) * MASS_UNIT); }

static uint64_t mass(const struct row *row, float logit) {
    float exponent = exponent_of(row, logit);
    return exponent > LEAST_EXPONENT ? units(exponent) : 0;
}

/* Finds the highest key at which the uncut tokens, taken from the top, number `top_k` or, if that
 * is zero, hold `top_p` of their mass. It settles a byte at a time, from histograms. */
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

/* Many logits lie near the least exponent, where a branch would often be mispredicted. So the
 * tokens that have mass are first gathered without one. */
static inline uint64_t kept_mass(const struct row *row) {
    enum { CHUNK = 512 };
    uint64_t total = 0;
    for (int64_t first = 0; first < row->vocab; first += CHUNK) {
        float exponents[CHUNK];
        int64_t count = 0;
        for (int64_t token = first; token < min64(first + CHUNK, row->vocab); token++) {
            float logit = row->logits[token], exponent = exponents[count] = exponent_of(row, logit);
            count += (exponent > LEAST_EXPONENT) & (sort_key(logit) >= row->floor);
        }
        for (int64_t i = 0; i < count; i++) total += units(exponents[i]);
    }
    return total;
}

static inline struct row whole_row(const float *logits, int64_t vocab, float temperature) {
    return (struct row){logits, vocab, highest(logits, vocab), temperature, 0};
}

static struct row truncated_row(const float *logits, int64_t vocab, const struct sampling *sampling,
                                int64_t index) {
    struct row row = whole_row(logits, vocab, (float)sampling->temperatures[index]);
    if (isfinite(sampling->gaps[index]))
        row.floor = sort_key(row.peak - (float)sampling->gaps[index]);
    int64_t top_k = sampling->top_ks[index];
    if (top_k > 0 && top_k < vocab) row.floor = find_floor(&row, top_k, 0);
    if (sampling->top_ps[index] < 1) row.floor = find_floor(&row, 0, sampling->top_ps[index]);
    return row;
}
