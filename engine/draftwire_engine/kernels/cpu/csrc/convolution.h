/* What a gated delta net or Mamba-2 does to each row before its recurrence: the short convolution
 * over the row's last ancestors, a delta net's norms of queries and keys, and the betas and decays. */
#include "rowwise.h"

#define L2_EPSILON 1e-6f

typedef uint16_t halves __attribute__((vector_size(LANES * 2)));

struct delta_job {
    float *out;       /* [rows][value_width] */
    float *projected; /* [rows][queries, keys, values, gates, b, a]. The betas follow the gates later. */
    float *decays;    /* [rows][value_heads] */
    uint16_t *inputs; /* [rows][channels] of the convolution, rounded as the cache holds them */
    const struct delta_net *net;
    const struct batch *batch;
    const struct delta_pages *cache;
};

INLINE int64_t key_width(const struct delta_pages *cache) { return cache->key_heads * cache->key_dim; }
INLINE int64_t value_width(const struct delta_pages *cache) { return cache->value_heads * cache->value_dim; }
INLINE int64_t channels(const struct delta_pages *cache) { return 2 * key_width(cache) + value_width(cache); }

INLINE bool is_mamba(const struct delta_job *job) { return job->net->skips; }

/* Mamba-2 has no b. */
INLINE int64_t b_width(const struct delta_job *job) { return is_mamba(job) ? 0 : job->cache->value_heads; }

INLINE float *projected_row(const struct delta_job *job, int64_t row) {
    const struct delta_pages *cache = job->cache;
    return job->projected + row * (channels(cache) + value_width(cache) + b_width(job) + cache->value_heads);
}

INLINE float *row_betas(const struct delta_job *job, int64_t row) {
    return projected_row(job, row) + channels(job->cache) + value_width(job->cache);
}

INLINE uint16_t *slot_inputs(const struct delta_pages *cache, int64_t slot) {
    return cache->entries + slot * (channels(cache) + key_width(cache) + value_width(cache));
}

INLINE uint16_t *slot_keys(const struct delta_pages *cache, int64_t slot) {
    return slot_inputs(cache, slot) + channels(cache);
}

INLINE uint16_t *slot_values(const struct delta_pages *cache, int64_t slot) {
    return slot_keys(cache, slot) + key_width(cache);
}

INLINE int64_t slot_of_entry(const struct batch *batch, int64_t row, int64_t entry) {
    return batch->pages[batch->page_starts[row] + entry / PAGE_TOKENS] * PAGE_TOKENS + entry % PAGE_TOKENS;
}

INLINE int last_node(uint64_t mask) { return 63 - __builtin_clzll(mask); }

/* Rounds to the nearest f16, or to NaN past its range, and stores the result unless `out` is NULL.
 * Only the row's descendants read it, so the NaN harms no other row. */
INLINE floats keep_f16(uint16_t *out, floats x) {
    floats size = larger(x, -x);
    words bits = (words)size & 0x7fffffff, is_subnormal = (words)(size < 0x1p-14f);
    words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    words subnormal = (words)(size + 0.5f) & 0x7ff; /* The sum's last bit is worth 2^-24. */
    words sign = (words)x >> 16 & 0x8000;
    words finite = sign | (is_subnormal & subnormal) | (~is_subnormal & normal);
    halves rounded = __builtin_convertvector(finite | ~(words)(size <= F16_MAX), halves);
    if (out) memcpy(out, &rounded, sizeof rounded);
    return WIDEN_F16(&rounded);
}

/* ln(1 + e^x). With e = exp(-|x|), ln(1 + e) is 2 atanh(z) for z = e / (2 + e), at most 1/3. */
INLINE floats softplus(floats x) {
    floats e = exp_nonpositive(-larger(x, -x)), z = e / (2.f + e), series = {0};
    for (int n = 15; n > 0; n -= 2) series = MULTIPLY_ADD(series, z * z, SPLAT(2.f / n));
    return MULTIPLY_ADD(series, z, larger(x, SPLAT(0.f)));
}

