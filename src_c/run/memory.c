/* The operations, other than cells, that remember earlier steps. */
#include "run/elements.h"
#include "run/sweep.h"

/* The history is a ring, whose oldest step is at the time modulo its length. */
void lstmext_recall(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                    lstmext_rows from, lstmext_rows to) {
    const lstmext_model *model = sweep->lane->model;
    const lstmext_rows rings = lstmext_rows_at(model, sweep->lane->memory, 0, op->memory_at);
    const size_t bytes = op->spec.source.width * model->kernels->element_size;
    const size_t dilation = (size_t)op->spec.taps.dilation, history = lstmext_history_of(op);
    size_t oldest = sweep->visited % history;
    for (size_t step = 0, stacked = 0; step < run.steps;
         step++, oldest = oldest + 1 < history ? oldest + 1 : 0)
        for (size_t row = 0; row < run.live[step]; row++, stacked++) {
            char *ring = lstmext_row_at(model, rings, row), *target = lstmext_row_at(model, to, stacked);
            const char *latest = lstmext_row_at(model, from, stacked);
            for (size_t at = oldest; at < oldest + history; at += dilation, target += bytes)
                lstmext_copy_vector(target, ring + (at < history ? at : at - history) * bytes, bytes);
            lstmext_copy_vector(target, latest, bytes);
            lstmext_copy_vector(ring + oldest * bytes, latest, bytes);
        }
}

void lstmext_accumulate(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                        lstmext_rows from, lstmext_rows to) {
    const lstmext_model *model = sweep->lane->model;
    const lstmext_rows totals = lstmext_rows_at(model, sweep->lane->memory, 0, op->memory_at);
    const size_t width = op->spec.source.width;
    for (size_t step = 0, row = 0; step < run.steps; row += run.live[step++]) {
        model->kernels->accumulate(lstmext_rows_at(model, from, row, 0), totals, run.live[step], width,
                                   op->spec.operation);
        if (to.data)
            lstmext_copy_rows(model, lstmext_rows_at(model, to, row, 0), totals, run.live[step], width);
    }
}
