/* The one loop over time: gather a cache-sized run of steps, apply every operation, scatter, repeat. */
#include "sweep.h"

/* As many steps as the lane has room for. */
static lstmext_run_shape next_run(const lstmext_sweep *sweep) {
    const lstmext_block block = sweep->block;
    const size_t steps = lstmext_steps_of(sweep), room = sweep->lane->plan->run_rows;
    lstmext_run_shape run = {.live = sweep->lane->live};
    for (size_t visited = sweep->visited, live = block.count; visited < steps; visited++) {
        const size_t time = lstmext_time_of(sweep, visited);
        while (live < block.count && block.rows[live].length > time) live++;
        while (block.rows[live - 1].length <= time) live--;
        if (run.rows + live > room) break;
        run.live[run.steps++] = live;
        run.rows += live;
    }
    return run;
}

/* Returns the stack that holds the result. */
static lstmext_rows apply_ops(lstmext_lane *lane, const lstmext_pass *pass, const lstmext_run_shape *run) {
    const lstmext_kernels *kernels = lane->model->kernels;
    size_t current = 0;
    for (const lstmext_op *op = pass->ops; op < pass->ops + pass->op_count; op++) {
        const lstmext_rows in = lane->stacks[current], out = lane->stacks[!current];
        switch (op->kind) {
        case OP_CELL: lstmext_run_cell(lane, &op->cell, run, in, out); break;
        case OP_DENSE: lstmext_apply_dense(lane, &op->dense, run->rows, in, out); break;
        case OP_MERGE: kernels->merge(in, out, run->rows, op->width, op->merge); break;
        case OP_ACTIVATION: kernels->activate(in, run->rows, op->width, &op->activation); continue;
        }
        current = !current;
    }
    return lane->stacks[current];
}

static void finish(lstmext_sweep *sweep) {
    lstmext_store_states(sweep);
    if (!sweep->to.sequence.data || sweep->keep != LSTMEXT_KEEP_FINAL) return;
    const lstmext_cell *top = &sweep->pass.ops[sweep->pass.op_count - 1].cell;
    lstmext_scatter(*sweep, (lstmext_run_shape){.steps = 1, .live = &sweep->block.count},
                    lstmext_state_of(sweep->lane, sweep->lane->h, top));
}

bool lstmext_advance(lstmext_sweep *sweep) {
    lstmext_lane *lane = sweep->lane;
    if (sweep->visited == 0) lstmext_load_states(sweep);
    const lstmext_run_shape run = next_run(sweep);
    if (run.steps > 0) {
        lstmext_gather(*sweep, run, lane->stacks[0]);
        const lstmext_rows result = apply_ops(lane, &sweep->pass, &run);
        if (sweep->to.sequence.data && sweep->keep != LSTMEXT_KEEP_FINAL)
            lstmext_scatter(*sweep, run, result);
    }
    sweep->visited += run.steps;
    lane->steps_taken += run.steps;
    if (sweep->visited < lstmext_steps_of(sweep)) return true;
    finish(sweep);
    return false;
}

void lstmext_sweep_to_end(lstmext_sweep sweep) {
    while (lstmext_advance(&sweep) && !lstmext_should_stop(sweep.lane->team)) {
    }
}
