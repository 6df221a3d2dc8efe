/* A pass over a block of rows, taken one run of steps at a time. */
#ifndef LSTMEXT_SWEEP_H
#define LSTMEXT_SWEEP_H

#include "run/lane.h"

typedef struct {
    lstmext_lane *lane;
    const lstmext_pass *pass;
    const lstmext_op *ops, *end; /* all of the pass's, or one stage of a pipeline */
    lstmext_block block;
    const lstmext_sequence *between; /* by slot */
    const lstmext_rows *slots;       /* the slots that the next run uses */
    size_t visited;                  /* steps done */
} lstmext_sweep;

static inline size_t lstmext_steps_of(const lstmext_sweep *sweep) { return sweep->block.rows[0].length; }

/* Returns the time of the next run's `step`th step, counted from the start of the sequence. */
static inline size_t lstmext_time_of(const lstmext_sweep *sweep, size_t step) {
    return sweep->pass->backward ? lstmext_steps_of(sweep) - 1 - sweep->visited - step
                                 : sweep->visited + step;
}

static inline bool lstmext_is_needed(const lstmext_sweep *sweep, const lstmext_op *op) {
    return op->spec.for_state || sweep->lane->call->y;
}

/* A part of a stored buffer. */
typedef struct {
    char *data;
    ptrdiff_t step_bytes, row_bytes;
    bool callers; /* rows are in the caller's order, not by their seats */
} lstmext_port;

static inline lstmext_port lstmext_port_of(const lstmext_sweep *sweep, lstmext_part part, size_t size) {
    const lstmext_call *call = sweep->lane->call;
    const lstmext_sequence stored =
        part.role == LSTMEXT_INPUT    ? call->x[part.number].values
        : part.role == LSTMEXT_OUTPUT ? call->y[part.number]
        : part.role == LSTMEXT_BETWEEN
            ? sweep->between[part.number]
            : (lstmext_sequence){(void *)sweep->lane->model->constants[part.number].values, 0, 0};
    return (lstmext_port){(char *)stored.data + part.column * size, stored.step_stride * (ptrdiff_t)size,
                          stored.row_stride * (ptrdiff_t)size, part.role != LSTMEXT_BETWEEN};
}

static inline char *lstmext_vector_at(lstmext_port port, size_t time, const lstmext_row *row) {
    return port.data + (ptrdiff_t)time * port.step_bytes +
           (ptrdiff_t)(port.callers ? row->index : row->seat) * port.row_bytes;
}

/* sweep.c. Advancing takes one run, and finishes the sweep after the last; it returns whether any are left.
 */
lstmext_sweep lstmext_start_sweep(lstmext_lane *lane, const lstmext_pass *pass, lstmext_block block,
                                  const lstmext_sequence *between);
bool lstmext_advance(lstmext_sweep *sweep);
void lstmext_sweep_to_end(lstmext_sweep sweep);

/* pipeline.c: sweeps with the layers shared among `stages` threads, whose lanes follow the sweep's own. */
void lstmext_sweep_in_stages(lstmext_sweep sweep, size_t stages);

/* transfer.c */
void lstmext_read(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run, lstmext_rows to);
void lstmext_read_sums(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                       const lstmext_cell *cell);
void lstmext_write(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                   lstmext_rows from);
void lstmext_gather(const lstmext_model *model, const lstmext_op *op, size_t rows, lstmext_rows from,
                    lstmext_rows to);
void lstmext_look_up(const lstmext_model *model, const lstmext_op_spec *spec, size_t rows, lstmext_rows from,
                     lstmext_rows to);

/* attention.c */
void lstmext_attend(const lstmext_sweep *sweep, const lstmext_op *op);

/* memory.c */
void lstmext_recall(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                    lstmext_rows from, lstmext_rows to);
void lstmext_accumulate(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                        lstmext_rows from, lstmext_rows to);

/* states.c: loads what operations carry before the sweep's first step, and stores it after the last. */
void lstmext_load_states(const lstmext_sweep *sweep);
void lstmext_store_states(const lstmext_sweep *sweep);

#endif
