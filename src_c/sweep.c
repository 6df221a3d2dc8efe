/* The one loop over time: gather a cache-sized run of steps, apply every operation, scatter, repeat. */
#include "sweep.h"

#include "budget.h"

/* Charges the time since the lane's last lap to a stage, if the call is being profiled. */
static void lap(lstmext_lane *lane, size_t stage) {
    if (!lane->call->profile) return;
    const double now = lstmext_wall_seconds();
    __atomic_fetch_add(&lane->call->profile[stage], (int64_t)((now - lane->lap_start) * 1e9),
                       __ATOMIC_RELAXED);
    lane->lap_start = now;
}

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
        case OP_ACTIVATION: kernels->activate(in, run->rows, op->width, &op->activation); break;
        }
        if (op->kind != OP_ACTIVATION) current = !current;
        lap(lane, op->stage);
        if (op + 1 < pass->ops + pass->op_count && lstmext_should_stop(lane->team)) break;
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
    if (lane->call->profile) lane->lap_start = lstmext_wall_seconds();
    if (sweep->visited == 0) lstmext_load_states(sweep);
    const lstmext_run_shape run = next_run(sweep);
    if (run.steps > 0) {
        lstmext_gather(*sweep, run, lane->stacks[0]);
        if (sweep->from.callers && lane->model->embedding) lap(lane, 0);
        const lstmext_rows result = apply_ops(lane, &sweep->pass, &run);
        if (sweep->to.sequence.data && sweep->keep != LSTMEXT_KEEP_FINAL)
            lstmext_scatter(*sweep, run, result);
    }
    sweep->visited += run.steps;
    lane->steps_taken += run.steps;
    const bool more = sweep->visited < lstmext_steps_of(sweep);
    if (!more) finish(sweep);
    lap(lane, sweep->keep != LSTMEXT_KEEP_ALL && sweep->to.sequence.data
                  ? lane->model->pooling_stage
                  : sweep->pass.ops[sweep->pass.op_count - 1].stage);
    return more;
}

void lstmext_sweep_to_end(lstmext_sweep sweep) {
    while (lstmext_advance(&sweep) && !lstmext_should_stop(sweep.lane->team)) {
    }
}
