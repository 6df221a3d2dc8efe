/* The lstmext engine: build a model from a program, then run it from any number of threads.
 *
 * lstmext/ir/program.py defines the program and its primitives; the names here are the same.
 * Arrays are row-major and hold the model's element type. Sizes and strides count elements.
 * Callers check the program, shapes, lengths and tokens; the engine trusts them.
 */
#ifndef LSTMEXT_H
#define LSTMEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { LSTMEXT_OK, LSTMEXT_NO_MEMORY, LSTMEXT_INTERRUPTED } lstmext_status;

/* ---- Kernel families and BLAS ---- */

typedef struct lstmext_kernels lstmext_kernels;

/* These list the families that this CPU can run, fastest first, down to "generic", and then give NULL. */
const char *lstmext_family_name(size_t index);
const lstmext_kernels *lstmext_family_kernels(size_t index, bool float64);

typedef struct lstmext_integer_kernels lstmext_integer_kernels;

/* These list the integer kernels that this CPU can run beside a family's float32 ones, fastest first, and
 * then give NULL. */
const char *lstmext_integers_name(size_t family, size_t index);
const lstmext_integer_kernels *lstmext_integers(size_t family, size_t index);

typedef void (*lstmext_routine)(void);
typedef int (*lstmext_counter)(void);

typedef struct {
    lstmext_routine gemm, gemv;   /* Fortran's, for the kernels' element type */
    bool wide_integers;           /* their integers have 64 bits */
    lstmext_counter thread_count; /* NULL if the library can't say */
} lstmext_blas;

/* ---- Building a model ---- */

/* These are in the order of FUNCTIONS in lstmext/ir/stages/stepwise.py. */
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
    LSTMEXT_GELU,
    LSTMEXT_GELU_TANH,
    LSTMEXT_SILU,
    LSTMEXT_SELU,
    LSTMEXT_ERF,
    LSTMEXT_EXP,
    LSTMEXT_LOG,
    LSTMEXT_ABS,
    LSTMEXT_SQUARE,
    LSTMEXT_SQRT,
    LSTMEXT_DIFFERS,
    LSTMEXT_TRUNC
} lstmext_function;

typedef struct {
    lstmext_function function;
    double alpha, beta;
} lstmext_activation;

/* Each enumeration below is in the order of the Python type of that name. */
typedef enum {
    LSTMEXT_ADD,
    LSTMEXT_SUBTRACT,
    LSTMEXT_MULTIPLY,
    LSTMEXT_DIVIDE,
    LSTMEXT_MAXIMUM,
    LSTMEXT_MINIMUM,
    LSTMEXT_PRELU,
    LSTMEXT_WHERE
} lstmext_operation;

typedef enum {
    LSTMEXT_READ,
    LSTMEXT_WRITE,
    LSTMEXT_COPY,
    LSTMEXT_GATHER,
    LSTMEXT_PRODUCT,
    LSTMEXT_APPLY,
    LSTMEXT_COMBINE,
    LSTMEXT_REDUCE,
    LSTMEXT_NORMALIZE,
    LSTMEXT_SOFTMAX,
    LSTMEXT_RECALL,
    LSTMEXT_ACCUMULATE,
    LSTMEXT_RECUR,
    LSTMEXT_LOOK_UP,
    LSTMEXT_CHANNELWISE,
    LSTMEXT_ATTEND
} lstmext_primitive;

typedef enum { LSTMEXT_RUN, LSTMEXT_INPUT, LSTMEXT_OUTPUT, LSTMEXT_BETWEEN, LSTMEXT_CONSTANT } lstmext_role;

typedef enum { LSTMEXT_START, LSTMEXT_END, LSTMEXT_LAST, LSTMEXT_SAME, LSTMEXT_SAME_LOWER } lstmext_anchor;

typedef enum {
    LSTMEXT_FILL,
    LSTMEXT_REFLECT,
    LSTMEXT_SYMMETRIC,
    LSTMEXT_EDGE,
    LSTMEXT_WRAP
} lstmext_pad_mode;

