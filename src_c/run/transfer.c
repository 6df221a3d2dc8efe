/* Moves vectors between stored buffers and a lane. Layout, lengths, direction, windows and embeddings all end
 * here, so the other operations see only stacked rows. */
#include <math.h>

#include "run/elements.h"
#include "run/sweep.h"

/* Where a read finds its vectors. */
typedef struct {
    lstmext_port steps; /* the vectors themselves, or the tokens that choose them */
    const char *table;
    size_t table_bytes; /* of a row */
} source;

static source source_of(const lstmext_sweep *sweep, const lstmext_op_spec *spec) {
    const lstmext_model *model = sweep->lane->model;
    const size_t size = model->kernels->element_size;
    const lstmext_port values = lstmext_port_of(sweep, spec->source, size);
    if (!spec->other.width) return (source){values, NULL, 0};
    return (source){lstmext_port_of(sweep, spec->other, sizeof(int64_t)), values.data,
                    model->constants[spec->source.number].width * size};
}

static inline const char *vector_from(source from, size_t time, const lstmext_row *row) {
    const char *found = lstmext_vector_at(from.steps, time, row);
    return from.table ? from.table + (size_t)*(const int64_t *)found * from.table_bytes : found;
}

static ptrdiff_t first_tap(const lstmext_taps *taps, ptrdiff_t source_steps, ptrdiff_t steps) {
    const ptrdiff_t needed = (steps - 1) * taps->stride + (ptrdiff_t)(taps->size - 1) * taps->dilation + 1;
    const ptrdiff_t lacking = needed > source_steps ? needed - source_steps : 0;
    switch (taps->anchor) {
    case LSTMEXT_END: return taps->offset + source_steps - steps;
    case LSTMEXT_LAST: return taps->offset + source_steps - 1;
    case LSTMEXT_SAME: return taps->offset - lacking / 2;
    case LSTMEXT_SAME_LOWER: return taps->offset - (lacking + 1) / 2;
    case LSTMEXT_START: break;
    }
    return taps->offset;
}

/* Returns the step that pads a sequence at `time`. */
static size_t padding_step(lstmext_pad_mode mode, ptrdiff_t time, ptrdiff_t length) {
    if (mode == LSTMEXT_EDGE || length == 1) return time < 0 ? 0 : (size_t)length - 1;
    const ptrdiff_t period = mode == LSTMEXT_WRAP ? length : 2 * (length - (mode == LSTMEXT_REFLECT));
    const ptrdiff_t place = (time % period + period) % period;
    return (size_t)(place < length ? place : period - place - (mode == LSTMEXT_SYMMETRIC));
}

/* This goes a row at a time, since each has its own ends. */
static void read_taps(const lstmext_sweep *sweep, const lstmext_op_spec *spec, lstmext_run_shape run,
                      lstmext_rows to) {
    const lstmext_model *model = sweep->lane->model;
    const source from = source_of(sweep, spec);
    const lstmext_taps taps = spec->taps;
    const size_t size = model->kernels->element_size, width = spec->source.width;
    const size_t pitch = spec->pitch * size, hop = spec->hop * size;
    const bool are_neighbours = !from.table && !hop && pitch == width * size &&
                                taps.dilation * from.steps.step_bytes == (ptrdiff_t)pitch;
    const ptrdiff_t last_tap = (ptrdiff_t)(taps.size - 1) * taps.dilation;
    for (size_t place = 0; place < sweep->block.count; place++) {
        const lstmext_row row = sweep->block.rows[place];
        const size_t length = lstmext_length(model, sweep->lane->call, spec->clock, row.index);
        const ptrdiff_t first = first_tap(&taps, (ptrdiff_t)length, (ptrdiff_t)row.length);
        for (size_t step = 0, stacked = place; step < run.steps; stacked += run.live[step++]) {
            if (place >= run.live[step]) continue;
            const size_t time = lstmext_time_of(sweep, step);
            char *target = (char *)to.data + stacked * to.stride * size;
            ptrdiff_t tapped = first + (ptrdiff_t)time * taps.stride;
            if (are_neighbours && tapped >= 0 && tapped + last_tap < (ptrdiff_t)length) {
                lstmext_copy_vector(target, vector_from(from, (size_t)tapped, &row), taps.size * pitch);
                continue;
            }
            for (size_t tap = 0; tap < taps.size; tap++, tapped += taps.dilation, target += pitch)
                if (tapped >= 0 && (size_t)tapped < length)
                    lstmext_copy_vector(target, vector_from(from, (size_t)tapped, &row) + time * hop,
                                        width * size);
                else if (taps.mode != LSTMEXT_FILL && length)
                    lstmext_copy_vector(
                        target, vector_from(from, padding_step(taps.mode, tapped, (ptrdiff_t)length), &row),
                        width * size);
                else
                    lstmext_fill(model, target, width, taps.fill);
        }
    }
}

/* The steps of a lone row are evenly spaced on both sides. Sound has one float in each. */
static void copy_steps(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step, size_t steps,
                       size_t bytes) {
    if (bytes == sizeof(float))
        for (ptrdiff_t step = 0; step < (ptrdiff_t)steps; step++)
            memcpy(to + step * to_step, from + step * from_step, sizeof(float));
    else
        for (ptrdiff_t step = 0; step < (ptrdiff_t)steps; step++)
            lstmext_copy_vector(to + step * to_step, from + step * from_step, bytes);
}

