/* A built model: a program whose weights are packed, and what planning needs to know of it. */
#ifndef LSTMEXT_MODEL_H
#define LSTMEXT_MODEL_H

#include "include/sizes.h"
#include "include/system.h"
#include "kernels/table.h"

enum { VECTOR_CLOCK = 0 };

typedef struct {
    lstmext_matrix matrix;
    void *bias;                  /* (columns) */
    lstmext_transform transform; /* if it has roots, the matrix has only its sizes */
} lstmext_dense;

typedef struct {
    lstmext_dense input;     /* its bias is zero with layer norm, which adds its own */
    lstmext_dense recurrent; /* an LSTM's has no bias */
    lstmext_dense second;   /* an LSTM's projection, or the candidate's part of a GRU that resets before it */
    lstmext_tiny_cell tiny; /* all zero unless the cell is tiny */
    lstmext_gate_settings settings;
    void (*gates)(const lstmext_gates *gates);
    bool projected; /* its source is the inputs' sums, and `input` has only its columns */
    size_t inputs;
    bool plain;   /* as in kernels/plain_gates.h */
    size_t index; /* of its entry in h and c */
} lstmext_cell;

typedef struct {
    lstmext_op_spec spec;
    bool plain;       /* a read of each step's own step */
    bool for_cell;    /* such a read of sums, which the projected cell after it takes for itself */
    size_t memory_at; /* where its memory lies in a lane, which pads each piece to whole vectors */
    const int64_t *indices;
    union {
        lstmext_cell cell;
        lstmext_dense dense;
        struct {
            const void *weights, *bias; /* of any other operation, or NULL */
        };
    };
} lstmext_op;

typedef struct {
    const lstmext_op *ops;
    size_t op_count, phase, clock;
    size_t cells;
    size_t weights, own_weights; /* that a step uses, and the same with each counted once */
    size_t width;                /* of all that a step's operations give */
    ptrdiff_t steps_for_y;
    bool backward, for_state;
} lstmext_pass;

typedef struct {
    size_t clock;
    size_t widths[2]; /* that a call needs without y, and with it */
} lstmext_slot;

typedef struct {
    const void *values;
    size_t width;
} lstmext_constant;

typedef struct {
    size_t width, clock, filled_clock;
} lstmext_outlet;

struct lstmext_model {
    const lstmext_kernels *kernels;
    const lstmext_integer_kernels *integers;
    lstmext_blas blas; /* no gemm: the kernels multiply */
    lstmext_caches caches;
    lstmext_outline count; /* of what has been added so far */
    lstmext_clock *clocks;
    lstmext_constant *constants;
    lstmext_outlet *outputs;
    lstmext_pass *passes;
    lstmext_op *ops;
    lstmext_slot *run_slots, *between_slots;
    const void *memory; /* (count.memory) before a row's first step */
    void **blocks;      /* every allocation of weights */
    size_t block_count;

    size_t cell_count, widest_h, widest_c, widest_z;
    size_t widest_apart_z, widest_masked_x; /* zero without such a cell */
    size_t widest_rounded, rounded_groups;  /* of a quantised product's inputs; zero without one */
    size_t widest_window, widest_sums;      /* a product's inputs and columns, if it has windows */
    size_t kernel_panels;                   /* of scratch, for attention or a transform */
    bool attends;
    bool has_positions; /* some operation has several windows in a step */
    size_t memory_room;
    size_t run_width;             /* of all the slots of sequences together */
    size_t weights, largest_cell; /* of all products over time, and the most in one recurrent matrix */
    size_t main_clock, heaviest;  /* the clock and weights of the heaviest pass over time */
    size_t cell_passes;
    bool paired[2]; /* some phase has two passes with cells, which run whole without the state and with it */
};

static inline bool lstmext_is_same_part(lstmext_part a, lstmext_part b) {
    return a.role == b.role && a.number == b.number && a.column == b.column && a.width == b.width;
}

static inline size_t lstmext_history_of(const lstmext_op *recall) {
    return (recall->spec.taps.size - 1) * (size_t)recall->spec.taps.dilation;
}

static inline void *lstmext_offset(const lstmext_model *model, const void *data, size_t elements) {
    return (char *)data + elements * model->kernels->element_size;
}

/* Returns the rows that start at (row, column). */
static inline lstmext_rows lstmext_rows_at(const lstmext_model *model, lstmext_rows rows, size_t row,
                                           size_t column) {
    return (lstmext_rows){lstmext_offset(model, rows.data, row * rows.stride + column), rows.stride};
}

static inline void *lstmext_row_at(const lstmext_model *model, lstmext_rows rows, size_t row) {
    return lstmext_offset(model, rows.data, row * rows.stride);
}

/* Counts elements, which measure both the room that the weights take and the work of using them. */
static inline size_t lstmext_size_of(const lstmext_matrix *matrix) { return matrix->words * matrix->columns; }

/* A transform takes about as long as a product with 32 outputs. */
static inline size_t lstmext_work_of(const lstmext_dense *dense) {
    return dense->transform.roots ? 32 * dense->transform.fourier.size : lstmext_size_of(&dense->matrix);
}

static inline bool lstmext_blas_has_threads(const lstmext_model *model) {
    return model->blas.gemm && (!model->blas.thread_count || model->blas.thread_count() != 1);
}

static inline bool lstmext_has_wide_vectors(const lstmext_model *model) {
    return model->kernels->lanes * model->kernels->element_size >= CACHE_LINE;
}

static inline size_t lstmext_panel_width(const lstmext_model *model) {
    return LSTMEXT_PANEL_VECTORS * model->kernels->lanes;
}

#endif
