/* One sweep over time: gather a cache-sized run of steps, apply every operation, scatter, repeat.
 * Layout, lengths and direction all end here; operations see only stacked rows. */
#include <string.h>

#include "lane.h"

typedef struct {
    lstmext_lane *lane;
    const lstmext_phase *phase;
    const lstmext_pass *pass;
    lstmext_block block;
    size_t steps; /* of the longest row */
    size_t element_size;
} sweep;

static size_t time_of(const sweep *over, size_t visited) {
    return over->pass->backward ? over->steps - 1 - visited : visited;
}

static char *vector_at(const sweep *over, lstmext_port port, size_t time, size_t row, size_t size) {
    const size_t index = port.callers ? over->block.rows[row].index : row;
    const ptrdiff_t offset =
        (ptrdiff_t)time * port.sequence.step_stride + (ptrdiff_t)index * port.sequence.row_stride;
    return (char *)port.sequence.data + offset * (ptrdiff_t)size;
}

/* As many steps as the lane has room for. `live` is the count at any earlier step. */
static lstmext_run_shape next_run(const sweep *over, size_t visited, size_t live) {
    const lstmext_row *rows = over->block.rows;
    lstmext_run_shape run = {.live = over->lane->live};
    for (; visited < over->steps; visited++) {
        const size_t time = time_of(over, visited);
        while (live < over->block.count && rows[live].length > time) live++;
        while (rows[live - 1].length <= time) live--;
        if (run.rows + live > over->lane->plan->run_rows) break;
        run.live[run.steps++] = live;
        run.rows += live;
    }
    return run;
}

static void gather(const sweep *over, size_t visited, const lstmext_run_shape *run, lstmext_port from,
                   lstmext_rows stack) {
    const lstmext_model *model = over->lane->model;
    const char *table = from.callers ? model->embedding : NULL;
    const size_t size = over->element_size, bytes = over->phase->input_width * size;
    char *to = stack.data;
    for (size_t step = 0; step < run->steps; step++)
        for (size_t row = 0; row < run->live[step]; row++, to += stack.stride * size) {
            const size_t time = time_of(over, visited + step);
            const void *vector = vector_at(over, from, time, row, table ? sizeof(int64_t) : size);
            memcpy(to, table ? table + (size_t)*(const int64_t *)vector * bytes : vector, bytes);
        }
}

static void write_vector(const sweep *over, lstmext_port to, size_t time, size_t row, const void *vector) {
    const size_t size = over->element_size, width = over->pass->ops[over->pass->op_count - 1].width;
    memcpy(vector_at(over, to, time, row, size) + over->pass->column * size, vector, width * size);
}

static void scatter(const sweep *over, size_t visited, const lstmext_run_shape *run, lstmext_rows stack,
                    lstmext_port to) {
    const char *from = stack.data;
    for (size_t step = 0; step < run->steps; step++)
        for (size_t row = 0; row < run->live[step]; row++, from += stack.stride * over->element_size) {
            const size_t last = over->block.rows[row].length - 1, read_at = time_of(over, visited + step);
            const size_t time = over->phase->reverse_output ? last - read_at : read_at;
            if (over->phase->keep == LSTMEXT_KEEP_ALL)
                write_vector(over, to, time, row, from);
            else if (time == last)
                write_vector(over, to, 0, row, from);
        }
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

/* One cell's h or c: its rows in the lane, and the caller's (cells, batch, widest) arrays. */
typedef struct {
    lstmext_rows rows;
    const void *initial;
    void *final;
    size_t cell, width, widest;
} state_part;

static void load_state(const sweep *over, const state_part *part) {
    const lstmext_model *model = over->lane->model;
    for (size_t row = 0; row < over->block.count; row++) {
        const size_t at = part->cell * over->lane->call->batch + over->block.rows[row].index;
        void *to = lstmext_rows_at(model, part->rows, row, 0).data;
        memset(to, 0, part->rows.stride * over->element_size);
        if (part->initial)
            memcpy(to, lstmext_offset(model, part->initial, at * part->widest),
                   part->width * over->element_size);
    }
}

static void store_state(const sweep *over, const state_part *part) {
    const lstmext_model *model = over->lane->model;
    for (size_t row = 0; row < over->block.count; row++) {
        const size_t at = part->cell * over->lane->call->batch + over->block.rows[row].index;
        void *to = lstmext_offset(model, part->final, at * part->widest);
        memcpy(to, lstmext_rows_at(model, part->rows, row, 0).data, part->width * over->element_size);
        memset(lstmext_offset(model, to, part->width), 0, (part->widest - part->width) * over->element_size);
    }
}

static void for_each_state(const sweep *over, void (*move)(const sweep *, const state_part *)) {
    const lstmext_lane *lane = over->lane;
    const lstmext_call *call = lane->call;
    for (const lstmext_op *op = over->pass->ops; op < over->pass->ops + over->pass->op_count; op++) {
        if (op->kind != OP_CELL) continue;
        const lstmext_cell *cell = &op->cell;
        move(over, &(state_part){lstmext_state_of(lane, lane->h, cell), call->h0, call->h, cell->index,
                                 op->width, lane->model->widest_h});
        move(over, &(state_part){lstmext_state_of(lane, lane->c, cell), call->c0, call->c, cell->index,
                                 cell->settings.hidden, lane->model->widest_c});
    }
}

void lstmext_run_pass(lstmext_lane *lane, const lstmext_phase *phase, const lstmext_pass *pass,
                      lstmext_block block, lstmext_port from, lstmext_port to) {
    const sweep over = {lane, phase, pass, block, block.rows[0].length, lane->model->kernels->element_size};
    const bool keep_final = phase->keep == LSTMEXT_KEEP_FINAL;
    for_each_state(&over, load_state);
    for (size_t visited = 0, live = 1; visited < over.steps;) {
        if (visited > 0 && lstmext_should_stop(lane->team)) return;
        const lstmext_run_shape run = next_run(&over, visited, live);
        gather(&over, visited, &run, from, lane->stacks[0]);
        const lstmext_rows result = apply_ops(lane, pass, &run);
        if (to.sequence.data && !keep_final) scatter(&over, visited, &run, result, to);
        visited += run.steps;
        lane->sweeps += run.steps;
        live = run.live[run.steps - 1];
    }
    for_each_state(&over, store_state);

    if (!to.sequence.data || !keep_final) return;
    const lstmext_rows h = lstmext_state_of(lane, lane->h, &pass->ops[pass->op_count - 1].cell);
    for (size_t row = 0; row < block.count; row++)
        write_vector(&over, to, 0, row, lstmext_rows_at(lane->model, h, row, 0).data);
}
