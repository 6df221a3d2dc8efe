/* Lays out a call's scratch memory in a workspace. */
#ifndef LSTMEXT_SCRATCH_H
#define LSTMEXT_SCRATCH_H

#include "run/lane.h"

/* What it takes to carry a block of rows through every phase. */
typedef struct {
    lstmext_lane lanes[MOST_STAGES]; /* the plan says how many */
    lstmext_sequence *between;       /* by slot, each (steps of its clock, block_rows, its width) */
} lstmext_worker;

typedef struct {
    lstmext_row *rows;     /* (batch) */
    lstmext_block *blocks; /* (batch) at most */
    lstmext_worker *workers;
    size_t worker_count;
} lstmext_scratch;

/* Grows the workspace if it must, and returns false when out of memory. */
bool lstmext_lay_out(lstmext_scratch *scratch, lstmext_workspace *workspace, const lstmext_model *model,
                     const lstmext_call *call, const lstmext_plan *plan);

#endif
