/* Python bindings. Tensors arrive as addresses, so nothing here depends on torch's headers;
 * ops.py is the only caller and vouches for shapes. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

#if defined(BUILDS_AMX) && !defined(PORTABLE_ONLY)
#include <cpuid.h>
#include <sys/syscall.h>

/* Linux gives a process the tile registers only when it asks. */
static bool enable_amx(void) {
    const unsigned bf16_and_tile = 1 << 22 | 1 << 24;
    const long request_permission = 0x1023, tile_data = 18;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & bf16_and_tile) == bf16_and_tile &&
           !syscall(SYS_arch_prctl, request_permission, tile_data);
}
#endif

static const struct kernels *runnable[6]; /* The fastest is first. */
static int runnable_count;

static int address(PyObject *object, void **out) {
    *out = PyLong_AsVoidPtr(object);
    return !PyErr_Occurred();
}

static int instruction_set(PyObject *object, const struct kernels **out) {
    long index = PyLong_AsLong(object);
    if (index < 0 || index >= runnable_count) {
        PyErr_SetString(PyExc_ValueError, "no such instruction set");
        return 0;
    }
    *out = runnable[index];
    return 1;
}

static int fused(PyObject *tuple, struct fused *f) {
    return PyArg_ParseTuple(tuple, "O&L", address, &f->parts, &f->count);
}

static int routing(PyObject *tuple, struct routing *r) {
    return PyArg_ParseTuple(tuple, "LLLLLLO&O&", &r->experts, &r->top_k, &r->is_sigmoid, &r->renormalizes,
                            &r->groups, &r->top_groups, address, &r->gains, address, &r->bias);
}

static int experts(PyObject *tuple, struct experts *e) {
    return PyArg_ParseTuple(tuple, "LLLO&O&O&O&", &e->first, &e->count, &e->activation, fused, &e->gate_up,
                            fused, &e->down, address, &e->gate_up_bias, address, &e->down_bias);
}

static int lora(PyObject *tuple, struct lora *l) {
    return PyArg_ParseTuple(tuple, "LLLLLO&O&O&O&O&", &l->slots, &l->parts, &l->max_rank, &l->a_stride,
                            &l->b_stride, address, &l->bounds, address, &l->a, address, &l->b, address,
                            &l->ranks, address, &l->scales);
}

static int layer_cache(PyObject *tuple, struct layer_cache *c) {
    return PyArg_ParseTuple(tuple, "O&O&LLLL", address, &c->keys, address, &c->values, &c->heads,
                            &c->head_dim, &c->value_dim, &c->value_stride);
}

static int delta_pages(PyObject *tuple, struct delta_pages *p) {
    return PyArg_ParseTuple(tuple, "O&O&O&LLLL", address, &p->entries, address, &p->decays, address,
                            &p->states, &p->key_heads, &p->value_heads, &p->key_dim, &p->value_dim);
}

static int delta_net(PyObject *tuple, struct delta_net *n) {
    return PyArg_ParseTuple(tuple, "O&O&O&O&O&O&Lf", address, &n->convolution, address, &n->decay_rates,
                            address, &n->step_biases, address, &n->norm, address, &n->convolution_bias,
                            address, &n->skips, &n->taps, &n->epsilon);
}

static int batch(PyObject *tuple, struct batch *b) {
    return PyArg_ParseTuple(tuple, "LLO&O&O&O&O&O&O&O&", &b->rows, &b->segments, address,
                            &b->positions, address, &b->slots, address, &b->tree_starts, address,
                            &b->ancestors, address, &b->page_starts, address, &b->row_starts,
                            address, &b->row_counts, address, &b->pages);
}

static int sampling(PyObject *tuple, struct sampling *s) {
    return PyArg_ParseTuple(tuple, "O&O&O&O&O&O&", address, &s->temperatures, address, &s->top_ks,
                            address, &s->top_ps, address, &s->gaps, address, &s->seeds, address,
                            &s->positions);
}

static int draws(PyObject *tuple, struct draws *d) {
    return PyArg_ParseTuple(tuple, "O&O&O&O&", address, &d->token_ids, address, &d->logits, address,
                            &d->children, address, &d->thresholds);
}

#define BINDING(name) static PyObject *bind_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define WITHOUT_GIL(call) Py_BEGIN_ALLOW_THREADS call; Py_END_ALLOW_THREADS

