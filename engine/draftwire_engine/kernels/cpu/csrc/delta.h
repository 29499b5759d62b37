/* The gated delta rule and Mamba-2's, which kv_layouts/delta_net.py describes.
 *
 * `advance` is the only arithmetic that changes a state, for a new token and for a replayed one,
 * and it takes k and u as the cache rounds them. So a state's bits depend on the tokens alone.
 * A state's columns are independent. They are stored in strips, [key_dim][PANEL] each, and a strip
 * stays in the L1 cache while all of a segment's rows use it.
 */
#include <stdlib.h>

#include "convolution.h"
#include "tile.h"

struct strip {
    const struct delta_pages *cache;
    int64_t column, key_column; /* Both count over all heads. */
    int64_t heads[2];           /* The strip's two vectors may lie in two value heads. */
};

INLINE struct strip strip_of(const struct delta_pages *cache, int64_t column) {
    int64_t head = column / cache->value_dim, key_head = head / (cache->value_heads / cache->key_heads);
    return (struct strip){cache, column, key_head * cache->key_dim, {head, (column + LANES) / cache->value_dim}};
}

/* A task takes a value head, or two if one would end within a strip. */
INLINE int64_t task_columns(const struct delta_pages *cache) {
    return cache->value_dim % PANEL ? 2 * cache->value_dim : cache->value_dim;
}

INLINE float *page_state(struct strip at, int64_t page) {
    return at.cache->states + (page * value_width(at.cache) + at.column) * at.cache->key_dim;
}

/* `decays` has the token's decay for every value head. */
INLINE void advance(float *after, const float *before, struct strip at, const float *decays,
                    const float *key, const floats value[2]) {
    floats a = SPLAT(decays[at.heads[0]]), b = SPLAT(decays[at.heads[1]]), left = value[0], right = value[1];
    int64_t dim = at.cache->key_dim;
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < dim; i++) {
        floats k = SPLAT(key[i]);
        store(after + i * PANEL, MULTIPLY_ADD(a, load(before + i * PANEL), k * left));
        store(after + i * PANEL + LANES, MULTIPLY_ADD(b, load(before + i * PANEL + LANES), k * right));
    }
}

TARGET static void replay_slot(float *after, const float *before, struct strip at, int64_t slot) {
    const struct delta_pages *cache = at.cache;
    const uint16_t *keys = slot_keys(cache, slot) + at.key_column, *values = slot_values(cache, slot) + at.column;
    float key[MAX_DELTA_DIM], *decays = cache->decays + slot * cache->value_heads;
    for (int64_t i = 0; i < cache->key_dim; i += LANES) store(key + i, WIDEN_F16(keys + i));
    advance(after, before, at, decays, key, (floats[]){WIDEN_F16(values), WIDEN_F16(values + LANES)});
}

INLINE void prefetch_bytes(const void *start, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch((const char *)start + i, 0, 2);
}

/* Computes the state after a page's first `count` tokens, of which there is at least one. */
TARGET static void replay_page(float *state, struct strip at, int64_t page, int64_t count) {
    const struct delta_pages *cache = at.cache;
    int64_t first = page * PAGE_TOKENS;
    if (at.column % task_columns(cache) == 0) /* The CPU's prefetcher misses so long a stride. */
        for (int64_t slot = first; slot < first + count; slot++) {
            prefetch_bytes(slot_keys(cache, slot) + at.key_column, cache->key_dim * 2);
            prefetch_bytes(slot_values(cache, slot) + at.column, task_columns(cache) * 2);
        }
    for (int64_t i = 0; i < count; i++) replay_slot(state, i ? state : page_state(at, page), at, first + i);
}

/* Computes key @ state and query @ state. Even and odd rows have their own chains, to hide
 * latency. */
INLINE void read_state(floats recalled[2], floats answer[2], const float *state, int64_t dim,
                       const float *key, const float *query) {
    floats by_key[4] = {{0}}, by_query[4] = {{0}};
    for (int64_t i = 0; i < dim; i += 2)
        _Pragma("GCC unroll 4") for (int j = 0; j < 4; j++) {
            floats s = load(state + i * PANEL + j * LANES);
            by_key[j] = MULTIPLY_ADD(SPLAT(key[i + j / 2]), s, by_key[j]);
            by_query[j] = MULTIPLY_ADD(SPLAT(query[i + j / 2]), s, by_query[j]);
        }
    for (int j = 0; j < 2; j++) recalled[j] = by_key[j] + by_key[2 + j], answer[j] = by_query[j] + by_query[2 + j];
}

