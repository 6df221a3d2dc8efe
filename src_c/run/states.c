/* Moves what operations carry between the caller's arrays and a lane, at the two ends of a sweep. */
#include "run/elements.h"
#include "run/sweep.h"

static size_t bytes_of(const lstmext_sweep *sweep, size_t elements) {
    return elements * sweep->lane->model->kernels->element_size;
}

static char *stored_vector(const lstmext_sweep *sweep, lstmext_part part, const lstmext_row *row) {
    return lstmext_vector_at(lstmext_port_of(sweep, part, bytes_of(sweep, 1)), 0, row);
}

static size_t state_row(const lstmext_sweep *sweep, const lstmext_row *row) {
    const int64_t *places = sweep->lane->call->state_rows;
    return places ? (size_t)places[row->index] : row->index;
}

static const char *memory_before(const lstmext_sweep *sweep, const lstmext_op *op, const lstmext_row *row) {
    const lstmext_model *model = sweep->lane->model;
    const void *given = sweep->lane->call->memory0;
    return lstmext_offset(model, given ? given : model->memory,
                          (given ? state_row(sweep, row) * model->count.memory : 0) + op->spec.memory);
}

/* Returns NULL if the call does not want its memory back. */
static char *memory_after(const lstmext_sweep *sweep, const lstmext_op *op, const lstmext_row *row) {
    const lstmext_model *model = sweep->lane->model;
    void *wanted = sweep->lane->call->memory;
    return wanted
               ? lstmext_offset(model, wanted, state_row(sweep, row) * model->count.memory + op->spec.memory)
               : NULL;
}

static char *memory_in_lane(const lstmext_sweep *sweep, const lstmext_op *op, size_t place) {
    return lstmext_rows_at(sweep->lane->model, sweep->lane->memory, place, op->memory_at).data;
}

/* ---- Cells ---- */

/* One cell's h or c: its rows in the lane, and the caller's (cells, batch, widest) arrays. */
typedef struct {
    lstmext_rows rows;
    const void *initial;
    void *final;
    size_t width, widest;
} state_part;

static state_part part_of(const lstmext_sweep *sweep, const lstmext_op *op, size_t which) {
    const lstmext_lane *lane = sweep->lane;
    const lstmext_call *call = lane->call;
    const lstmext_rows rows = lstmext_state_of(lane, which ? lane->c : lane->h, &op->cell);
    if (!which) return (state_part){rows, call->h0, call->h, op->spec.target.width, lane->model->widest_h};
    return (state_part){rows, call->c0, call->c, op->spec.cell.kind == LSTMEXT_LSTM ? op->spec.size : 0,
                        lane->model->widest_c};
}

static size_t entry_of(const lstmext_sweep *sweep, const lstmext_op *op, const lstmext_row *row) {
    const lstmext_call *call = sweep->lane->call;
    return op->cell.index * (call->state_rows ? call->state_batch : call->batch) + state_row(sweep, row);
}

static void load_cell(const lstmext_sweep *sweep, const lstmext_op *op, size_t which) {
    const lstmext_model *model = sweep->lane->model;
    const state_part part = part_of(sweep, op, which);
    const lstmext_part computed = op->spec.initial[which];
    for (size_t place = 0; place < sweep->block.count; place++) {
        const lstmext_row *row = &sweep->block.rows[place];
        char *to = memset(lstmext_row_at(model, part.rows, place), 0, bytes_of(sweep, part.rows.stride));
        if (computed.width && lstmext_number_at(model, memory_before(sweep, op, row)) == 0)
            lstmext_copy_vector(to, stored_vector(sweep, computed, row), bytes_of(sweep, part.width));
        else if (part.initial)
            lstmext_copy_vector(to,
                                lstmext_offset(model, part.initial, entry_of(sweep, op, row) * part.widest),
                                bytes_of(sweep, part.width));
    }
}

