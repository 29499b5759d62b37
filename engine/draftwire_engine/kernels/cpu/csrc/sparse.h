/* Sparse attention: an indexer chooses each row's tokens, and the row attends to those alone.
 *
 * A row's visible entries lie in position order, so a tie that goes to the lowest entry goes to
 * the earliest position.
 */
#include "attention.h"
#include "rowwise.h"

#define NO_SLOT (-1)
#define SCORED_ENTRIES (8 * PAGE_TOKENS) /* One task scores this many. */
#define GATHERED_ROWS 8
#define F16_NAN_BYTE 0xff

struct layer_norm_job {
    float *x;
    const float *weight, *bias;
    int64_t width;
    float epsilon;
};

TARGET static void layer_norm_row(void *context, int64_t row) {
    const struct layer_norm_job job = *(struct layer_norm_job *)context;
    float *x = job.x + row * job.width, sum = 0;
    for (int64_t i = 0; i < job.width; i++) sum += x[i];
    for (int64_t i = 0; i < job.width; i++) x[i] -= sum / job.width;
    add_norm_row(&(struct norm_job){x, x, NULL, job.weight, job.width, job.epsilon}, 0);
    for (int64_t i = 0; i < job.width; i++) x[i] += job.bias[i];
}

TARGET static void layer_norm(float *x, const float *weight, const float *bias, int64_t rows,
                              int64_t width, float epsilon) {
    struct layer_norm_job job = {x, weight, bias, width, epsilon};
    run_tasks(layer_norm_row, &job, rows, MIN_TASK_FLOATS / width);
}

/* The scores of one row. */
struct index_job {
    float *scores;
    const float *queries, *weights; /* [heads][HEAD_STRIDE] and [heads] */
    int64_t heads, end;
    struct head_pages at;
};

/* An entry's score is one chain over the heads, in order. */
TARGET static void score_entries(void *context, int64_t task) {
    const struct index_job job = *(struct index_job *)context;
    int64_t first = task * SCORED_ENTRIES, count = min64(job.end - first, SCORED_ENTRIES);
    struct head_pages at = {job.at.cache, job.at.pages + first / PAGE_TOKENS, 0};
    float products[TILE_ROWS][SCORED_ENTRIES], *scores = job.scores + first;
    memset(scores, 0, count * sizeof(float));
    for (int64_t head = 0; head < job.heads; head += TILE_ROWS) {
        int heads = (int)min64(job.heads - head, TILE_ROWS);
        score_latents(heads, (float *)products, SCORED_ENTRIES, job.queries + head * HEAD_STRIDE, at, 0, count);
        for (int each = 0; each < heads; each++)
            for (int64_t i = 0; i < count; i++) {
                float product = products[each][i];
                float rectified = (product > 0 ? product : 0) + NAN_UNLESS_FINITE(product);
                scores[i] += job.weights[head + each] * rectified;
            }
    }
}

/* Returns an integer that compares as the score does. Both zeros give the same one. */
INLINE uint32_t ordered(float score) {
    uint32_t magnitude;
    memcpy(&magnitude, &(float){fabsf(score)}, sizeof magnitude);
    return score < 0 ? (1u << 31) - magnitude : (1u << 31) + magnitude;
}

/* Finds the `*room`-th highest score, by radix selection. It leaves in `*room` how many of that
 * score's equals are among the best. */
TARGET static uint32_t find_cut(const float *scores, int64_t count, int64_t *room) {
    uint64_t cut = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int64_t bins[256] = {0}, digit = 255;
        for (int64_t i = 0; i < count; i++) {
            uint64_t leading = ordered(scores[i]) >> shift;
            bins[leading & 255] += leading >> 8 == cut;
        }
        for (; bins[digit] < *room; digit--) *room -= bins[digit];
        cut = cut << 8 | digit;
    }
    return (uint32_t)cut;
}

/* It keeps no slot if a visible score is not finite. */
TARGET static void keep_best(int32_t *slots, int64_t top_k, float *scores, struct view view,
                             struct head_pages at) {
    int64_t count = view.start, nodes[64];
    for (uint64_t rest = view.ancestors; rest; rest &= rest - 1, count++) {
        nodes[count - view.start] = view.start + __builtin_ctzll(rest);
        scores[count] = scores[nodes[count - view.start]];
    }
    for (int64_t i = 0; i < top_k; i++) slots[i] = NO_SLOT;
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(scores[i])) return;
    int64_t room = min64(top_k, count);
    uint32_t cut = find_cut(scores, count, &room);
    for (int64_t i = 0; i < count; i++) {
        uint32_t score = ordered(scores[i]);
        int64_t entry = i < view.start ? i : nodes[i - view.start];
        if (score > cut || (score == cut && room-- > 0))
            *slots++ = (int32_t)(page_block(at, entry) + entry % PAGE_TOKENS);
    }
}

