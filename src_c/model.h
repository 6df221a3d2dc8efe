/* A built model: packed operations, grouped into sweeps over time.
 *
 * A pass sweeps time in one direction through a chain of operations, reading one sequence and writing
 * another. A phase is one pass, or the two of a bidirectional layer, which write side by side. A model
 * whose layers all run forward is a single pass, so it stores no sequence but x and y.
 */
#ifndef LSTMEXT_MODEL_H
#define LSTMEXT_MODEL_H

#include "kernels/table.h"
#include "sizes.h"

typedef struct {
    lstmext_matrix matrix;
    void *bias; /* (columns) */
} lstmext_dense;

typedef struct {
    lstmext_dense input;      /* its bias is zero with layer norm, which adds its own */
    lstmext_matrix recurrent; /* the same columns as input */
    lstmext_dense projection; /* no panels without one */
    lstmext_gate_settings settings;
    void (*gates)(const lstmext_gates *gates);
    size_t index; /* of its entry in h and c */
} lstmext_cell;

typedef struct {
    enum { OP_CELL, OP_DENSE, OP_ACTIVATION, OP_MERGE } kind;
    size_t width; /* of its output */
    size_t stage; /* that it came from */
    union {
        lstmext_cell cell;
        lstmext_dense dense;
        lstmext_activation activation;
        lstmext_merge merge;
    };
} lstmext_op;

typedef struct {
    const lstmext_op *ops;
    size_t op_count;
    bool backward;
    size_t column; /* where its output starts in the phase's */
} lstmext_pass;

typedef struct {
    lstmext_pass passes[2];
    size_t pass_count, input_width, width;
    bool reverse_output;
    lstmext_keep keep;
} lstmext_phase;

struct lstmext_model {
    const lstmext_kernels *kernels;
    lstmext_blas blas; /* no gemm: the kernels multiply */
    lstmext_op *ops;
    lstmext_phase *phases;
    size_t op_count, phase_count, stage_count;
    size_t pooling_stage;
    size_t top_phase; /* holds the last recurrent layer; any later phase is a head */
    bool phase_open;  /* forward operations may still join the last phase */
    void *embedding;  /* (tokens, input_size) or NULL */
    void **blocks;    /* every allocation of weights */
    size_t block_count;

    /* What planning needs to know. */
    size_t input_size, width; /* width: of the last stage so far */
    size_t cell_count, widest_h, widest_c;
    size_t widest_row, widest_z;  /* of any operation's input or output, and of any cell's sums */
    size_t widest_body_row;       /* the same, up to the last recurrent layer */
    size_t weights, largest_cell; /* all products' weights, and the most in one recurrent matrix */
    bool paired;                  /* some phase has two passes */
};

static inline void *lstmext_offset(const lstmext_model *model, const void *data, size_t elements) {
    return (char *)data + elements * model->kernels->element_size;
}

/* The rows that start at (row, column). */
static inline lstmext_rows lstmext_rows_at(const lstmext_model *model, lstmext_rows rows, size_t row,
                                           size_t column) {
    return (lstmext_rows){lstmext_offset(model, rows.data, row * rows.stride + column), rows.stride};
}

static inline bool lstmext_blas_has_threads(const lstmext_model *model) {
    return model->blas.gemm && (!model->blas.thread_count || model->blas.thread_count() != 1);
}

static inline size_t lstmext_panel_width(const lstmext_model *model) {
    return LSTMEXT_PANEL_VECTORS * model->kernels->lanes;
}

#endif