TARGET static void keep_inputs(void *context, int64_t row) {
    const struct delta_job *job = context;
    int64_t width = channels(job->cache), slot = job->batch->slots[row];
    uint16_t *inputs = job->inputs + row * width;
    const float *x = projected_row(job, row);
    for (int64_t i = 0; i < width; i += LANES) keep_f16(inputs + i, load(x + i));
    if (slot >= 0) memcpy(slot_inputs(job->cache, slot), inputs, width * sizeof *inputs);
}

/* Finds the inputs of the row and of its last ancestors, latest first, and returns their number.
 * Those of this pass come from its rows, since a prompt's pages need not all exist. */
INLINE int find_taps(const uint16_t **taps, const struct delta_job *job, int64_t row) {
    const struct batch *batch = job->batch;
    uint64_t rest = batch->ancestors[row];
    int64_t start = batch->tree_starts[row], own = start + last_node(rest), entry = own;
    int count = 0;
    for (; count < job->net->taps && entry >= 0; count++) {
        int64_t source = row - (own - entry);
        bool is_here = source >= 0 && batch->page_starts[source] == batch->page_starts[row];
        taps[count] = is_here ? job->inputs + source * channels(job->cache)
                              : slot_inputs(job->cache, slot_of_entry(batch, row, entry));
        if (rest) rest ^= 1ull << last_node(rest);
        entry = rest ? start + last_node(rest) : entry - 1;
    }
    return count;
}

INLINE float inverse_length(const float *x, int64_t dim) {
    floats squares = {0};
    for (int64_t i = 0; i < dim; i += LANES) squares = MULTIPLY_ADD(load(x + i), load(x + i), squares);
    return inverse_root(sum_lanes(squares) + L2_EPSILON);
}

INLINE void finish_gates(const struct delta_job *job, int64_t row) {
    int64_t heads = job->cache->value_heads, slot = job->batch->slots[row];
    float *betas = row_betas(job, row), *a = betas + b_width(job), *decays = job->decays + row * heads;
    for (int64_t i = 0, left = heads; left > 0; i += LANES, left -= LANES) {
        floats step = softplus(load_up_to(a + i, left) + load_up_to(job->net->step_biases + i, left));
        store_up_to(decays + i, exp_nonpositive(-load_up_to(job->net->decay_rates + i, left) * step), left);
        store_up_to(betas + i, is_mamba(job) ? step : sigmoid(load_up_to(betas + i, left)), left);
    }
    if (slot >= 0) memcpy(job->cache->decays + slot * heads, decays, heads * sizeof *decays);
}

TARGET static void convolve_row(void *context, int64_t row) {
    const struct delta_job *job = context;
    const struct delta_pages *cache = job->cache;
    int64_t width = channels(cache), dim = cache->key_dim, slot = job->batch->slots[row];
    finish_gates(job, row);
    if (slot < 0 && job->batch->ancestors[row] != 1) return; /* The row is a drafter's padding. */
    const uint16_t *taps[MAX_TAPS];
    int count = find_taps(taps, job, row);
    const float *latest = job->net->convolution + (job->net->taps - 1) * width;
    float *x = projected_row(job, row);
    for (int64_t i = 0; i < width; i += LANES) {
        floats sum = is_mamba(job) ? load(job->net->convolution_bias + i) : (floats){0};
        for (int tap = 0; tap < count; tap++)
            sum = MULTIPLY_ADD(WIDEN_F16(taps[tap] + i), load(latest - tap * width + i), sum);
        store(x + i, sum * sigmoid(sum));
    }
    for (int64_t at = 0; at < key_width(cache); at += dim) {
        float *query = x + at, *key = query + key_width(cache);
        float query_scale = is_mamba(job) ? 1 : inverse_length(query, dim) / sqrtf(dim);
        float key_scale = is_mamba(job) ? 1 : inverse_length(key, dim);
        for (int64_t i = 0; i < dim; i += LANES) {
            uint16_t *kept = slot < 0 ? NULL : slot_keys(cache, slot) + at + i;
            store(query + i, load(query + i) * query_scale);
            store(key + i, keep_f16(kept, load(key + i) * key_scale));
        }
    }
}
