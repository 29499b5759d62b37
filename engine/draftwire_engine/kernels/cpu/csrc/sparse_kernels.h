/* The kernels of sparse attention. Each instruction set builds them beside its `struct kernels`. */
#ifndef DRAFTWIRE_SPARSE_KERNELS_H
#define DRAFTWIRE_SPARSE_KERNELS_H

#include "kernels.h"

struct sparse_kernels {
    void (*layer_norm)(float *x, const float *weight, const float *bias, int64_t rows, int64_t width,
                       float epsilon);
    /* These two return false when scratch memory ran out. */
    bool (*select_tokens)(int32_t *slots, int64_t top_k, const float *queries, const float *weights,
                          int64_t heads, const struct batch *, const struct layer_cache *);
    bool (*attend_selected)(float *out, const float *queries, int64_t rows, int64_t heads,
                            const int32_t *slots, int64_t top_k, const struct layer_cache *, float scale);
};

#define SPARSE_NAME(kernels) sparse_##kernels
#define SPARSE(kernels) SPARSE_NAME(kernels)

#endif
