/* Rounds activations for a quantized matrix: each run of 32 to int8, with a scale of its own. */
#include "codes.h"

struct activation_run {
    int32_t quads[QUADS];
    float scale;
    /* What the sums of the first and the last four quads start from, to cancel the levels' zero.
     * If all eight are one sum, it starts from the first. Sums in 16 bits have one in each half. */
    int32_t starts[2];
};

/* The loop is not unrolled, so that the compiler vectorizes it as a whole. */
#define EACH_INPUT(count) _Pragma("GCC unroll 1") for (int i = 0; i < (count); i++)

/* Magnitudes order as their bits do, and NaN is then the largest. */
INLINE int32_t largest_magnitude(const float *x, int32_t largest) {
    int32_t bits[RUN];
    memcpy(bits, x, sizeof bits);
    EACH_INPUT(RUN) largest = (bits[i] & INT32_MAX) > largest ? bits[i] & INT32_MAX : largest;
    return largest;
}

/* Returns the step between the rounded values. With `limits_pairs`, it is also long enough that no
 * two neighbours add up to more than 128, so their products with any two bytes fit in 16 bits. */
INLINE float round_run(int8_t *restrict out, const float *x, bool limits_pairs) {
    /* The floor is 1e-30, so the step is never zero. */
    int32_t rounded[RUN], largest = largest_magnitude(x, 0x0da24260);
    if (limits_pairs) {
        float sums[RUN];
        for (int i = 0; i < RUN; i += LANES) store(sums + i, load(x + i) + (floats)swap_lanes((words)load(x + i), 1));
        largest = largest_magnitude(sums, largest);
    }
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    /* Adding 0x1.8p23 leaves the nearest integer in the low bits. */
    for (int i = 0; i < RUN; i += LANES) store((float *)rounded + i, load(x + i) * (INT8_MAX / peak) + 0x1.8p23f);
    EACH_INPUT(RUN) out[i] = (int8_t)rounded[i];
    return peak * (1.f / INT8_MAX);
}

/* Gives each quad two inputs from each half of the run. */
INLINE void interleave(int32_t quads[QUADS]) {
    uint16_t pairs[2][QUADS];
    memcpy(pairs, quads, sizeof pairs);
    EACH_INPUT(QUADS) quads[i] = (int32_t)(pairs[0][i] | (uint32_t)pairs[1][i] << 16);
}

/* Over four quads, sums their first two bytes and, separately, their last two. */
INLINE void sum_pairs(int32_t sums[2], const int32_t *quads) {
    const uint64_t even_bytes = 0x00ff00ff00ff00ff;
    uint64_t total = 0, bytes;
    EACH(i, 2) {
        memcpy(&bytes, quads + 2 * i, sizeof bytes);
        bytes ^= 0x8080808080808080; /* Each is now 128 more, and so not negative. */
        total += (bytes & even_bytes) + (bytes >> 8 & even_bytes);
    }
    total += total >> 32;
    EACH(i, 2) sums[i] = (uint16_t)(total >> 16 * i) - 8 * 128;
}

/* Stores the runs as [run][row]. The sums of activations that the offsets multiply follow, as
 * [row][2 * runs]. */
TARGET static void prepare_quantized(void *out, const float *const *x, int rows, const struct matrix *matrix) {
    struct activation_run *run = out;
    int64_t depth = matrix->depth, runs = runs_of(matrix), steps = RUN / common_step(matrix, RUN);
    const int64_t *order = matrix->order;
    float *step_sums = (float *)(run + runs * rows), unit = 1.f / matrix->divisor;
    bool interleaves = has_subscales(matrix), limits_pairs = pairs_can_saturate(matrix);
    bool is_wide = narrow_quads(matrix) == 1;
    bool is_one_sum = narrow_quads(matrix) != QUADS / 2 && (interleaves || steps == 1);
    int32_t zero = (int32_t)matrix->zero - is_wide * WIDE_BIAS;
    for (int64_t k = 0; k < depth; k += RUN, step_sums += steps)
        for (int row = 0; row < rows; row++, run++) {
            const float *inputs = x[row] + k;
            float gathered[RUN];
            if (order || k + RUN > depth) {
                for (int64_t i = 0; i < RUN; i++) {
                    int64_t source = k + i >= depth ? -1 : order ? order[k + i] : k + i;
                    gathered[i] = source < 0 ? 0 : x[row][source];
                }
                inputs = gathered;
            }
            float scale = round_run((int8_t *)run->quads, inputs, limits_pairs);
            run->scale = scale * unit;
            if (interleaves) interleave(run->quads);
            int32_t sums[2][2], halves[2];
            EACH(i, 2) sum_pairs(sums[i], run->quads + i * QUADS / 2);
            EACH(i, 2) halves[i] = interleaves ? sums[0][i] + sums[1][i] : sums[i][0] + sums[i][1];
            if (steps == 1) halves[0] += halves[1];
            EACH(step, 2) if (step < steps) step_sums[row * 2 * runs + step] = halves[step] * scale;
            EACH(i, 2) sums[0][i] += is_one_sum * sums[1][i];
            EACH(i, 2) {
                uint32_t low = sums[i][0] * -zero, high = sums[i][1] * -zero;
                run->starts[i] = (int32_t)(is_wide ? low + high : (low & 0xffff) | high << 16);
            }
        }
}
