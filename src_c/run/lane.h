/* A lane is what one thread needs to take a block of rows through a pass. */
#ifndef LSTMEXT_LANE_H
#define LSTMEXT_LANE_H

#include "run/plan.h"
#include "threads/team.h"

typedef struct {
    size_t length;
    size_t index, seat; /* its places in the caller's batch, and in what the block stores between passes */
} lstmext_row;

/* Batch rows that go through the model together. Each pass puts them longest first, so that those still
 * running at any step are the first few. */
typedef struct {
    const lstmext_row *rows;
    size_t count;
} lstmext_block;

/* Consecutive steps of a block, in the order visited. Their live rows are stacked in one matrix. */
typedef struct {
    size_t steps, rows;
    size_t *live; /* (steps) rows at each step */
} lstmext_run_shape;

typedef struct {
    const lstmext_model *model;
    const lstmext_call *call;
    const lstmext_plan *plan;
    lstmext_team *team;
    size_t seat;        /* the index of the lane's task in the team */
    size_t threads;     /* that may share one product */
    double lap_start;   /* when profiling */
    size_t steps_taken; /* its parity is the direction of the next walk over the weights */

    lstmext_row *order;                /* (block_rows) the block, as the lane's pass has it */
    size_t *live;                      /* (run_rows) */
    lstmext_rows *slots;               /* (run slots), each (run_rows or block_rows, its width) */
    lstmext_rows z;                    /* (run_rows, widest_z) */
    lstmext_rows h, c;                 /* (cells * block_rows, widest_h or widest_c) */
    lstmext_rows memory;               /* (block_rows, memory_room) */
    lstmext_rows unprojected;          /* (block_rows, widest_c) */
    void *gate_scratch;                /* (4, widest_c) */
    lstmext_rows recurrent_sums;       /* (block_rows + 1, widest_apart_z) */
    lstmext_rows rounded_x, rounded_h; /* (lstmext_rounded_rows or block_rows, widest_rounded) */
    lstmext_rows windows, window_sums; /* (window_rows, widest_window or widest_sums) */
    lstmext_rows kernel_scratch;       /* (threads that may share a product, kernel_panels panels) */
    lstmext_rows visible_x; /* (run_rows, widest_masked_x): what a mask lets through, packed together */
    lstmext_rows visible_h, visible_c, visible_out; /* (block_rows, widest_h or widest_c) */
} lstmext_lane;

/* Returns a cell's rows of the lane's h or c. */
static inline lstmext_rows lstmext_state_of(const lstmext_lane *lane, lstmext_rows state,
                                            const lstmext_cell *cell) {
    return lstmext_rows_at(lane->model, state, cell->index * lane->plan->block_rows, 0);
}

/* Runs a product of `rows` by `weights` in as many slices as pay, on the threads that the lane has now. */
static inline void lstmext_share_product(const lstmext_lane *lane, size_t rows, size_t weights,
                                         lstmext_task *task, void *context) {
    if (lane->threads > 1)
        lstmext_share(lane->team, lstmext_slice_count(lane->model, lane->threads, rows, weights), task,
                      context);
    else if (lane->plan->assisting && lstmext_has_assistant(lane->team, lane->seat) &&
             lstmext_slice_count(lane->model, 2, rows, weights) == 2)
        lstmext_share_with_assistant(lane->team, lane->seat, task, context);
    else
        task(context, 0, 1);
}

static inline size_t lstmext_rounded_rows(const lstmext_model *model, const lstmext_plan *plan) {
    return larger(plan->run_rows, model->rounded_groups);
}

/* Pairs a matrix with its inputs, which are first rounded into `room` if the matrix is quantised. */
static inline lstmext_term lstmext_term_of(const lstmext_matrix *matrix, lstmext_rows in, size_t rows,
                                           lstmext_rows room) {
    if (!matrix->type) return (lstmext_term){in, matrix};
    matrix->type->round_rows(in, room, rows, matrix);
    return (lstmext_term){room, matrix};
}

/* product.c */
void lstmext_multiply(const lstmext_model *model, lstmext_product *product); /* may change `product` */
void lstmext_apply_dense(const lstmext_lane *lane, const lstmext_dense *dense, size_t rows, lstmext_rows in,
                         lstmext_rows out);

/* windows.c */
void lstmext_run_product(const lstmext_lane *lane, const lstmext_op *op, size_t rows, lstmext_rows in,
                         lstmext_rows out);

/* cell.c: advances the cell's state in the lane over a run, leaving each step's h in `out`. A projected cell
 * has no `in` if its sums are in the lane's z already. */
void lstmext_run_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                      lstmext_rows in, lstmext_rows out, bool h_is_zero);
void lstmext_run_masked_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                             lstmext_rows in, lstmext_rows mask, lstmext_rows out);

/* tiny.c: does the same for a run that lstmext_is_tiny accepts. Any `head` is applied to h to give `y`. */
void lstmext_run_tiny_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                           lstmext_rows in, lstmext_rows out, const lstmext_dense *head, lstmext_rows y);

#endif
