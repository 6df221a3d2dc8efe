/* Takes each row's attention a head and a panel of queries at a time. Threads may share those tiles. */
#include "run/sweep.h"

enum { MANY_KEYS = 256 }; /* With these, a tile takes far longer than asking whether to stop. */

typedef struct {
    const lstmext_sweep *sweep;
    const lstmext_op *op;
    const lstmext_row *row;
    size_t query_count, key_count;
} row_job;

static lstmext_steps steps_of(const row_job *job, lstmext_part part, size_t column) {
    if (!part.width) return (lstmext_steps){NULL, 0};
    const size_t size = job->sweep->lane->model->kernels->element_size;
    const lstmext_port port = lstmext_port_of(job->sweep, part, size);
    return (lstmext_steps){lstmext_vector_at(port, 0, job->row) + column * size,
                           port.step_bytes / (ptrdiff_t)size};
}

static void attend_slice(void *context, size_t slice, size_t slices) {
    const row_job *job = context;
    const lstmext_lane *lane = job->sweep->lane;
    const lstmext_model *model = lane->model;
    const lstmext_op_spec *spec = &job->op->spec;
    const size_t panel = lstmext_panel_width(model), tiles = divide_up(job->query_count, panel);
    for (size_t head = 0; head < spec->groups; head++) {
        const size_t column = head * spec->size;
        lstmext_attention tile = {
            .spec = spec,
            .key_count = job->key_count,
            .queries = steps_of(job, spec->source, column),
            .keys = steps_of(job, spec->keys, column),
            .values = steps_of(job, spec->values, head * spec->inner),
            .mask = steps_of(job, spec->other, 0),
            .out = steps_of(job, spec->target, head * spec->inner),
            .additive = job->op->weights ? lstmext_offset(model, job->op->weights, column) : NULL,
            .scratch = lstmext_row_at(model, lane->kernel_scratch, slice),
        };
        /* The slices take turns, since a causal query's work grows with its time. */
        for (size_t at = (slice + head) % slices; at < tiles; at += slices) {
            if (job->key_count >= MANY_KEYS && lstmext_should_stop(lane->team)) return;
            tile.first_query = at * panel;
            tile.query_count = smaller(panel, job->query_count - tile.first_query);
            model->kernels->attend(&tile);
        }
    }
}

void lstmext_attend(const lstmext_sweep *sweep, const lstmext_op *op) {
    const lstmext_lane *lane = sweep->lane;
    const lstmext_op_spec *spec = &op->spec;
    for (const lstmext_row *row = sweep->block.rows; row < sweep->block.rows + sweep->block.count; row++) {
        row_job job = {sweep, op, row, lstmext_length(lane->model, lane->call, spec->clock, row->index),
                       lstmext_length(lane->model, lane->call, spec->key_clock, row->index)};
        if (job.query_count)
            lstmext_share_product(lane, job.query_count,
                                  job.key_count * (spec->keys.width + spec->values.width), attend_slice,
                                  &job);
    }
}
