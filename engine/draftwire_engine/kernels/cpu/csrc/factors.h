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

/* Where a factor starts in a panel, or where the codes do. */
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

INLINE void start_cursors(struct factor_cursor cursors[FACTORS], const struct matrix *matrix,
                          const char *panel) {
    for (int index = 0; index < FACTORS; index++)
        cursors[index] = (struct factor_cursor){panel + start_of(matrix, index), matrix->factors[index]};
}

INLINE void read_factor(const enum dtype dtype, floats (*out)[2], struct factor_cursor *cursor,
                        int64_t count, int64_t step, bool multiplies) {
    const char *next = cursor->next;
    int64_t left = cursor->left, group = cursor->factor.group;
    floats first = cursor->values[0], second = cursor->values[1];
    for (int64_t i = 0; i < count; i++, left -= step) {
        if (left <= 0) {
            load_panel_row(dtype, next, &first, &second);
            if (dtype == E4M3) first *= E4M3_GAIN, second *= E4M3_GAIN;
            next += PANEL * element_bytes(dtype), left = group;
        }
        out[i][0] = multiplies ? out[i][0] * first : first;
        out[i][1] = multiplies ? out[i][1] * second : second;
    }
    cursor->next = next, cursor->left = left, cursor->values[0] = first, cursor->values[1] = second;
}

#define FACTOR_CASE(dtype) \
    case dtype: \
        read_factor(dtype, out, pair + index, count, step, index); \
        break;

/* The product of a pair of factors, for each of the next `count` steps down the depth. */
TARGET static void read_factors(floats (*out)[2], struct factor_cursor *pair, int64_t count,
                                int64_t step) {
    _Pragma("GCC unroll 2") for (int index = 0; index < 2; index++) {
        if (!pair[index].factor.group) return;
        switch (pair[index].factor.dtype) {
            FACTOR_CASE(INT8) FACTOR_CASE(E4M3) FACTOR_CASE(E8M0)
            FACTOR_CASE(BF16) FACTOR_CASE(F16) FACTOR_CASE(F32)
        }
    }
}

/* The longest step, of those up to `most`, within which no factor changes. */
INLINE int64_t common_step(const struct matrix *matrix, int64_t most) {
    for (int index = 0; index < FACTORS; index++)
        while (matrix->factors[index].group & (most - 1)) most /= 2;
    return most;
}

#endif
