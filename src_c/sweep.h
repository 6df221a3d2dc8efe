/* A pass over a block of rows, taken one run of steps at a time. */
#ifndef LSTMEXT_SWEEP_H
#define LSTMEXT_SWEEP_H

#include "lane.h"

/* A sequence that a pass reads or writes. */
typedef struct {
    lstmext_sequence sequence;
    bool callers;     /* rows are in the caller's order, not the block's */
    size_t time_mask; /* SIZE_MAX, or one less than the length of a ring */
} lstmext_port;

typedef struct {
    lstmext_lane *lane;
    lstmext_pass pass;
    lstmext_block block;
    lstmext_port from, to; /* `to` has no data when only the final state is wanted */
    size_t input_width;
    lstmext_keep keep;
    bool reverse_output;
    size_t visited; /* steps done */
} lstmext_sweep;

static inline size_t lstmext_steps_of(const lstmext_sweep *sweep) { return sweep->block.rows[0].length; }

static inline size_t lstmext_time_of(const lstmext_sweep *sweep, size_t visited) {
    return sweep->pass.backward ? lstmext_steps_of(sweep) - 1 - visited : visited;
}

/* sweep.c. Advancing takes one run, and finishes the sweep after the last; it returns whether any are left.
 */
bool lstmext_advance(lstmext_sweep *sweep);
void lstmext_sweep_to_end(lstmext_sweep sweep);

/* pipeline.c: the same, with the layers shared among `stages` threads, whose lanes follow the sweep's own. */
void lstmext_sweep_in_stages(lstmext_sweep sweep, size_t stages);

/* transfer.c */
void lstmext_gather(lstmext_sweep sweep, lstmext_run_shape run, lstmext_rows stack);
void lstmext_scatter(lstmext_sweep sweep, lstmext_run_shape run, lstmext_rows stack);
void lstmext_load_states(const lstmext_sweep *sweep);
void lstmext_store_states(const lstmext_sweep *sweep);

#endif
