/* The lstmext engine: build a model stage by stage, then run it from any number of threads.
 *
 * Arrays are row-major and hold the model's element type. Sizes and strides count elements.
 * Callers check shapes, lengths and tokens; the engine trusts them.
 */
#ifndef LSTMEXT_H
#define LSTMEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { LSTMEXT_OK, LSTMEXT_NO_MEMORY, LSTMEXT_INTERRUPTED } lstmext_status;

/* ---- Kernel families and BLAS ---- */

typedef struct lstmext_kernels lstmext_kernels;

/* The families that this CPU can run, fastest first; NULL past the last, which is "generic". */
const char *lstmext_family_name(size_t index);
const lstmext_kernels *lstmext_family_kernels(size_t index, bool float64);

typedef void (*lstmext_routine)(void);
typedef int (*lstmext_counter)(void);

typedef struct {
    lstmext_routine gemm, gemv;   /* Fortran's, for the kernels' element type */
    bool wide_integers;           /* their integers have 64 bits */
    lstmext_counter thread_count; /* NULL if the library can't say */
} lstmext_blas;

/* ---- Building a model ---- */

/* In the order of FUNCTIONS in lstmext/ir/spec.py. */
typedef enum {
    LSTMEXT_IDENTITY,
    LSTMEXT_SIGMOID,
    LSTMEXT_TANH,
    LSTMEXT_RELU,
    LSTMEXT_LEAKY_RELU,
    LSTMEXT_THRESHOLDED_RELU,
    LSTMEXT_ELU,
    LSTMEXT_SOFTSIGN,
    LSTMEXT_SOFTPLUS,
    LSTMEXT_HARD_SIGMOID,
    LSTMEXT_AFFINE,
    LSTMEXT_SCALED_TANH,
    LSTMEXT_CLAMP,
    LSTMEXT_SOFTMAX,
    LSTMEXT_LOG_SOFTMAX
} lstmext_function;

typedef struct {
    lstmext_function function;
    double alpha, beta;
} lstmext_activation;

/* The gate, if any, that has no weights and is one minus the other. */
typedef enum { LSTMEXT_UNCOUPLED, LSTMEXT_DERIVE_INPUT, LSTMEXT_DERIVE_FORGET } lstmext_coupling;

typedef struct {
    lstmext_coupling coupling;
    lstmext_activation gate, candidate, output;
    double gate_clip, cell_clip, projection_clip; /* INFINITY for none */
} lstmext_cell_options;

/* Gate blocks run input, forget, candidate, output, less a derived gate: G is 4 or 3. */
typedef struct {
    size_t hidden, output;         /* H, P */
    const void *input_weights;     /* (G*H, I) */
    const void *recurrent_weights; /* (G*H, P) */
    const void *bias;              /* (G*H) */
    const void *peepholes;         /* ((G-1)*H) or NULL; the candidate has none */
    const void *norm_weights;      /* (G*H) or NULL */
    const void *projection;        /* (P, H) or NULL */
    const void *projection_bias;   /* (P) or NULL */
    bool backward;
    lstmext_cell_options options;
} lstmext_cell_spec;

typedef enum { LSTMEXT_CONCAT, LSTMEXT_SUM, LSTMEXT_MULTIPLY, LSTMEXT_AVERAGE } lstmext_merge;

/* Which steps of a sequence go on: all, each row's last, or each cell's final h. */
typedef enum { LSTMEXT_KEEP_ALL, LSTMEXT_KEEP_LAST, LSTMEXT_KEEP_FINAL } lstmext_keep;

typedef struct lstmext_model lstmext_model;

/* Products go through `blas` unless it is NULL. Returns NULL when out of memory. */
lstmext_model *lstmext_model_new(const lstmext_kernels *kernels, const lstmext_blas *blas, size_t input_size,
                                 size_t stage_count);
void lstmext_model_free(lstmext_model *model);

/* Each of these appends one stage and copies its weights. An embedding, (tokens, input_size), comes
 * first. Pooling comes once, after the last recurrent layer; KEEP_FINAL directly after it. */
lstmext_status lstmext_add_embedding(lstmext_model *model, const void *table, size_t tokens);
lstmext_status lstmext_add_dense(lstmext_model *model, const void *weights /* (outputs, inputs) */,
                                 const void *bias, size_t outputs);
lstmext_status lstmext_add_recurrent(lstmext_model *model, const lstmext_cell_spec *cells, size_t count,
                                     lstmext_merge merge, bool reverse_output);
void lstmext_add_activation(lstmext_model *model, lstmext_activation activation);
void lstmext_add_pooling(lstmext_model *model, lstmext_keep keep);

/* ---- Running it ---- */

/* Scratch memory for one call at a time. Start it zeroed; calls grow it. */
typedef struct {
    void *memory;
    size_t bytes;
    size_t steps_taken; /* so that the walk over the weights alternates across calls */
} lstmext_workspace;

void lstmext_workspace_release(lstmext_workspace *workspace);

/* Step t of row b is a contiguous vector at data[t * step_stride + b * row_stride]. */
typedef struct {
    void *data;
    ptrdiff_t step_stride, row_stride;
} lstmext_sequence;

typedef struct {
    size_t steps, batch;
    lstmext_sequence x;     /* only read; int64_t tokens when there is an embedding */
    lstmext_sequence y;     /* one step when pooled; data is NULL to get the final state alone */
    const int64_t *lengths; /* (batch), each in 0..steps, or NULL */
    const void *h0, *c0;    /* (cells, batch, widest P or H), or NULL for zeros */
    void *h, *c;            /* the same shapes */
    size_t threads;
    /* NULL, or (stages + 1) zeros. Gets each stage's nanoseconds, as a mean over the threads that worked
     * apart, and then the number of steps in all rows. */
    int64_t *profile;
    bool (*interrupted)(void *context); /* asked now and then on the calling thread; may be NULL */
    void *context;
} lstmext_call;

lstmext_status lstmext_run(const lstmext_model *model, const lstmext_call *call,
                           lstmext_workspace *workspace);

/* ---- Threads ---- */

bool lstmext_has_openmp(void);

/* The cores that affinity allows, even once OMP_PROC_BIND has pinned this thread. One without OpenMP. */
size_t lstmext_core_count(void);

/* Concurrent calls share this many threads, though each call always has its own. Starts at one. If `polite`,
 * calls hold their threads back while other programs crowd the cores; tests turn that off to be sure of
 * getting them. */
void lstmext_set_thread_budget(size_t threads, bool polite);

#endif
