/* Paged tree attention.
 *
 * A tile of queries reads each page once. A score is a chain over the head's dimensions, so it is
 * the same in any lane. Each query then moves its ancestors' scores into position order, and sums
 * its softmax and its values in that order: exactly as if its path had been decoded step by step.
 * Positions before its window get a weight of zero, so a tile may skip them or not.
 */
#ifndef DRAFTWIRE_ATTENTION_H
#define DRAFTWIRE_ATTENTION_H

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "tile.h"

#define HEAD_STRIDE (MAX_HEAD_DIM + MAX_ROPE_DIM + ROW_GAP)

struct attention_job {
    float *out;
    const float *queries; /* [rows][query_heads][head_dim]. In `out` a head has value_dim. */
    int64_t query_heads, tiles_per_head;
    struct softmax softmax;
    const struct batch *batch;
    const struct layer_cache *cache;
    atomic_bool out_of_memory;
};

/* One KV head of one sequence. */
struct head_pages {
    const struct layer_cache *cache;
    const int64_t *pages;
    int64_t head;
};

/* A query sees cache entries [0, start), and start + i for each bit i of `ancestors`, but of
 * those only the ones from position `oldest` on. */
struct view {
    int64_t oldest, start;
    uint64_t ancestors;
};

INLINE int64_t view_end(struct view view) { return view.start + 64 - __builtin_clzll(view.ancestors); }

/* Counts the leading positions that are stored at their own index. */
INLINE int64_t in_place_count(struct view view) {
    return view.start + __builtin_ctzll(~view.ancestors);
}

INLINE int64_t page_block(struct head_pages at, int64_t entry) {
    return (at.pages[entry / PAGE_TOKENS] * at.cache->heads + at.head) * PAGE_TOKENS;
}

INLINE const char *page_keys(struct head_pages at, int64_t entry) {
    return (const char *)(at.cache->keys + page_block(at, entry) * at.cache->head_dim);
}

INLINE const char *entry_value(struct head_pages at, int64_t entry) {
    int64_t token = page_block(at, entry) + entry % PAGE_TOKENS;
    return (const char *)(at.cache->values + token * at.cache->value_stride);
}

/* Fills scores[query][entry] for the entries from `first` to `end`, rounded up to a panel. */
TARGET static void score(int count, float *scores, int64_t stride, const float *queries,
                         struct head_pages at, int64_t first, int64_t end) {
    struct tile tile = {
        .out_stride = stride,
        .x = queries,
        .x_stride = HEAD_STRIDE,
        .panel_stride = PAGE_TOKENS * 2,
        .depth = at.cache->head_dim,
        .prefetch_stride = PANEL * 2,
    };
    for (int64_t entry = first; entry < end; entry += PANEL) {
        int64_t token = entry % PAGE_TOKENS, next_page = entry - token + PAGE_TOKENS;
        tile.out = scores + entry;
        tile.panel = page_keys(at, entry) + token * 2;
        tile.prefetch = next_page < end ? page_keys(at, next_page) : entry_value(at, first);
        tile.prefetch += token * tile.depth * 2;
        multiply(count, F16, &tile);
    }
}

/* Multiplies `rows` queries by two neighbouring latent entries. A score is a chain in each lane,
 * and then a fixed tree over the lanes. */
INLINE void score_two_entries(const int rows, float *scores, int64_t stride, const float *queries,
                              const char *entry, int64_t dim, const char *prefetch) {
    floats left_sums[TILE_ROWS], right_sums[TILE_ROWS];
    EACH_ROW left_sums[row] = right_sums[row] = (floats){0};
    for (int64_t i = 0; i < dim; i += LANES) {
        __builtin_prefetch(prefetch + i * 4, 0, 2);
        floats left = WIDEN_F16(entry + i * 2), right = WIDEN_F16(entry + (dim + i) * 2);
        EACH_ROW {
            floats query = load(queries + row * HEAD_STRIDE + i);
            left_sums[row] = MULTIPLY_ADD(query, left, left_sums[row]);
            right_sums[row] = MULTIPLY_ADD(query, right, right_sums[row]);
        }
    }
    EACH_ROW {
        EACH_DISTANCE {
            left_sums[row] += (floats)swap_lanes((words)left_sums[row], distance);
            right_sums[row] += (floats)swap_lanes((words)right_sums[row], distance);
        }
        scores[row * stride] = left_sums[row][0], scores[row * stride + 1] = right_sums[row][0];
    }
}

/* Scores a latent cache. Its keys are also its values, so they lie token by token. */
TARGET static void score_latents(int count, float *scores, int64_t stride, const float *queries,
                                 struct head_pages at, int64_t first, int64_t end) {
    for (int64_t entry = first; entry < end; entry += 2) {
        const char *keys = entry_value(at, entry), *later = entry_value(at, min64(entry + 8, end - 1));
        WITH_FIXED_ROWS(count, score_two_entries, scores + entry, stride, queries, keys,
                        at.cache->head_dim, later);
    }
}

/* Turns one query's scores into unnormalized weights in position order. Returns their sum,
 * with the weight of the `sink`, which is -inf for none. */
