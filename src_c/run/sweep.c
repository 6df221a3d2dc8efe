/* The one loop over time: take a cache-sized run of steps through every operation, and repeat. */
#include "run/sweep.h"

#include "run/elements.h"
#include "threads/budget.h"

/* Charges the time since the lane's last lap to a stage, if the call is being profiled. */
static void lap(lstmext_lane *lane, size_t stage) {
    if (!lane->call->profile) return;
    const double now = lstmext_wall_seconds();
    __atomic_fetch_add(&lane->call->profile[stage], (int64_t)((now - lane->lap_start) * 1e9),
                       __ATOMIC_RELAXED);
    lane->lap_start = now;
}

/* Sorts the block by this pass's lengths. It is sorted already if they are those of the main clock. */
lstmext_sweep lstmext_start_sweep(lstmext_lane *lane, const lstmext_pass *pass, lstmext_block block,
                                  const lstmext_sequence *between) {
    for (size_t seat = 0; seat < block.count; seat++) {
        const size_t index = block.rows[seat].index;
        const size_t length = lstmext_length(lane->model, lane->call, pass->clock, index);
        size_t place = seat;
        for (; place > 0 && lane->order[place - 1].length < length; place--)
            lane->order[place] = lane->order[place - 1];
        lane->order[place] = (lstmext_row){length, index, seat};
    }
    return (lstmext_sweep){
        lane,    pass,        pass->ops, pass->ops + pass->op_count, {lane->order, block.count},
        between, lane->slots, 0};
}

/* Returns how many steps the sweep takes. Going backward, the shortest row is the last to start. */
static size_t steps_to_visit(const lstmext_sweep *sweep) {
    const size_t all = lstmext_steps_of(sweep);
    if (sweep->pass->steps_for_y < 0 || sweep->lane->call->h) return all;
    const size_t late = sweep->pass->backward ? all - sweep->block.rows[sweep->block.count - 1].length : 0;
    return smaller(all, late + (size_t)sweep->pass->steps_for_y);
}

/* A run has as many steps as the lane has room for. */
static lstmext_run_shape next_run(const lstmext_sweep *sweep) {
    const lstmext_block block = sweep->block;
    const lstmext_lane *lane = sweep->lane;
    const size_t left = steps_to_visit(sweep) - sweep->visited;
    const size_t room = larger(block.count, lstmext_run_rows(lane->model, lane->plan, sweep->pass));
    lstmext_run_shape run = {.live = lane->live};
    if (block.rows[block.count - 1].length == block.rows[0].length) {
        run.steps = left * block.count <= room ? left : room / block.count;
        run.rows = run.steps * block.count;
        for (size_t step = 0; step < run.steps; step++) run.live[step] = block.count;
        return run;
    }
    for (size_t live = block.count; run.steps < left;) {
        const size_t time = lstmext_time_of(sweep, run.steps);
        while (live < block.count && block.rows[live].length > time) live++;
        while (block.rows[live - 1].length <= time) live--;
        if (run.rows + live > room) break;
        run.live[run.steps++] = live;
        run.rows += live;
    }
    return run;
}

/* A constant is the same in every row. Any other stored part has no rows here. */
static inline lstmext_rows rows_of(const lstmext_sweep *sweep, lstmext_part part) {
    const lstmext_model *model = sweep->lane->model;
    if (part.role == LSTMEXT_RUN && part.width)
        return lstmext_rows_at(model, sweep->slots[part.number], 0, part.column);
    if (part.role != LSTMEXT_CONSTANT) return (lstmext_rows){NULL, 0};
    return (lstmext_rows){lstmext_offset(model, model->constants[part.number].values, part.column), 0};
}

/* A tiny cell's kernel can take along the next operation, if that is a narrow dense layer of floats. */
static bool has_head(const lstmext_sweep *sweep, const lstmext_op *cell) {
    const lstmext_op *next = cell + 1;
    if (next == sweep->end || sweep->lane->call->profile || !lstmext_is_needed(sweep, next)) return false;
    return next->spec.primitive == LSTMEXT_PRODUCT && !next->dense.matrix.type && !next->indices &&
           !next->spec.fourier.size && next->spec.inner <= sweep->lane->model->kernels->lanes &&
           lstmext_is_same_part(next->spec.source, cell->spec.target);
}

