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
    bool backward;
} sweep;

static size_t time_of(const sweep *over, size_t visited) {
    return over->backward ? over->steps - 1 - visited : visited;
}

static char *step_at(lstmext_port port, size_t time, size_t size) {
    return (char *)port.sequence.data + (ptrdiff_t)time * port.sequence.step_stride * (ptrdiff_t)size;
}

static ptrdiff_t row_offset(lstmext_port port, lstmext_block block, size_t row, size_t size) {
    return (ptrdiff_t)(port.callers ? block.rows[row].index : row) * port.sequence.row_stride *
           (ptrdiff_t)size;
}

/* For the short vectors of a small model, calling memcpy would cost more than the copy. */
static inline void copy_vector(char *to, const char *from, size_t bytes) {
    enum { WORD = sizeof(float), PIECE = 16, LONG = 256 };
    if (bytes >= LONG) {
        memcpy(to, from, bytes);
    } else if (bytes >= PIECE) {
        for (size_t at = 0; at + PIECE < bytes; at += PIECE) memcpy(to + at, from + at, PIECE);
        memcpy(to + bytes - PIECE, from + bytes - PIECE, PIECE);
    } else {
        for (size_t at = 0; at < PIECE - WORD; at += WORD)
            if (at < bytes) memcpy(to + at, from + at, WORD);
    }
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

static void gather(sweep over, size_t visited, lstmext_run_shape run, lstmext_port from, lstmext_rows stack) {
    const char *table = from.callers ? over.lane->model->embedding : NULL;
    const size_t bytes = over.phase->input_width * over.element_size;
    const size_t size = table ? sizeof(int64_t) : over.element_size;
    char *to = stack.data;
    for (size_t step = 0; step < run.steps; step++) {
        const char *vectors = step_at(from, time_of(&over, visited + step), size);
        for (size_t row = 0, live = run.live[step]; row < live;
             row++, to += stack.stride * over.element_size) {
            const void *vector = vectors + row_offset(from, over.block, row, size);
            copy_vector(to, table ? table + (size_t)*(const int64_t *)vector * bytes : vector, bytes);
        }
    }
}

/* A pooled sequence has the one step 0. */
static void scatter(sweep over, size_t visited, lstmext_run_shape run, lstmext_rows stack, lstmext_port to) {
    const size_t size = over.element_size, bytes = over.pass->ops[over.pass->op_count - 1].width * size;
    const lstmext_keep keep = over.phase->keep;
    const bool reverse = over.phase->reverse_output;
    const char *from = stack.data;
    to.sequence.data = (char *)to.sequence.data + over.pass->column * size;
    for (size_t step = 0; step < run.steps; step++) {
        const size_t read_at = time_of(&over, visited + step);
        for (size_t row = 0, live = run.live[step]; row < live; row++, from += stack.stride * size) {
            const size_t last = over.block.rows[row].length - 1, time = reverse ? last - read_at : read_at;
            if (keep == LSTMEXT_KEEP_LAST && time != last) continue;
            char *vectors = step_at(to, keep == LSTMEXT_KEEP_ALL ? time : 0, size);
            copy_vector(vectors + row_offset(to, over.block, row, size), from, bytes);
        }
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
    const sweep over = {
        lane, phase, pass, block, block.rows[0].length, lane->model->kernels->element_size, pass->backward};
    const bool keep_final = phase->keep == LSTMEXT_KEEP_FINAL;
    for_each_state(&over, load_state);
    for (size_t visited = 0, live = 1; visited < over.steps;) {
        if (visited > 0 && lstmext_should_stop(lane->team)) return;
        const lstmext_run_shape run = next_run(&over, visited, live);
        gather(over, visited, run, from, lane->stacks[0]);
        const lstmext_rows result = apply_ops(lane, pass, &run);
        if (to.sequence.data && !keep_final) scatter(over, visited, run, result, to);
        visited += run.steps;
        lane->sweeps += run.steps;
        live = run.live[run.steps - 1];
    }
    for_each_state(&over, store_state);

    if (!to.sequence.data || !keep_final) return;
    const lstmext_rows h = lstmext_state_of(lane, lane->h, &pass->ops[pass->op_count - 1].cell);
    scatter(over, 0, (lstmext_run_shape){.steps = 1, .live = &block.count}, h, to);
}
