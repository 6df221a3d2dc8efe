/* Decisions made once per call: how threads divide the work, and how much is done at a time. */
#ifndef LSTMEXT_PLAN_H
#define LSTMEXT_PLAN_H

#include "run/steps.h"

enum { MOST_STAGES = 8 }; /* of a pipeline of layers */

typedef struct {
    lstmext_split split;
    bool assisting; /* a thread that runs out of rows, or ends its direction, takes units from another */
    size_t threads;
    size_t shares;      /* the blocks number a multiple of this */
    size_t lanes;       /* that work on one block */
    size_t block_rows;  /* the most batch rows that go through the model together */
    size_t run_rows;    /* the most (step, row) pairs that go through a pass together */
    size_t row_steps;   /* all the (step, row) pairs of the model's main clock */
    size_t window_rows; /* the most windows that are multiplied together */
} lstmext_plan;

/* Returns how many of the call's threads its work can keep busy. */
size_t lstmext_useful_threads(const lstmext_model *model, const lstmext_call *call);

/* The plan may use fewer threads than were granted. */
lstmext_plan lstmext_make_plan(const lstmext_model *model, const lstmext_call *call, size_t wanted,
                               size_t granted);

/* Returns the most (step, row) pairs in a run of this pass, unless one step has more. */
size_t lstmext_run_rows(const lstmext_model *model, const lstmext_plan *plan, const lstmext_pass *pass);

/* Returns into how many slices, up to `threads`, a product of `rows` by `weights` is worth cutting. */
size_t lstmext_slice_count(const lstmext_model *model, size_t threads, size_t rows, size_t weights);

/* Decides whether a product's windows are copied out to become rows. Only our float kernels can read them in
 * place, and they need enough rows to share the weights. */
static inline bool lstmext_copies_windows(const lstmext_model *model, const lstmext_op *product,
                                          size_t rows) {
    return model->blas.gemm || product->dense.matrix.type || product->spec.fourier.size ||
           rows < smaller(product->spec.groups, model->kernels->tile_rows);
}

/* Decides whether to multiply a whole run's inputs first, rather than each step's along with its h. */
bool lstmext_projects_ahead(const lstmext_model *model, const lstmext_cell *cell, size_t steps,
                            size_t row_steps);

/* Decides whether a run goes to the kernels that own a tiny cell's time loop. */
bool lstmext_is_tiny(const lstmext_model *model, const lstmext_tiny_cell *cell, size_t steps,
                     size_t row_steps);

/* Returns how many of a tiny cell's rows to put across the lanes. The others go one by one. */
size_t lstmext_rows_across(const lstmext_model *model, const lstmext_tiny_cell *cell, size_t rows);

/* Decides whether a run should take two steps for each reading of the weights. No step may be empty. */
static inline bool lstmext_repays_pairs(const lstmext_cell *cell, size_t steps, size_t row_steps) {
    return cell->recurrent.matrix.in_triangles && steps >= 4 && row_steps == steps;
}

/* Decides whether a step should start where the last one ended, and find those weights still in the cache.
 * With many rows there is time to prefetch them instead, which only looks forward. */
static inline bool lstmext_alternates(const lstmext_model *model, size_t rows) {
    return rows < 2 * model->kernels->tile_rows;
}

/* Returns how many groups of units to sum before finishing their gates. */
size_t lstmext_groups_at_once(const lstmext_model *model, const lstmext_cell *cell, size_t rows);

#endif