/* Writes a row's u and its output, given the state before it. `after` may be NULL. */
TARGET static void run_row(float *after, const float *before, const struct delta_job *job,
                           struct strip at, int64_t row) {
    const struct delta_pages *cache = at.cache;
    const float *x = projected_row(job, row), *query = x + at.key_column, *key = query + key_width(cache);
    const float *values = x + 2 * key_width(cache) + at.column;
    const float *betas = row_betas(job, row), *decays = job->decays + row * cache->value_heads;
    int64_t slot = job->batch->slots[row];

    floats products = {0}, recalled[2] = {{0}}, answer[2], corrected[2];
    for (int64_t i = 0; i < cache->key_dim; i += LANES)
        products = MULTIPLY_ADD(load(query + i), load(key + i), products);
    float overlap = sum_lanes(products);
    if (is_mamba(job)) /* It never uses `recalled`, so the compiler drops those products here. */
        read_state((floats[2]){{0}}, answer, before, cache->key_dim, key, query);
    else
        read_state(recalled, answer, before, cache->key_dim, key, query);
    for (int j = 0; j < 2; j++) {
        int64_t column = at.column + j * LANES;
        uint16_t *kept = slot < 0 ? NULL : slot_values(cache, slot) + column;
        float decay = decays[at.heads[j]];
        floats value = load(values + j * LANES);
        corrected[j] = keep_f16(kept, betas[at.heads[j]] * (value - decay * recalled[j]));
        /* This equals query @ (the state after the row), so a leaf never needs that state. */
        floats out = decay * answer[j] + overlap * corrected[j];
        if (is_mamba(job)) out += job->net->skips[at.heads[j]] * value;
        store(job->out + row * value_width(cache) + column, out);
    }
    if (after) advance(after, before, at, decays, key, corrected);
}

TARGET static void run_strip(const struct delta_job *job, struct strip at, int64_t row, int64_t end) {
    const struct batch *batch = job->batch;
    _Alignas(64) float state[MAX_DELTA_DIM * PANEL], branch[MAX_DELTA_DIM * PANEL];
    int64_t bytes = at.cache->key_dim * PANEL * sizeof(float);
    /* A drafter's later passes start at a node, and their root ran before. */
    int64_t held = batch->tree_starts[row] + (batch->ancestors[row] != 1);
    if (held) {
        int64_t slot = slot_of_entry(batch, row, held - 1);
        replay_page(state, at, slot / PAGE_TOKENS, slot % PAGE_TOKENS + 1);
    } else {
        memset(state, 0, bytes);
    }

    for (; row < end && batch->ancestors[row] == 1; row++) {
        int64_t slot = batch->slots[row];
        if (slot >= 0 && slot % PAGE_TOKENS == 0) memcpy(page_state(at, slot / PAGE_TOKENS), state, bytes);
        run_row(row + 1 < end ? state : NULL, state, job, at, row);
    }

    /* `state` stays that of the root. `branch` is the state after the nodes of `walked`. */
    for (uint64_t walked = 1; row < end; row++) {
        uint64_t path = batch->ancestors[row] ^ 1ull << last_node(batch->ancestors[row]);
        if (walked & ~path) walked = 1;
        for (uint64_t rest; (rest = path ^ walked); walked |= rest & -rest) {
            int64_t slot = slot_of_entry(batch, row, batch->tree_starts[row] + __builtin_ctzll(rest));
            replay_slot(branch, walked == 1 ? state : branch, at, slot);
        }
        run_row(NULL, walked == 1 ? state : branch, job, at, row);
    }
}

/* Takes one task's columns through a segment. */
TARGET static void run_head(void *context, int64_t task) {
    const struct delta_job *job = context;
    const struct delta_pages *cache = job->cache;
    int64_t dim = task_columns(cache), segment = task * dim / value_width(cache);
    int64_t start = task * dim % value_width(cache);
    int64_t first = job->batch->row_starts[segment], end = first + job->batch->row_counts[segment];
    for (int64_t column = start; column < start + dim && first < end; column += PANEL)
        run_strip(job, strip_of(cache, column), first, end);
    for (int64_t row = first; row < end; row++) {
        float *out = job->out + row * value_width(cache) + start;
        const float *gates = projected_row(job, row) + channels(cache) + start;
        if (job->net->norm) add_norm_row(&(struct norm_job){out, out, NULL, job->net->norm, dim, job->net->epsilon}, 0);
        for (int64_t i = 0; i < dim; i += LANES)
            store(out + i, load(out + i) * load(gates + i) * sigmoid(load(gates + i)));
    }
}

TARGET static bool run_delta_net(float *out, float *projected, const struct delta_net *net,
                                 const struct batch *batch, const struct delta_pages *cache) {
    int64_t rows = max64(batch->rows, 1);
    float *decays = malloc(rows * (cache->value_heads * sizeof(float) + channels(cache) * sizeof(uint16_t)));
    if (!decays) return false;
    uint16_t *inputs = (uint16_t *)(decays + rows * cache->value_heads);
    struct delta_job job = {out, projected, decays, inputs, net, batch, cache};
    run_tasks(keep_inputs, &job, batch->rows, MIN_TASK_FLOATS / channels(cache));
    run_tasks(convolve_row, &job, batch->rows, MIN_TASK_FLOATS / channels(cache));
    run_tasks(run_head, &job, batch->segments * value_width(cache) / task_columns(cache), 1);
    free(decays);
    return true;
}

struct fold_job {
    const struct delta_pages *stack;
    int64_t pages, full, following;
};

TARGET static void fold_head(void *context, int64_t task) {
    const struct fold_job *job = context;
    int64_t dim = task_columns(job->stack), width = value_width(job->stack);
    int64_t first_page = task * dim / width * job->pages;
    for (int64_t column = 0; column < dim; column += PANEL) {
        struct strip at = strip_of(job->stack, task * dim % width + column);
        replay_page(page_state(at, first_page + job->following), at, first_page + job->full, PAGE_TOKENS);
    }
}

TARGET static void fold_page(const struct delta_pages *stack, int64_t layers, int64_t pages,
                             int64_t full, int64_t following) {
    int64_t tasks = layers * value_width(stack) / task_columns(stack);
    run_tasks(fold_head, &(struct fold_job){stack, pages, full, following}, tasks, 1);
}