TARGET static bool select_tokens(int32_t *slots, int64_t top_k, const float *queries, const float *weights,
                                 int64_t heads, const struct batch *batch, const struct layer_cache *cache) {
    for (int64_t row = 0; row < batch->rows; row++) {
        struct view view = {0, batch->tree_starts[row], (uint64_t)batch->ancestors[row]};
        struct head_pages at = {cache, batch->pages + batch->page_starts[row], 0};
        int64_t end = view_end(view), dim = cache->head_dim;
        float *spaced = malloc((heads * HEAD_STRIDE + end) * sizeof(float));
        if (!spaced) return false;
        for (int64_t head = 0; head < heads; head++)
            memcpy(spaced + head * HEAD_STRIDE, queries + (row * heads + head) * dim, dim * sizeof(float));
        struct index_job job = {spaced + heads * HEAD_STRIDE, spaced, weights + row * heads, heads, end, at};
        run_tasks(score_entries, &job, ceil_div(end, SCORED_ENTRIES), 1);
        keep_best(slots + row * top_k, top_k, job.scores, view, at);
        free(spaced);
    }
    return true;
}

struct gather_job {
    const struct layer_cache *from, *to;
    const int32_t *slots;
    int64_t top_k, row_pages;
};

/* Fills one page of the copy. Places with no slot get NaN, which only a row with none at all sees. */
TARGET static void gather_page(void *context, int64_t page) {
    const struct gather_job job = *(struct gather_job *)context;
    int64_t width = job.from->head_dim, first = page % job.row_pages * PAGE_TOKENS;
    const int32_t *slots = job.slots + page / job.row_pages * job.top_k;
    uint16_t *entry = job.to->keys + page * PAGE_TOKENS * width;
    if (first && slots[first] == NO_SLOT) return;
    for (int64_t i = first; i < first + PAGE_TOKENS; i++, entry += width)
        if (i < job.top_k && slots[i] != NO_SLOT)
            memcpy(entry, job.from->keys + slots[i] * width, width * sizeof *entry);
        else
            memset(entry, F16_NAN_BYTE, width * sizeof *entry);
}

/* Copies a few rows' entries together, and runs each row as a plain step over its own copy. */
TARGET static bool attend_selected(float *out, const float *queries, int64_t rows, int64_t heads,
                                   const int32_t *slots, int64_t top_k, const struct layer_cache *cache,
                                   float scale) {
    int64_t row_pages = ceil_div(top_k, PAGE_TOKENS), page_count = min64(rows, GATHERED_ROWS) * row_pages;
    int64_t page_bytes = PAGE_TOKENS * cache->head_dim * sizeof *cache->keys;
    int64_t *pages = malloc(page_count * (sizeof *pages + page_bytes));
    if (!pages) return false;
    for (int64_t page = 0; page < page_count; page++) pages[page] = page;
    struct layer_cache copy = *cache;
    copy.keys = copy.values = (uint16_t *)(pages + page_count);

    int64_t lasts[GATHERED_ROWS], ones[GATHERED_ROWS], page_starts[GATHERED_ROWS], row_starts[GATHERED_ROWS];
    struct batch steps = {.positions = lasts, .tree_starts = lasts, .ancestors = ones, .page_starts = page_starts,
                          .row_starts = row_starts, .row_counts = ones, .pages = pages};
    bool done = true;
    for (int64_t first = 0; done && first < rows; first += GATHERED_ROWS) {
        struct gather_job job = {cache, &copy, slots + first * top_k, top_k, row_pages};
        steps.rows = steps.segments = min64(rows - first, GATHERED_ROWS);
        for (int64_t row = 0; row < steps.rows; row++) {
            ones[row] = 1, page_starts[row] = row * row_pages, row_starts[row] = row, lasts[row] = top_k - 1;
            while (lasts[row] && job.slots[row * top_k + lasts[row]] == NO_SLOT) lasts[row]--;
        }
        run_tasks(gather_page, &job, steps.rows * row_pages, 1);
        done = attend(out + first * heads * cache->value_dim, queries + first * heads * cache->head_dim, heads,
                      &steps, &copy, (struct softmax){.scale = scale});
    }
    free(pages);
    return done;
}