typedef enum { LSTMEXT_LSTM, LSTMEXT_GRU, LSTMEXT_GRU_RESET_BEFORE, LSTMEXT_RNN } lstmext_cell_kind;

/* The gate, if any, that has no weights and is one minus the other. */
typedef enum { LSTMEXT_UNCOUPLED, LSTMEXT_DERIVE_INPUT, LSTMEXT_DERIVE_FORGET } lstmext_coupling;

typedef struct {
    ptrdiff_t input; /* -1: there are always `offset` steps */
    int64_t offset, stride, least, most;
    bool padded;
} lstmext_clock;

typedef struct {
    lstmext_role role;
    size_t number, column, width; /* a part of width 0 is absent */
} lstmext_part;

typedef struct {
    size_t size;
    ptrdiff_t stride, dilation, offset;
    lstmext_anchor anchor;
    double fill;
    lstmext_pad_mode mode;
} lstmext_taps;

typedef struct {
    lstmext_cell_kind kind;
    lstmext_coupling coupling;
    lstmext_activation gate, candidate, output;
    double gate_clip, cell_clip, projection_clip; /* INFINITY for none */
} lstmext_cell_options;

/* A product with a size is a Fourier transform. Its weights are the roots, and then half of the window. */
typedef struct {
    size_t size;
    bool cosines;
    int sines;
} lstmext_fourier;

/* One operation. A primitive ignores the fields that are not its own. */
typedef struct {
    lstmext_primitive primitive;
    size_t stage;
    bool for_state;
    lstmext_part source, target;
    lstmext_part other; /* a second operand, tokens, a table, or a mask */

    /* A product's windows, inputs and outputs; a channelwise one's windows, taps and channels; attention's
     * heads, and the widths of a head's keys and values; a table's rows; or a cell's H and index. */
    size_t groups, size, inner;
    size_t index_count;
    lstmext_operation operation; /* a sum is LSTMEXT_ADD */
    lstmext_activation activation;
    bool logarithm, argmax;
    double epsilon;

    lstmext_taps taps;
    size_t clock, pitch, hop;
    bool one_step;
    ptrdiff_t step;

    lstmext_part keys, values;
    size_t key_clock;
    bool causal;

    size_t memory;
    lstmext_part initial[2], final[2]; /* h and c; an accumulation has final[0] */
    lstmext_cell_options cell;
    bool projected;
    lstmext_fourier fourier;
} lstmext_op_spec;

/* A matrix of the element type, or a quantised one as in lstmext/ir/quantised.py. */
typedef struct {
    const void *values;
    size_t integer_bytes; /* 1 or 2, or 0 if it is not quantised */
    const float *scales, *input_scales;
} lstmext_weights;

/* An operation's arrays, each NULL if it has none. A cell's are shaped as in lstmext/ir/stages/cell.py. */
typedef struct {
    lstmext_weights weights; /* of a product, a norm, windows, additive scores, or a cell's input */
    lstmext_weights recurrent_weights, projection;
    const void *bias, *reset_bias, *peepholes, *norm_weights, *projection_bias;
    const int64_t *indices; /* (index_count): a gather's, a product's runs, or the starts of other taps */
} lstmext_arrays;

/* How many of each a model will have. */
typedef struct {
    size_t clocks, constants, outputs, passes, ops, stages;
    size_t run_slots, between_slots;
    size_t memory; /* the values that a row carries besides h and c */
} lstmext_outline;

typedef struct lstmext_model lstmext_model;

/* Products go through `blas` unless it is NULL. Quantised weights need `integers`, float32 and no BLAS.
 * `memory` is a row's before its first step. Returns NULL when out of memory. */
lstmext_model *lstmext_model_new(const lstmext_kernels *kernels, const lstmext_integer_kernels *integers,
                                 const lstmext_blas *blas, lstmext_outline outline, const void *memory);
void lstmext_model_free(lstmext_model *model);

/* Each of these appends one, and copies its arrays, but for a constant of several rows, which must outlive
 * the model. A pass's `steps_for_y` is -1 for all. Clock 0 is a vector's. An operation joins the latest pass,
 * and passes come in the order of their phases. */