/* Like apply, this returns how many operations it did. */
static size_t recur(const lstmext_sweep *sweep, const lstmext_op *op, const lstmext_run_shape *run,
                    lstmext_rows in, lstmext_rows out) {
    lstmext_lane *lane = sweep->lane;
    if (op->cell.projected && op > sweep->pass->ops && op[-1].for_cell) {
        lstmext_read_sums(sweep, op - 1, *run, &op->cell);
        in.data = NULL;
    }
    if (op->spec.other.width) {
        lstmext_run_masked_cell(lane, &op->cell, run, in, rows_of(sweep, op->spec.other), out);
    } else if (!lstmext_is_tiny(lane->model, &op->cell.tiny, run->steps, run->rows)) {
        const bool h_is_zero = !sweep->visited && !lane->call->h0 && !op->spec.initial[0].width;
        lstmext_run_cell(lane, &op->cell, run, in, out, h_is_zero);
    } else if (!has_head(sweep, op)) {
        lstmext_run_tiny_cell(lane, &op->cell, run, in, out, NULL, (lstmext_rows){NULL, 0});
    } else {
        lstmext_run_tiny_cell(lane, &op->cell, run, in, out, &op[1].dense, rows_of(sweep, op[1].spec.target));
        return 2;
    }
    return 1;
}

static size_t apply(const lstmext_sweep *sweep, const lstmext_op *op, const lstmext_run_shape *run) {
    lstmext_lane *lane = sweep->lane;
    const lstmext_kernels *kernels = lane->model->kernels;
    const lstmext_op_spec *spec = &op->spec;
    const lstmext_rows in = rows_of(sweep, spec->source), out = rows_of(sweep, spec->target);
    const size_t rows = run->rows, width = spec->source.width;
    switch (spec->primitive) {
    case LSTMEXT_READ:
        if (!op->for_cell) lstmext_read(sweep, op, *run, out);
        break;
    case LSTMEXT_WRITE: lstmext_write(sweep, op, *run, in); break;
    case LSTMEXT_COPY: lstmext_copy_rows(lane->model, out, in, rows, width); break;
    case LSTMEXT_GATHER: lstmext_gather(lane->model, op, rows, in, out); break;
    case LSTMEXT_PRODUCT: lstmext_run_product(lane, op, rows, in, out); break;
    case LSTMEXT_APPLY: kernels->activate(in, out, rows, width, &spec->activation); break;
    case LSTMEXT_COMBINE:
        kernels->combine((lstmext_operand){in, width},
                         (lstmext_operand){rows_of(sweep, spec->other), spec->other.width}, out, rows,
                         spec->operation);
        break;
    case LSTMEXT_REDUCE: kernels->reduce(in, out, rows, spec); break;
    case LSTMEXT_NORMALIZE: kernels->normalize(in, out, rows, spec, op->weights, op->bias); break;
    case LSTMEXT_SOFTMAX: kernels->softmax(in, out, rows, spec); break;
    case LSTMEXT_RECALL: lstmext_recall(sweep, op, *run, in, out); break;
    case LSTMEXT_ACCUMULATE: lstmext_accumulate(sweep, op, *run, in, out); break;
    case LSTMEXT_RECUR: return recur(sweep, op, run, in, out);
    case LSTMEXT_LOOK_UP: lstmext_look_up(lane->model, spec, rows, in, out); break;
    case LSTMEXT_CHANNELWISE: kernels->channelwise(in, out, rows, spec, op->indices, op->weights); break;
    case LSTMEXT_ATTEND: lstmext_attend(sweep, op); break;
    }
    return 1;
}

/* Looking at the clock costs as much as a small operation, so it is left to those that can take long. */
static bool multiplies(const lstmext_op *op) {
    const lstmext_primitive primitive = op->spec.primitive;
    return primitive == LSTMEXT_RECUR || primitive == LSTMEXT_PRODUCT || primitive == LSTMEXT_ATTEND;
}

bool lstmext_advance(lstmext_sweep *sweep) {
    lstmext_lane *lane = sweep->lane;
    if (lane->call->profile) lane->lap_start = lstmext_wall_seconds();
    if (sweep->visited == 0) lstmext_load_states(sweep);
    const lstmext_run_shape run = next_run(sweep);
    bool multiplied = false;
    for (const lstmext_op *op = sweep->ops; run.steps > 0 && op < sweep->end; op++) {
        if (!lstmext_is_needed(sweep, op)) continue;
        if (multiplied && multiplies(op) && lstmext_should_stop(lane->team)) return false;
        multiplied |= multiplies(op);
        op += apply(sweep, op, &run) - 1;
        lap(lane, op->spec.stage);
    }
    sweep->visited += run.steps;
    lane->steps_taken += run.steps;
    const bool more = sweep->visited < steps_to_visit(sweep);
    if (!more) lstmext_store_states(sweep);
    return more;
}

void lstmext_sweep_to_end(lstmext_sweep sweep) {
    while (lstmext_advance(&sweep) && !lstmext_should_stop(sweep.lane->team)) {
    }
}