BINDING(instruction_sets) {
    PARSE("");
    PyObject *list = PyList_New(runnable_count);
    for (int i = 0; list && i < runnable_count; i++) {
        const struct kernels *isa = runnable[i];
        PyObject *entry = Py_BuildValue("si", isa->name, isa->panel_columns);
        if (!entry || PyList_SetItem(list, i, entry) < 0) Py_CLEAR(list);
    }
    return list;
}

BINDING(set_thread_count) {
    int count;
    PARSE("i", &count);
    set_thread_count(count);
    Py_RETURN_NONE;
}

BINDING(panel_bytes) {
    const struct kernels *isa;
    void *matrix;
    PARSE("O&O&", instruction_set, &isa, address, &matrix);
    return PyLong_FromLongLong(isa->panel_bytes(matrix));
}

BINDING(tile_rows) {
    const struct kernels *isa;
    void *matrix;
    PARSE("O&O&", instruction_set, &isa, address, &matrix);
    return PyLong_FromLongLong(isa->tile_rows(matrix));
}

BINDING(pack) {
    const struct kernels *isa;
    void *matrix;
    const char *sources[1 + FACTORS];
    PARSE("O&O&(O&O&O&O&O&)", instruction_set, &isa, address, &matrix, address, sources, address,
          sources + 1, address, sources + 2, address, sources + 3, address, sources + 4);
    WITHOUT_GIL(isa->pack(matrix, sources));
    Py_RETURN_NONE;
}

BINDING(embed) {
    const struct kernels *isa;
    struct fused table;
    void *out, *token_ids;
    long long rows;
    PARSE("O&O&O&O&L", instruction_set, &isa, address, &out, fused, &table, address, &token_ids, &rows);
    WITHOUT_GIL(isa->embed(out, table.parts, token_ids, rows));
    Py_RETURN_NONE;
}