static void store_cell(const lstmext_sweep *sweep, const lstmext_op *op, size_t which) {
    const lstmext_model *model = sweep->lane->model;
    const state_part part = part_of(sweep, op, which);
    const lstmext_part final = op->spec.final[which];
    for (size_t place = 0; place < sweep->block.count; place++) {
        const lstmext_row *row = &sweep->block.rows[place];
        const char *from = lstmext_row_at(model, part.rows, place);
        if (final.width)
            lstmext_copy_vector(stored_vector(sweep, final, row), from, bytes_of(sweep, final.width));
        if (!part.final) continue;
        char *to = lstmext_offset(model, part.final, entry_of(sweep, op, row) * part.widest);
        lstmext_copy_vector(to, from, bytes_of(sweep, part.width));
        if (part.width < part.widest)
            memset(to + bytes_of(sweep, part.width), 0, bytes_of(sweep, part.widest - part.width));
        if (op->spec.initial[which].width && sweep->lane->call->memory)
            lstmext_fill(model, memory_after(sweep, op, row), 1, 1);
    }
}

/* ---- The other operations, a row at a time ---- */

static size_t padded_bytes(const lstmext_sweep *sweep, const lstmext_op *op) {
    return bytes_of(sweep, round_up(op->spec.source.width, sweep->lane->model->kernels->lanes));
}

static void load_row(const lstmext_sweep *sweep, const lstmext_op *op, size_t place) {
    const lstmext_row *row = &sweep->block.rows[place];
    const size_t bytes = bytes_of(sweep, op->spec.source.width);
    if (op->spec.primitive == LSTMEXT_WRITE) {
        memset(stored_vector(sweep, op->spec.target, row), 0, bytes);
        return;
    }
    const char *from = memory_before(sweep, op, row);
    char *to = memory_in_lane(sweep, op, place);
    lstmext_copy_vector(to, from,
                        op->spec.primitive == LSTMEXT_RECALL ? lstmext_history_of(op) * bytes : bytes);
    if (op->spec.primitive == LSTMEXT_ACCUMULATE && op->spec.operation == LSTMEXT_ADD)
        lstmext_copy_vector(to + padded_bytes(sweep, op), from + bytes, bytes);
}

static void store_row(const lstmext_sweep *sweep, const lstmext_op *op, size_t place) {
    const lstmext_row *row = &sweep->block.rows[place];
    const size_t bytes = bytes_of(sweep, op->spec.source.width);
    const char *from = memory_in_lane(sweep, op, place);
    char *to = memory_after(sweep, op, row);
    if (op->spec.final[0].width)
        lstmext_copy_vector(stored_vector(sweep, op->spec.final[0], row), from, bytes);
    if (to && op->spec.primitive == LSTMEXT_RECALL) {
        const size_t all = lstmext_history_of(op) * bytes,
                     newer = row->length % lstmext_history_of(op) * bytes;
        lstmext_copy_vector(to, from + newer, all - newer);
        lstmext_copy_vector(to + all - newer, from, newer);
    } else if (to) {
        lstmext_copy_vector(to, from, bytes);
        if (op->spec.operation == LSTMEXT_ADD)
            lstmext_copy_vector(to + bytes, from + padded_bytes(sweep, op), bytes);
    }
}

static bool remembers(const lstmext_op *op) {
    return op->spec.primitive == LSTMEXT_RECALL || op->spec.primitive == LSTMEXT_ACCUMULATE;
}

void lstmext_load_states(const lstmext_sweep *sweep) {
    for (const lstmext_op *op = sweep->ops; op < sweep->end; op++)
        if (op->spec.primitive == LSTMEXT_RECUR)
            for (size_t which = 0; which < 2; which++) load_cell(sweep, op, which);
        else if ((remembers(op) || op->spec.one_step) && lstmext_is_needed(sweep, op))
            for (size_t place = 0; place < sweep->block.count; place++) load_row(sweep, op, place);
}

void lstmext_store_states(const lstmext_sweep *sweep) {
    for (const lstmext_op *op = sweep->ops; op < sweep->end; op++)
        if (op->spec.primitive == LSTMEXT_RECUR)
            for (size_t which = 0; which < 2; which++) store_cell(sweep, op, which);
        else if (remembers(op) && lstmext_is_needed(sweep, op))
            for (size_t place = 0; place < sweep->block.count; place++) store_row(sweep, op, place);
}
