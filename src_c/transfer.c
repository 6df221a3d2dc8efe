/* Moves vectors between sequences and a lane. Layout, lengths, direction and the embedding all end here, so
 * operations see only stacked rows. */
#include <string.h>

#include "sweep.h"

static char *step_at(lstmext_port port, size_t time, size_t size) {
    return (char *)port.sequence.data +
           (ptrdiff_t)(time & port.time_mask) * port.sequence.step_stride * (ptrdiff_t)size;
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

/* The sweep comes by value so that the compiler knows that the copies can't change it. */
void lstmext_gather(lstmext_sweep sweep, lstmext_run_shape run, lstmext_rows stack) {
    const lstmext_model *model = sweep.lane->model;
    const char *table = sweep.from.callers ? model->embedding : NULL;
    const size_t size = model->kernels->element_size, source_size = table ? sizeof(int64_t) : size;
    const size_t bytes = sweep.input_width * size;
    char *to = stack.data;
    for (size_t step = 0; step < run.steps; step++) {
        const char *vectors = step_at(sweep.from, lstmext_time_of(&sweep, sweep.visited + step), source_size);
        for (size_t row = 0, live = run.live[step]; row < live; row++, to += stack.stride * size) {
            const void *vector = vectors + row_offset(sweep.from, sweep.block, row, source_size);
            copy_vector(to, table ? table + (size_t)*(const int64_t *)vector * bytes : vector, bytes);
        }
    }
}

/* A pooled sequence has the one step 0. */
void lstmext_scatter(lstmext_sweep sweep, lstmext_run_shape run, lstmext_rows stack) {
    const size_t size = sweep.lane->model->kernels->element_size;
    const size_t bytes = sweep.pass.ops[sweep.pass.op_count - 1].width * size;
    const char *from = stack.data;
    for (size_t step = 0; step < run.steps; step++) {
        const size_t read_at = lstmext_time_of(&sweep, sweep.visited + step);
        for (size_t row = 0, live = run.live[step]; row < live; row++, from += stack.stride * size) {
            const size_t last = sweep.block.rows[row].length - 1;
            const size_t time = sweep.reverse_output ? last - read_at : read_at;
            if (sweep.keep == LSTMEXT_KEEP_LAST && time != last) continue;
            char *vectors =
                step_at(sweep.to, sweep.keep == LSTMEXT_KEEP_ALL ? time : 0, size) + sweep.pass.column * size;
            copy_vector(vectors + row_offset(sweep.to, sweep.block, row, size), from, bytes);
        }
    }
}

/* One cell's h or c: its rows in the lane, and the caller's (cells, batch, widest) arrays. */
typedef struct {
    lstmext_rows rows;
    const void *initial;
    void *final;
    size_t cell, width, widest;
} state_part;

static void load_state(const lstmext_sweep *sweep, const state_part *part) {
    const lstmext_model *model = sweep->lane->model;
    for (size_t row = 0; row < sweep->block.count; row++) {
        const size_t at = part->cell * sweep->lane->call->batch + sweep->block.rows[row].index;
        void *to = lstmext_rows_at(model, part->rows, row, 0).data;
        memset(to, 0, part->rows.stride * model->kernels->element_size);
        if (part->initial)
            memcpy(to, lstmext_offset(model, part->initial, at * part->widest),
                   part->width * model->kernels->element_size);
    }
}

static void store_state(const lstmext_sweep *sweep, const state_part *part) {
    const lstmext_model *model = sweep->lane->model;
    for (size_t row = 0; row < sweep->block.count; row++) {
        const size_t at = part->cell * sweep->lane->call->batch + sweep->block.rows[row].index;
        void *to = lstmext_offset(model, part->final, at * part->widest);
        memcpy(to, lstmext_rows_at(model, part->rows, row, 0).data,
               part->width * model->kernels->element_size);
        memset(lstmext_offset(model, to, part->width), 0,
               (part->widest - part->width) * model->kernels->element_size);
    }
}

static void for_each_state(const lstmext_sweep *sweep,
                           void (*move)(const lstmext_sweep *, const state_part *)) {
    const lstmext_lane *lane = sweep->lane;
    const lstmext_call *call = lane->call;
    for (const lstmext_op *op = sweep->pass.ops; op < sweep->pass.ops + sweep->pass.op_count; op++) {
        if (op->kind != OP_CELL) continue;
        const lstmext_cell *cell = &op->cell;
        move(sweep, &(state_part){lstmext_state_of(lane, lane->h, cell), call->h0, call->h, cell->index,
                                  op->width, lane->model->widest_h});
        move(sweep, &(state_part){lstmext_state_of(lane, lane->c, cell), call->c0, call->c, cell->index,
                                  cell->settings.hidden, lane->model->widest_c});
    }
}

void lstmext_load_states(const lstmext_sweep *sweep) { for_each_state(sweep, load_state); }

void lstmext_store_states(const lstmext_sweep *sweep) { for_each_state(sweep, store_state); }