void lstmext_add_clock(lstmext_model *model, lstmext_clock clock);
lstmext_status lstmext_add_constant(lstmext_model *model, const void *values, size_t rows, size_t width);
void lstmext_add_output(lstmext_model *model, size_t width, size_t clock, size_t filled_clock);
void lstmext_add_pass(lstmext_model *model, size_t phase, size_t clock, bool backward, ptrdiff_t steps_for_y);
lstmext_status lstmext_add_op(lstmext_model *model, const lstmext_op_spec *spec,
                              const lstmext_arrays *arrays);

static inline size_t lstmext_steps_on(const lstmext_clock *clock, size_t input_steps) {
    if (clock->input < 0) return (size_t)clock->offset;
    int64_t steps = (int64_t)input_steps < clock->least ? 0 : (int64_t)input_steps + clock->offset;
    if (clock->stride > 1) steps /= clock->stride;
    return (size_t)(steps < clock->most ? steps : clock->most);
}

/* ---- Running it ---- */

typedef enum {
    LSTMEXT_SPLIT_ROWS,       /* each thread takes whole blocks of rows through the model */
    LSTMEXT_SPLIT_DIRECTIONS, /* two threads take a phase's passes, two at a time */
    LSTMEXT_SPLIT_LAYERS,     /* threads take the layers of a forward model, a run apart */
    LSTMEXT_SPLIT_UNITS       /* threads take columns of every product, and meet after each step */
} lstmext_split;

/* How a call used its threads. Its results can't show that, since they have the same bits. */
typedef struct {
    lstmext_split split;
    size_t threads;
    bool assisted; /* a thread that was done was offered units by another */
} lstmext_sharing;

/* Scratch memory for one call at a time. Start it zeroed; calls grow it. */
typedef struct {
    void *memory;
    size_t bytes;
    size_t steps_taken; /* so that the walk over the weights alternates across calls */
    lstmext_sharing latest;
} lstmext_workspace;

void lstmext_workspace_release(lstmext_workspace *workspace);

/* Step t of row b is a contiguous vector at data[t * step_stride + b * row_stride]. A vector's
 * step_stride is 0. */
typedef struct {
    void *data;
    ptrdiff_t step_stride, row_stride;
} lstmext_sequence;

typedef struct {
    lstmext_sequence values; /* only read; tokens are int64_t */
    size_t steps;
    const int64_t *lengths; /* (batch), each in 0..steps, or NULL */
} lstmext_input;

typedef struct {
    size_t batch;
    const lstmext_input *x;    /* (inputs) */
    const lstmext_sequence *y; /* (outputs), or NULL to get the final state alone */
    const void *h0, *c0;       /* (cells, batch, widest P or H), or NULL for zeros */
    void *h, *c;               /* the same shapes, and maybe the same arrays; or NULL */
    const void *memory0;       /* (batch, memory), or NULL before the first step */
    void *memory;              /* likewise, or NULL if it is not wanted */
    /* If this gives (batch) distinct places, h, c and the memory have `state_batch` rows, of which the call
     * reads and writes these alone. */
    const int64_t *state_rows;
    size_t state_batch;
    size_t threads;
    /* If not NULL, this is (stages + clocks) zeros. It gets each stage's nanoseconds, as a mean over the
     * threads that worked apart, and then each clock's steps in all rows. */
    int64_t *profile;
    bool (*interrupted)(void *context); /* asked now and then on the calling thread; may be NULL */
    void *context;
} lstmext_call;

lstmext_status lstmext_run(const lstmext_model *model, const lstmext_call *call,
                           lstmext_workspace *workspace);

/* ---- Threads ---- */

bool lstmext_has_openmp(void);

/* Counts the cores that affinity allows, even if OMP_PROC_BIND has pinned this thread; 1 without OpenMP. */
size_t lstmext_core_count(void);

/* Concurrent calls share this many threads, though each call always has its own. The budget starts at one. If
 * `polite`, calls hold their threads back while other programs crowd the cores; tests turn that off to be
 * sure of getting them. */
void lstmext_set_thread_budget(size_t threads, bool polite);

#endif
