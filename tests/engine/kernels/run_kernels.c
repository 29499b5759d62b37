/* Runs a layer's kernels on NEON and on the portable code, which the other tests hold to torch.
 * Exits with 1, naming the kernel, if they disagree or if a row's bits depend on its batch. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { ROWS = 29, DEPTH = 100, HEADS = 2, KV_HEADS = 1, HEAD_DIM = 24, COLUMNS = 96, START = 20 };

static float *random_floats(int count) {
    float *values = malloc(count * sizeof *values);
    for (int i = 0; i < count; i++) values[i] = (float)(drand48() * 2 - 1);
    return values;
}

static void require(bool holds, const char *what) {
    if (!holds) printf("%s\n", what), exit(1);
}

static void require_near(float results[2][ROWS * DEPTH], int count, float slack, const char *what) {
    float peak = 0;
    for (int i = 0; i < count; i++) {
        require(fabsf(results[0][i] - results[1][i]) <= slack, what);
        peak = fmaxf(peak, fabsf(results[0][i]));
    }
    require(peak > 0.1f, what);
}

#define LEVELS .has_levels = true, .levels =
#define SUBSCALES(group) .factors = {{INT8, group}, {F32, 64}}

static const struct matrix FORMATS[] = {
    {.dtype = UINT2, .peak = 3, SUBSCALES(16)},
    {.dtype = UINT3, .zero = 4, .peak = 4, SUBSCALES(16)},
    {.dtype = UINT4, .zero = 8, .peak = 8, .factors = {{F32, 16}}},
    {.dtype = UINT5, .peak = 31, SUBSCALES(32)},
    {.dtype = UINT6, .zero = 32, .peak = 32, .factors = {{F32, 32}}},
    {.dtype = UINT8, .zero = 128, .peak = 128, .factors = {{F32, 32}}},
    {.dtype = UINT1, .zero = 1, .peak = 1, LEVELS{0, 2}, .factors = {{F32, 32}}},
    {.dtype = UINT3, .zero = 127, .peak = 127, LEVELS{0, 240, 9, 130, 77, 200, 1, 127}, .factors = {{F32, 16}}},
    {.dtype = E4M3, .peak = 127, .factors = {{F32, 32}}},
    {.dtype = BF16},
    {.dtype = F16},
    {.dtype = F32},
};

/* Both have panels of 8 columns, so they share a layout. */
static struct matrix random_matrix(struct matrix matrix) {
    float *values = random_floats(COLUMNS * DEPTH), *scales = random_floats(COLUMNS * DEPTH);
    matrix.panels = calloc(COLUMNS * 128, 4), matrix.columns = COLUMNS, matrix.depth = DEPTH, matrix.divisor = 1;
    const enum dtype dtype = matrix.dtype;
    const bool has_subscales = matrix.factors[1].group;
    static uint16_t halves[COLUMNS * DEPTH];
    static uint8_t codes[COLUMNS * DEPTH], subscales[COLUMNS * DEPTH];
    for (int i = 0; i < COLUMNS * DEPTH; i++) {
        _Float16 half = (_Float16)values[i];
        memcpy(halves + i, dtype == F16 ? (char *)&half : (char *)(values + i) + 2, 2);
        if (dtype >= BF16) continue;
        codes[i] = lrand48() % (dtype == E4M3 ? 127 : 1 << dtype), subscales[i] = lrand48();
        scales[i] /= matrix.peak * (has_subscales ? 128 : 1);
    }
    const char *sources[] = {dtype < BF16 ? (char *)codes : dtype == F32 ? (char *)values : (char *)halves,
                             has_subscales ? (char *)subscales : (char *)scales, (char *)scales};
    neon_kernels.pack(&matrix, sources);
    return matrix;
}

/* Rows `first` to `first + count` of one prompt, whose earlier rows are in the cache. */
static void attend(const struct kernels *isa, float *out, const float *qkv, const float *rotary,
                   const struct layer_cache *cache, int64_t first, int64_t count) {
    int64_t positions[ROWS], ones[ROWS], zeros[ROWS] = {0}, pages[] = {0, 1};
    for (int row = 0; row < count; row++) positions[row] = START + first + row, ones[row] = 1;
    struct batch batch = {count, 1, positions, positions, positions, ones, zeros, zeros, &count, pages};
    float queries[ROWS * HEADS * HEAD_DIM];
    isa->rotate_and_store(queries, qkv + first * COLUMNS, HEADS, rotary, HEAD_DIM, &batch, cache);
    require(isa->attend(out, queries, HEADS, &batch, cache, (struct softmax){5, rotary, 0.2f}), "memory");
}

int main(void) {
    set_thread_count(2);
    const struct tiling tiling = {100, 2048};
    const struct kernels *both[] = {&neon_kernels, &portable_kernels};
    static float results[2][ROWS * DEPTH], alone[ROWS * DEPTH];
    float *x = random_floats(ROWS * DEPTH);

    for (size_t format = 0; format < sizeof FORMATS / sizeof *FORMATS; format++) {
        struct matrix matrix = random_matrix(FORMATS[format]);
        struct fused fused = {&matrix, 1};
        for (int i = 0; i < 2; i++) require(both[i]->linear(results[i], x, ROWS, DEPTH, fused, tiling), "memory");
        require_near(results, ROWS * COLUMNS, 1e-4f, "linear");
        for (int rows = 1; rows < 14; rows++) {
            require(neon_kernels.linear(alone, x + 3 * DEPTH, rows, DEPTH, fused, tiling), "memory");
            require(!memcmp(alone, results[0] + 3 * COLUMNS, rows * COLUMNS * 4), "a row of linear");
        }
    }

    for (int i = 0; i < 2; i++) both[i]->gated(results[i], x, ROWS, DEPTH / 2, GELU);
    require_near(results, ROWS * DEPTH / 2, 1e-6f, "gated");
    for (int i = 0; i < 2; i++) both[i]->add_norm(results[i], x, NULL, x, ROWS, DEPTH, 1e-5f);
    require_near(results, ROWS * DEPTH, 1e-5f, "add_norm");

    float *rotary = random_floats(64 * HEAD_DIM);
    for (int i = 0; i < 2; i++) {
        struct layer_cache cache = {calloc(64, 64), calloc(64, 64), KV_HEADS, HEAD_DIM, HEAD_DIM, HEAD_DIM};
        attend(both[i], results[i], x, rotary, &cache, 0, ROWS);
        for (int row = 0, width = HEADS * HEAD_DIM; row < ROWS; row++) {
            attend(both[i], alone, x, rotary, &cache, row, 1);
            require(!memcmp(alone, results[i] + row * width, width * 4), "a row of attention");
        }
    }
    require_near(results, ROWS * HEADS * HEAD_DIM, 1e-3f, "attention");
    return 0;
}
