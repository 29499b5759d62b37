/* What the bindings and the per-instruction-set builds of the kernels share.
 *
 * Every kernel is batch-invariant: a row's result is a fixed sequence of operations on that row's
 * inputs. It never depends on the other rows, on tiling or on the number of threads.
 */
#ifndef DRAFTWIRE_KERNELS_H
#define DRAFTWIRE_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PAGE_TOKENS 32
#define MAX_DELTA_DIM 256
#define MAX_TAPS 8
#define MAX_HEAD_DIM 512
#define MAX_ROPE_DIM 64 /* A latent key has at most this many rotary values besides. */
#define FACTORS 4

/* A UINT's value is its number of bits. */
enum dtype { UINT1 = 1, UINT2, UINT3, UINT4, UINT5, UINT6, UINT8 = 8, E4M3, BF16, F16, F32, INT8, E8M0 };
enum activation { SILU, GELU, SWIGLU_OAI, RELU2 };

/* A value for each column and each `group` of the depth. There is none if `group` is zero. */
struct factor {
    int64_t dtype, group;
};

/* A matrix cut into panels of `panel_columns` columns; the last is padded with zeros.
 * matrices.h chooses a panel's layout. packing.py writes this struct, as words of 64 bits. */
struct matrix {
    char *panels;
    int64_t columns;
    const int64_t *order; /* This and `factors` are as in quantization/weight.py. */
    int64_t depth, dtype;
    /* An integer code stands for (level - zero) / divisor, and `peak` is the largest size of that
     * difference. Its level is `levels[code]` if `has_levels` is set, and otherwise the code. */
    int64_t zero, divisor, peak, has_levels;
    uint8_t levels[16];
    struct factor factors[FACTORS]; /* Two of the scale, then two of the offset. */
};

/* Matrices with one input, whose outputs stand side by side. */
struct fused {
    const struct matrix *parts;
    int64_t count;
};

/* As in interface.py, with the number of experts. An absent tensor is null. */
struct routing {
    int64_t experts, top_k, is_sigmoid, renormalizes, groups, top_groups;
    const float *gains, *bias;
};

struct experts {
    int64_t first, count, activation;
    struct fused gate_up, down;
    const float *gate_up_bias, *down_bias;
};

/* The Lora of kernels/lora.py, with `a` and `b` in f16. */
struct lora {
    int64_t slots, parts, max_rank, a_stride, b_stride;
    const int64_t *bounds;
    const uint16_t *a, *b;
    const int64_t *ranks;
    const float *scales;
};

/* A matmul's tunable settings. None changes the result. */
struct tiling {
    int percent; /* With several tiles, each takes this percentage of its most rows. */
    int prefetch_bytes; /* With one tile, it prefetches this far ahead. */
};

/* One layer's KV, in f16. Keys are [page][head][head_dim][token], so that a page is a run of
 * panels; values are [page][head][token][value_stride], padded to whole panels.
 * A latent cache has only [page][token][head_dim], and a value is a key's first `value_dim`. */
struct layer_cache {
    uint16_t *keys, *values;
    int64_t heads, head_dim, value_dim, value_stride;
};

/* The options of `attend` in interface.py. */
struct softmax {
    int64_t window;
    const float *sinks; /* It is NULL if the layer has no sinks. */
    float scale;
};

/* The DeltaPages of delta_net.py, with entries in f16, and the DeltaNet of interface.py. */
struct delta_pages {
    uint16_t *entries;
    float *decays, *states;
    int64_t key_heads, value_heads, key_dim, value_dim;
};

struct delta_net {
    const float *convolution, *decay_rates, *step_biases, *norm, *convolution_bias, *skips;
    int64_t taps;
    float epsilon;
};

/* The tensors of batch.py. */
struct batch {
    int64_t rows, segments;
    const int64_t *positions, *slots, *tree_starts, *ancestors, *page_starts;
    const int64_t *row_starts, *row_counts, *pages;
};