TARGET static float weigh(float *scores, struct view view, int64_t first, float sink) {
    int64_t length = view.start;
    for (uint64_t rest = view.ancestors; rest; rest &= rest - 1)
        scores[length++] = scores[view.start + __builtin_ctzll(rest)];
    while (length % LANES) scores[length++] = -INFINITY;
    for (int64_t i = first; i < view.oldest; i++) scores[i] = -INFINITY;

    floats peaks = load(scores + first), sums = {0};
    for (int64_t i = first + LANES; i < length; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = largest_lane(larger(peaks, SPLAT(sink)));
    for (int64_t i = first; i < length; i += LANES) {
        floats weights = exp_nonpositive(load(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    return sum_lanes(sums) + exp_nonpositive(SPLAT(sink - peak))[0];
}

/* Adds weights[query][i] times the value of entry `first + i`, for each entry below `end`. */
TARGET static void add_values(int count, float *sums, const float *weights, int64_t stride,
                              struct head_pages at, int64_t first, int64_t end) {
    struct tile tile = {
        .out_stride = HEAD_STRIDE,
        .resume = true,
        .x = weights,
        .x_stride = stride,
        .panel_stride = at.cache->value_stride * 2,
        .prefetch_stride = PANEL * 2,
    };
    for (int64_t entry = first; entry < end; entry += tile.depth, tile.x += tile.depth) {
        tile.depth = min64(PAGE_TOKENS - entry % PAGE_TOKENS, end - entry);
        const char *values = entry_value(at, entry);
        const char *next_page = entry_value(at, min64(entry + tile.depth, end - 1));
        for (int64_t dim = 0; dim < at.cache->value_dim; dim += PANEL) {
            tile.out = sums + dim;
            tile.panel = values + dim * 2;
            tile.prefetch = next_page + dim * PAGE_TOKENS * 2;
            multiply(count, F16, &tile);
        }
    }
}

/* Adds one query's values from position `from` on, where the tile's queries' paths diverge. */
TARGET static void add_own_values(float *sums, const float *weights, struct head_pages at,
                                  struct view view, int64_t from) {
    int64_t position = in_place_count(view);
    add_values(1, sums, weights + from, 0, at, from, position);
    for (uint64_t rest = view.ancestors & (view.ancestors + 1); rest; rest &= rest - 1) {
        int64_t entry = view.start + __builtin_ctzll(rest);
        add_values(1, sums, weights + position++, 0, at, entry, entry + 1);
    }
}

INLINE int64_t segment_tiles(const struct attention_job *job, int64_t segment) {
    int64_t group = job->query_heads / job->cache->heads;
    return ceil_div(job->batch->row_counts[segment] * group, TILE_ROWS);
}

/* A task takes up to TILE_ROWS of the (row, query head) pairs that share a segment and a KV
 * head. */
TARGET static void attend_tile(void *context, int64_t task) {
    struct attention_job *job = context;
    const struct batch *batch = job->batch;
    int64_t dim = job->cache->head_dim, group = job->query_heads / job->cache->heads;
    int64_t value_dim = job->cache->value_dim, segment = 0, tile = task % job->tiles_per_head;
    while (tile >= segment_tiles(job, segment)) tile -= segment_tiles(job, segment++);
    struct head_pages at = {job->cache, batch->pages + batch->page_starts[batch->row_starts[segment]],
                            task / job->tiles_per_head};
    int64_t pairs = batch->row_counts[segment] * group, tiles = segment_tiles(job, segment);
    int64_t first_pair = tile * pairs / tiles;
    int count = (int)((tile + 1) * pairs / tiles - first_pair);

    _Alignas(floats) float queries[TILE_ROWS][HEAD_STRIDE], sums[TILE_ROWS][HEAD_STRIDE];
    float totals[TILE_ROWS], sinks[TILE_ROWS];
    struct view views[TILE_ROWS];
    int64_t heads[TILE_ROWS], end = 0, shared = INT64_MAX, first = INT64_MAX;
    const struct softmax softmax = job->softmax;
    for (int q = 0; q < count; q++) {
        int64_t pair = first_pair + q, row = batch->row_starts[segment] + pair / group;
        int64_t head = at.head * group + pair % group;
        heads[q] = row * job->query_heads + head;
        sinks[q] = softmax.sinks ? softmax.sinks[head] : -INFINITY;
        int64_t oldest = softmax.window ? max64(batch->positions[row] + 1 - softmax.window, 0) : 0;
        views[q] = (struct view){oldest, batch->tree_starts[row], (uint64_t)batch->ancestors[row]};
        first = min64(first, min64(oldest, views[q].start) / PAGE_TOKENS * PAGE_TOKENS);
        end = max64(end, view_end(views[q]));
        shared = min64(shared, in_place_count(views[q]));
        for (int64_t i = 0; i < dim; i++) queries[q][i] = job->queries[heads[q] * dim + i] * softmax.scale;
        memset(sums[q], 0, job->cache->value_stride * sizeof(float));
    }

    int64_t stride = ceil_div(end, PANEL) * PANEL + ROW_GAP;
    float *scores = aligned_alloc(sizeof(floats), count * stride * sizeof(float));
    if (!scores) {
        job->out_of_memory = true;
        return;
    }
    (value_dim < dim ? score_latents : score)(count, scores, stride, (float *)queries, at, first, end);
    for (int q = 0; q < count; q++) totals[q] = weigh(scores + q * stride, views[q], first, sinks[q]);
    add_values(count, (float *)sums, scores + first, stride, at, first, shared);
    for (int q = 0; q < count; q++) {
        add_own_values(sums[q], scores + q * stride, at, views[q], shared);
        for (int64_t i = 0; i < value_dim; i++) job->out[heads[q] * value_dim + i] = sums[q][i] / totals[q];
    }
    free(scores);
}

TARGET static bool attend(float *out, const float *queries, int64_t query_heads,
                          const struct batch *batch, const struct layer_cache *cache,
                          struct softmax softmax) {
    struct attention_job job = {out, queries, query_heads, 0, softmax, batch, cache, false};
    for (int64_t segment = 0; segment < batch->segments; segment++)
        job.tiles_per_head += segment_tiles(&job, segment);
    run_tasks(attend_tile, &job, job.tiles_per_head * cache->heads, 1);
    return !job.out_of_memory;
}

#endif
