/* The scales and offsets of a quantized matrix, as in quantization/weight.py.
 *
 * A panel starts with each factor's values, [group][PANEL] in their stored type. Its codes follow.
 */
#ifndef DRAFTWIRE_FACTORS_H
#define DRAFTWIRE_FACTORS_H

#include "tile.h"

/* The depth is padded to whole runs. */
#define RUN 32

enum { SCALES = 0, OFFSETS = 2, CODES = FACTORS };

INLINE int64_t runs_of(const struct matrix *matrix) { return ceil_div(matrix->depth, RUN); }

/* Returns where a factor starts in a panel. The codes start after the last factor. */
INLINE int64_t start_of(const struct matrix *matrix, int index) {
    int64_t bytes = 0;
    for (const struct factor *each = matrix->factors; each < matrix->factors + index; each++)
        if (each->group)
            bytes += ceil_div(runs_of(matrix) * RUN, each->group) * PANEL * element_bytes(each->dtype);
    return index == CODES ? ceil_div(bytes, 64) * 64 : bytes;
}

/* Each source is [columns][groups]. */
TARGET static void pack_factors(char *panel, const struct matrix *matrix, int64_t column,
                                const char *const *sources) {
    for (int index = 0; index < FACTORS; index++) {
        struct factor factor = matrix->factors[index];
        if (!factor.group) continue;
        int64_t groups = ceil_div(matrix->depth, factor.group);
        pack_lane(panel + start_of(matrix, index), factor.dtype, column % PANEL,
                  sources[index] + column * groups * element_bytes(factor.dtype), groups);
    }
}

/* Walks one factor down a panel. `left` is the depth that remains of its current group. */
struct factor_cursor {
    const char *next;
    struct factor factor;
    int64_t left;
    floats values[2];
};

/* An absent factor has the value 1 at every depth. */
INLINE struct factor_cursor cursor_at(const char *values, struct factor factor) {
    return (struct factor_cursor){values, factor, factor.group ? 0 : INT64_MAX, {SPLAT(1.f), SPLAT(1.f)}};
}

INLINE void start_cursors(struct factor_cursor cursors[FACTORS], const struct matrix *matrix,
                          const char *panel) {
    for (int index = 0; index < FACTORS; index++)
        cursors[index] = cursor_at(panel + start_of(matrix, index), matrix->factors[index]);
}

INLINE void advance_cursor(const enum dtype dtype, struct factor_cursor *cursor, int64_t step) {
    if (cursor->left <= 0) {
        load_panel_row(dtype, cursor->next, cursor->values, cursor->values + 1);
        if (dtype == E4M3) cursor->values[0] *= E4M3_GAIN, cursor->values[1] *= E4M3_GAIN;
        cursor->next += PANEL * element_bytes(dtype), cursor->left = cursor->factor.group;
    }
    cursor->left -= step;
}

/* Only the first factor's type is a constant, since the second seldom changes. */
INLINE void read_factors_typed(const enum dtype dtype, floats (*out)[2], struct factor_cursor *pair,
                               int64_t count, int64_t step) {
    struct factor_cursor first = pair[0], second = pair[1];
    for (floats(*end)[2] = out + count; out != end; out++) {
        advance_cursor(dtype, &first, step);
        advance_cursor(second.factor.dtype, &second, step);
        (*out)[0] = first.values[0] * second.values[0], (*out)[1] = first.values[1] * second.values[1];
    }
    pair[0] = first, pair[1] = second;
}

#define FACTOR_CASE(dtype) \
    case dtype: \
        read_factors_typed(dtype, out, pair, count, step); \
        break;

/* Computes the product of a pair of factors, for each of the next `count` steps down the depth. */
TARGET static void read_factors(floats (*out)[2], struct factor_cursor *pair, int64_t count,
                                int64_t step) {
    if (!pair->factor.group) return;
    switch (pair->factor.dtype) {
        FACTOR_CASE(INT8) FACTOR_CASE(E4M3) FACTOR_CASE(E8M0)
        FACTOR_CASE(BF16) FACTOR_CASE(F16) FACTOR_CASE(F32)
    }
}

/* Returns the longest power of two, up to `most`, within which the factor does not change. */
INLINE int64_t step_of(struct factor factor, int64_t most) {
    return (factor.group | most) & -(factor.group | most);
}

/* Returns the longest such step within which no factor changes. */
INLINE int64_t common_step(const struct matrix *matrix, int64_t most) {
    for (int index = 0; index < FACTORS; index++) most = step_of(matrix->factors[index], most);
    return most;
}

#endif