struct kernels {
    const char *name;
    int panel_columns;
    int64_t (*tile_rows)(const struct matrix *);
    int64_t (*panel_bytes)(const struct matrix *);
    /* The sources are the weights as [columns][depth], a code in each byte, and then each factor. */
    void (*pack)(const struct matrix *, const char *const *sources);
    void (*embed)(float *out, const struct matrix *, const int64_t *token_ids, int64_t rows);
    /* Returns false if scratch memory ran out. */
    bool (*linear)(float *out, const float *x, int64_t rows, int64_t inputs, struct fused, struct tiling);
    bool (*lora_linear)(float *out, const float *x, int64_t rows, int64_t inputs, struct fused,
                        const struct lora *, const int64_t *slots, struct tiling);
    bool (*head_linear)(float *out, const float *x, int64_t rows, int64_t heads, int64_t inputs,
                        struct fused, struct tiling);
    bool (*run_experts)(float *out, const float *x, int64_t rows, const int64_t *expert_ids,
                        const float *weights, int64_t top_k, const struct experts *, struct tiling);
    void (*route)(int64_t *expert_ids, float *weights, const float *logits, int64_t rows,
                  const struct routing *);
    void (*add_norm)(float *out, float *residual, const float *delta, const float *weight,
                     int64_t rows, int64_t width, float epsilon);
    /* Of each row's `width` floats, the first `heads` heads are normed in place. */
    void (*norm_heads)(float *x, const float *weights, int64_t rows, int64_t width, int64_t heads,
                       int64_t head_dim, float epsilon);
    void (*layer_norm)(float *x, const float *weight, const float *bias, int64_t rows, int64_t width,
                       float epsilon);
    void (*gated)(float *out, const float *x, int64_t rows, int64_t width, enum activation);
    void (*soft_cap)(float *x, int64_t rows, int64_t width, float cap);
    void (*multiply_by_sigmoid)(float *x, const float *gates, int64_t rows, int64_t width);
    void (*rotate_and_store)(float *queries, const float *qkv, int64_t query_heads,
                             const float *rotary, int64_t rotary_dim, const struct batch *,
                             const struct layer_cache *);
    void (*rotate_and_store_latent)(float *queries, const float *kv, const float *absorbed,
                                    const float *rope, int64_t heads, const float *rotary,
                                    const struct batch *, const struct layer_cache *);
    /* Returns false if scratch memory ran out. */
    bool (*attend)(float *out, const float *queries, int64_t query_heads, const struct batch *,
                   const struct layer_cache *, struct softmax);
    /* These two also return false when scratch memory ran out. */
    bool (*select_tokens)(int32_t *slots, int64_t top_k, const float *queries, const float *weights,
                          int64_t heads, const struct batch *, const struct layer_cache *);
    bool (*attend_selected)(float *out, const float *queries, int64_t rows, int64_t heads,
                            const int32_t *slots, int64_t top_k, const struct layer_cache *, float scale);
    /* Returns false if scratch memory ran out. */
    bool (*run_delta_net)(float *out, float *projected, const struct delta_net *,
                          const struct batch *, const struct delta_pages *);
    /* Gives the page that follows a full one its state, in each of a stack's layers. */
    void (*fold_page)(const struct delta_pages *stack, int64_t layers, int64_t pages, int64_t full,
                      int64_t following);
};

extern const struct kernels portable_kernels;
#ifdef __x86_64__
extern const struct kernels avx2_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels;
#if defined(__linux__) && (__clang_major__ >= 12 || __GNUC__ >= 11)
#define BUILDS_AMX
extern const struct kernels amx_kernels;
#endif
#elif defined(__aarch64__)
extern const struct kernels neon_kernels;
#endif

struct sampling {
    const double *temperatures, *top_ps, *gaps;
    const int64_t *top_ks, *seeds, *positions;
};

void top_tokens(int64_t *token_ids, float *scores, int64_t count, const float *logits, int64_t rows,
                int64_t vocab, const struct sampling *);
void log_normalizers(float *out, const float *logits, int64_t rows, int64_t vocab);

#define MAX_DRAW_TOKENS 32

struct draws {
    const int64_t *token_ids, *children;
    const float *logits, *thresholds;
};

void residual_logits(float *out, const float *logits, int64_t rows, int64_t vocab,
                     const struct sampling *, const struct draws *);

void set_thread_count(int64_t count);
int64_t thread_count(void);

/* Calls task(job, i) for each i below `count`. Threads take `grain` tasks at a time. */
void run_tasks(void (*task)(void *job, int64_t index), void *job, int64_t count, int64_t grain);

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t element_bytes(enum dtype dtype) {
    return dtype == F32 ? 4 : dtype == BF16 || dtype == F16 ? 2 : 1;
}

#endif