static ptrdiff_t next_step(const lstmext_sweep *sweep, lstmext_port port) {
    return sweep->pass->backward ? -port.step_bytes : port.step_bytes;
}

void lstmext_read(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run, lstmext_rows to) {
    if (!op->plain) {
        read_taps(sweep, &op->spec, run, to);
        return;
    }
    const source from = source_of(sweep, &op->spec);
    const lstmext_row *rows = sweep->block.rows;
    const size_t size = sweep->lane->model->kernels->element_size, bytes = op->spec.source.width * size;
    char *target = to.data;
    if (sweep->block.count == 1 && !from.table) {
        copy_steps(target, (ptrdiff_t)(to.stride * size),
                   lstmext_vector_at(from.steps, lstmext_time_of(sweep, 0), rows),
                   next_step(sweep, from.steps), run.steps, bytes);
        return;
    }
    for (size_t step = 0; step < run.steps; step++) {
        const size_t time = lstmext_time_of(sweep, step);
        for (size_t row = 0, live = run.live[step]; row < live; row++, target += to.stride * size)
            lstmext_copy_vector(target, vector_from(from, time, &rows[row]), bytes);
    }
}

/* Takes a plain read straight to the lane's z. A table's next row is seldom cached, so it is fetched
 * meanwhile. */
void lstmext_read_sums(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                       const lstmext_cell *cell) {
    const lstmext_model *model = sweep->lane->model;
    const source from = source_of(sweep, &op->spec);
    const char *waiting = NULL;
    size_t done = 0;
    for (size_t step = 0; step < run.steps; step++)
        for (size_t row = 0; row < run.live[step]; row++) {
            const char *next = vector_from(from, lstmext_time_of(sweep, step), &sweep->block.rows[row]);
            for (size_t at = 0; from.table && at < cell->inputs * model->kernels->element_size;
                 at += CACHE_LINE)
                __builtin_prefetch(next + at);
            if (waiting)
                model->kernels->order_sums(&cell->settings, cell->plain, waiting,
                                           lstmext_row_at(model, sweep->lane->z, done++));
            waiting = next;
        }
    model->kernels->order_sums(&cell->settings, cell->plain, waiting,
                               lstmext_row_at(model, sweep->lane->z, done));
}

void lstmext_write(const lstmext_sweep *sweep, const lstmext_op *op, lstmext_run_shape run,
                   lstmext_rows from) {
    const size_t size = sweep->lane->model->kernels->element_size, bytes = op->spec.source.width * size;
    const lstmext_port to = lstmext_port_of(sweep, op->spec.target, size);
    const lstmext_row *rows = sweep->block.rows;
    const bool one_step = op->spec.one_step;
    const ptrdiff_t kept = op->spec.step;
    const char *vector = from.data;
    if (sweep->block.count == 1 && !one_step) {
        copy_steps(lstmext_vector_at(to, lstmext_time_of(sweep, 0), rows), next_step(sweep, to), vector,
                   (ptrdiff_t)(from.stride * size), run.steps, bytes);
        return;
    }
    for (size_t step = 0; step < run.steps; step++) {
        const size_t time = lstmext_time_of(sweep, step);
        for (size_t row = 0, live = run.live[step]; row < live; row++, vector += from.stride * size)
            if (!one_step || (ptrdiff_t)time == kept + (kept < 0 ? (ptrdiff_t)rows[row].length : 0))
                lstmext_copy_vector(lstmext_vector_at(to, time, &rows[row]), vector, bytes);
    }
}

void lstmext_gather(const lstmext_model *model, const lstmext_op *op, size_t rows, lstmext_rows from,
                    lstmext_rows to) {
    const size_t width = op->spec.target.width;
    const int64_t *indices = op->indices;
    for (size_t row = 0; row < rows; row++) {
        const void *in = lstmext_row_at(model, from, row);
        void *out = lstmext_row_at(model, to, row);
        if (model->kernels->element_size == sizeof(float))
            for (size_t at = 0; at < width; at++) ((float *)out)[at] = ((const float *)in)[indices[at]];
        else
            for (size_t at = 0; at < width; at++) ((double *)out)[at] = ((const double *)in)[indices[at]];
    }
}

void lstmext_look_up(const lstmext_model *model, const lstmext_op_spec *spec, size_t rows, lstmext_rows from,
                     lstmext_rows to) {
    const void *table = model->constants[spec->other.number].values;
    const size_t width = spec->other.width;
    for (size_t row = 0; row < rows; row++)
        for (size_t at = 0; at < spec->source.width; at++) {
            const double number = lstmext_number_at(model, lstmext_rows_at(model, from, row, at).data);
            void *target = lstmext_rows_at(model, to, row, at * width).data;
            if (number > -1 && number < (double)spec->size)
                lstmext_copy_vector(target, lstmext_offset(model, table, (size_t)number * width),
                                    width * model->kernels->element_size);
            else
                lstmext_fill(model, target, width, NAN);
        }
}