BINDING(linear) {
    const struct kernels *isa;
    struct fused weight;
    void *out, *x;
    long long rows, inputs;
    struct tiling tiling;
    PARSE("O&O&O&LLO&(ii)", instruction_set, &isa, address, &out, address, &x, &rows, &inputs, fused,
          &weight, &tiling.percent, &tiling.prefetch_bytes);
    bool done;
    WITHOUT_GIL(done = isa->linear(out, x, rows, inputs, weight, tiling));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(lora_linear) {
    const struct kernels *isa;
    struct fused weight;
    struct lora adapters;
    void *out, *x, *slots;
    long long rows, inputs;
    struct tiling tiling;
    PARSE("O&O&O&LLO&O&O&(ii)", instruction_set, &isa, address, &out, address, &x, &rows, &inputs, fused,
          &weight, lora, &adapters, address, &slots, &tiling.percent, &tiling.prefetch_bytes);
    bool done;
    WITHOUT_GIL(done = isa->lora_linear(out, x, rows, inputs, weight, &adapters, slots, tiling));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(head_linear) {
    const struct kernels *isa;
    struct fused weight;
    void *out, *x;
    long long rows, heads, inputs;
    struct tiling tiling;
    PARSE("O&O&O&LLLO&(ii)", instruction_set, &isa, address, &out, address, &x, &rows, &heads, &inputs,
          fused, &weight, &tiling.percent, &tiling.prefetch_bytes);
    bool done;
    WITHOUT_GIL(done = isa->head_linear(out, x, rows, heads, inputs, weight, tiling));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(route) {
    const struct kernels *isa;
    struct routing rule;
    void *expert_ids, *weights, *logits;
    long long rows;
    PARSE("O&O&O&O&LO&", instruction_set, &isa, address, &expert_ids, address, &weights, address, &logits,
          &rows, routing, &rule);
    WITHOUT_GIL(isa->route(expert_ids, weights, logits, rows, &rule));
    Py_RETURN_NONE;
}

BINDING(run_experts) {
    const struct kernels *isa;
    struct experts layer;
    void *out, *x, *expert_ids, *weights;
    long long rows, top_k;
    struct tiling tiling;
    PARSE("O&O&O&LO&O&LO&(ii)", instruction_set, &isa, address, &out, address, &x, &rows, address,
          &expert_ids, address, &weights, &top_k, experts, &layer, &tiling.percent, &tiling.prefetch_bytes);
    bool done;
    WITHOUT_GIL(done = isa->run_experts(out, x, rows, expert_ids, weights, top_k, &layer, tiling));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(add_norm) {
    const struct kernels *isa;
    void *out, *residual, *delta, *weight;
    long long rows, width;
    float epsilon;
    PARSE("O&O&O&O&O&LLf", instruction_set, &isa, address, &out, address, &residual, address, &delta,
          address, &weight, &rows, &width, &epsilon);
    WITHOUT_GIL(isa->add_norm(out, residual, delta, weight, rows, width, epsilon));
    Py_RETURN_NONE;
}

BINDING(norm_heads) {
    const struct kernels *isa;
    void *x, *weights;
    long long rows, width, heads, head_dim;
    float epsilon;
    PARSE("O&O&O&LLLLf", instruction_set, &isa, address, &x, address, &weights, &rows, &width, &heads,
          &head_dim, &epsilon);
    WITHOUT_GIL(isa->norm_heads(x, weights, rows, width, heads, head_dim, epsilon));
    Py_RETURN_NONE;
}

BINDING(gated) {
    const struct kernels *isa;
    void *out, *x;
    long long rows, width;
    int activation;
    PARSE("O&O&O&LLi", instruction_set, &isa, address, &out, address, &x, &rows, &width, &activation);
    WITHOUT_GIL(isa->gated(out, x, rows, width, activation));
    Py_RETURN_NONE;
}

BINDING(soft_cap) {
    const struct kernels *isa;
    void *x;
    long long rows, width;
    float cap;
    PARSE("O&O&LLf", instruction_set, &isa, address, &x, &rows, &width, &cap);
    WITHOUT_GIL(isa->soft_cap(x, rows, width, cap));
    Py_RETURN_NONE;
}

BINDING(multiply_by_sigmoid) {
    const struct kernels *isa;
    void *x, *gates;
    long long rows, width;
    PARSE("O&O&O&LL", instruction_set, &isa, address, &x, address, &gates, &rows, &width);
    WITHOUT_GIL(isa->multiply_by_sigmoid(x, gates, rows, width));
    Py_RETURN_NONE;
}

BINDING(rotate_and_store) {
    const struct kernels *isa;
    struct batch rows;
    struct layer_cache cache;
    void *queries, *qkv, *rotary;
    long long query_heads, rotary_dim;
    PARSE("O&O&O&LO&LO&O&", instruction_set, &isa, address, &queries, address, &qkv, &query_heads,
          address, &rotary, &rotary_dim, batch, &rows, layer_cache, &cache);
    WITHOUT_GIL(isa->rotate_and_store(queries, qkv, query_heads, rotary, rotary_dim, &rows, &cache));
    Py_RETURN_NONE;
}

BINDING(rotate_and_store_latent) {
    const struct kernels *isa;
    struct batch rows;
    struct layer_cache cache;
    void *queries, *kv, *absorbed, *rope, *rotary;
    long long heads;
    PARSE("O&(O&O&O&O&O&)LO&O&", instruction_set, &isa, address, &queries, address, &kv, address,
          &absorbed, address, &rope, address, &rotary, &heads, batch, &rows, layer_cache, &cache);
    WITHOUT_GIL(isa->rotate_and_store_latent(queries, kv, absorbed, rope, heads, rotary, &rows, &cache));
    Py_RETURN_NONE;
}

BINDING(attend) {
    const struct kernels *isa;
    struct batch rows;
    struct layer_cache cache;
    void *out, *queries;
    long long query_heads;
    struct softmax softmax;
    bool done;
    PARSE("O&O&O&LO&O&(LO&f)", instruction_set, &isa, address, &out, address, &queries, &query_heads,
          batch, &rows, layer_cache, &cache, &softmax.window, address, &softmax.sinks, &softmax.scale);
    WITHOUT_GIL(done = isa->attend(out, queries, query_heads, &rows, &cache, softmax));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(layer_norm) {
    const struct kernels *isa;
    void *x, *weight, *bias;
    long long rows, width;
    float epsilon;
    PARSE("O&O&O&O&LLf", instruction_set, &isa, address, &x, address, &weight, address, &bias, &rows,
          &width, &epsilon);
    WITHOUT_GIL(isa->layer_norm(x, weight, bias, rows, width, epsilon));
    Py_RETURN_NONE;
}

BINDING(select_tokens) {
    const struct kernels *isa;
    struct batch rows;
    struct layer_cache cache;
    void *slots, *queries, *weights;
    long long top_k, heads;
    bool done;
    PARSE("O&O&LO&O&LO&O&", instruction_set, &isa, address, &slots, &top_k, address, &queries, address,
          &weights, &heads, batch, &rows, layer_cache, &cache);
    WITHOUT_GIL(done = isa->select_tokens(slots, top_k, queries, weights, heads, &rows, &cache));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(attend_selected) {
    const struct kernels *isa;
    struct layer_cache cache;
    void *out, *queries, *slots;
    long long rows, heads, top_k;
    float scale;
    bool done;
    PARSE("O&O&O&LLO&LO&f", instruction_set, &isa, address, &out, address, &queries, &rows, &heads, address,
          &slots, &top_k, layer_cache, &cache, &scale);
    WITHOUT_GIL(done = isa->attend_selected(out, queries, rows, heads, slots, top_k, &cache, scale));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(run_delta_net) {
    const struct kernels *isa;
    struct delta_net net;
    struct batch rows;
    struct delta_pages cache;
    void *out, *projected;
    bool done;
    PARSE("O&O&O&O&O&O&", instruction_set, &isa, address, &out, address, &projected, delta_net, &net,
          batch, &rows, delta_pages, &cache);
    WITHOUT_GIL(done = isa->run_delta_net(out, projected, &net, &rows, &cache));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(fold_page) {
    const struct kernels *isa;
    struct delta_pages stack;
    long long layers, pages, full, following;
    PARSE("O&O&LLLL", instruction_set, &isa, delta_pages, &stack, &layers, &pages, &full, &following);
    WITHOUT_GIL(isa->fold_page(&stack, layers, pages, full, following));
    Py_RETURN_NONE;
}

BINDING(top_tokens) {
    struct sampling options;
    void *token_ids, *scores, *logits;
    long long count, rows, vocab;
    PARSE("O&O&LO&LLO&", address, &token_ids, address, &scores, &count, address, &logits, &rows,
          &vocab, sampling, &options);
    WITHOUT_GIL(top_tokens(token_ids, scores, count, logits, rows, vocab, &options));
    Py_RETURN_NONE;
}

BINDING(log_normalizers) {
    void *out, *logits;
    long long rows, vocab;
    PARSE("O&O&LL", address, &out, address, &logits, &rows, &vocab);
    WITHOUT_GIL(log_normalizers(out, logits, rows, vocab));
    Py_RETURN_NONE;
}

BINDING(residual_logits) {
    struct sampling options;
    struct draws drawn;
    void *out, *logits;
    long long rows, vocab;
    PARSE("O&O&LLO&O&", address, &out, address, &logits, &rows, &vocab, sampling, &options, draws,
          &drawn);
    WITHOUT_GIL(residual_logits(out, logits, rows, vocab, &options, &drawn));
    Py_RETURN_NONE;
}

#define METHOD(name) {#name, bind_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(instruction_sets),
    METHOD(set_thread_count),
    METHOD(pack),
    METHOD(embed),
    METHOD(linear),
    METHOD(lora_linear),
    METHOD(head_linear),
    METHOD(route),
    METHOD(run_experts),
    METHOD(add_norm),
    METHOD(gated),
    METHOD(rotate_and_store),
    METHOD(rotate_and_store_latent),
    METHOD(attend),
    METHOD(layer_norm),
    METHOD(select_tokens),
    METHOD(attend_selected),
    METHOD(multiply_by_sigmoid),
    METHOD(run_delta_net),
    METHOD(fold_page),
    METHOD(top_tokens),
    METHOD(log_normalizers),
    METHOD(residual_logits),
    METHOD(panel_bytes),
    METHOD(norm_heads),
    METHOD(soft_cap),
    METHOD(tile_rows),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    runnable_count = 0;
#if defined(__x86_64__) && !defined(PORTABLE_ONLY)
    /* Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512bw")) {
            bool has_vnni = __builtin_cpu_supports("avx512vnni");
            bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#ifdef BUILDS_AMX
            if (has_bf16 && enable_amx()) runnable[runnable_count++] = &amx_kernels;
#endif
            /* AMD's cores run a bf16 dot product as often as a multiply-add. Intel's do not. */
            if (has_bf16 && __builtin_cpu_is("amd")) runnable[runnable_count++] = &avx512_bf16_kernels;
            if (has_vnni) runnable[runnable_count++] = &avx512_vnni_kernels;
            runnable[runnable_count++] = &avx512_kernels;
        }
        runnable[runnable_count++] = &avx2_kernels;
    }
#elif defined(__aarch64__) && !defined(PORTABLE_ONLY)
    runnable[runnable_count++] = &neon_kernels;
#endif
    runnable[runnable_count++] = &portable_kernels;
    return PyModule_Create(&definition);
}
