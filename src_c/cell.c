/* The time loop of one cell. */
#include <math.h>
#include <string.h>

#include "lane.h"

typedef struct {
    const lstmext_model *model;
    const lstmext_cell *cell;
    size_t rows, units_at_once;
    bool projected; /* z already holds the bias and the inputs' product */
    bool descending;
    lstmext_rows x, previous_h, z, c, h;
    void *gate_scratch;
} step_job;

static void finish_units(const step_job *step, size_t first, size_t end, lstmext_rows z) {
    step->cell->gates(&(lstmext_gates){
        .settings = &step->cell->settings,
        .rows = step->rows,
        .first_unit = first,
        .units = end - first,
        .z = z,
        .c = lstmext_rows_at(step->model, step->c, 0, first),
        .h = lstmext_rows_at(step->model, step->h, 0, first),
        .scratch = step->gate_scratch,
    });
}

static void sum_units(const step_job *step, size_t first, size_t end, lstmext_rows z) {
    const lstmext_cell *cell = step->cell;
    const size_t gates = cell->settings.gates, column = first * gates;
    const lstmext_term recurrent = {step->previous_h, &cell->recurrent};
    lstmext_product product = {
        .rows = step->rows,
        .first_column = column,
        .columns = (end == cell->settings.hidden ? cell->recurrent.columns : end * gates) - column,
        .start = z,
        .out = z,
        .term_count = 1,
        .terms = {recurrent, recurrent},
    };
    if (!step->projected) {
        product.start = (lstmext_rows){lstmext_offset(step->model, cell->input.bias, column), 0};
        product.terms[0] = (lstmext_term){step->x, &cell->input.matrix};
        product.term_count = 2;
    }
    lstmext_multiply(step->model, &product);
}

/* One thread's units of one step, a few at a time, so that their sums are finished while hot. */
static void step_slice(void *context, size_t slice, size_t slices) {
    const step_job *step = context;
    const lstmext_gate_settings *settings = &step->cell->settings;
    size_t begin = 0, end = settings->hidden;
    if (slices > 1) {
        /* A panel's worth of units starts on a panel whatever the number of gates. */
        const size_t grain = lstmext_panel_width(step->model), grains = divide_up(end, grain);
        begin = grains * slice / slices * grain;
        end = smaller(end, grains * (slice + 1) / slices * grain);
    }
    /* Layer norm needs all of a row's sums at once; otherwise each piece may overwrite the last. */
    const bool keep_sums = step->projected || settings->norm_weights;
    const size_t size = step->units_at_once, pieces = end - begin <= size ? 1 : divide_up(end - begin, size);
    for (size_t piece = 0; piece < pieces; piece++) {
        const size_t first = begin + size * (step->descending ? pieces - 1 - piece : piece);
        const size_t last = smaller(first + size, end);
        const size_t column = (keep_sums ? first : begin) * settings->gates;
        const lstmext_rows z = lstmext_rows_at(step->model, step->z, 0, column);
        sum_units(step, first, last, z);
        if (!settings->norm_weights) finish_units(step, first, last, z);
    }
}

static void take_step(lstmext_lane *lane, step_job *step, lstmext_rows out) {
    const lstmext_cell *cell = step->cell;
    const bool projection = cell->projection.matrix.panels;
    step->h = projection ? lane->unprojected : out;
    const size_t depth = cell->recurrent.depth + (step->projected ? 0 : cell->input.matrix.depth);
    lstmext_share_product(lane, step->rows, depth * cell->recurrent.columns, step_slice, step);
    if (cell->settings.norm_weights) finish_units(step, 0, cell->settings.hidden, step->z);
    if (!projection) return;

    lstmext_apply_dense(lane, &cell->projection, step->rows, step->h, out);
    const double clip = cell->settings.options.projection_clip;
    if (!isinf(clip))
        lane->model->kernels->activate(out, step->rows, cell->recurrent.depth,
                                       &(lstmext_activation){LSTMEXT_CLAMP, -clip, clip});
}

static void save_h(const step_job *step, lstmext_rows state) {
    for (size_t row = 0; row < step->rows; row++)
        memcpy(lstmext_rows_at(step->model, state, row, 0).data,
               lstmext_rows_at(step->model, step->previous_h, row, 0).data,
               step->cell->recurrent.depth * step->model->kernels->element_size);
}

void lstmext_run_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                      lstmext_rows in, lstmext_rows out) {
    const lstmext_model *model = lane->model;
    const lstmext_rows state = lstmext_state_of(lane, lane->h, cell);
    step_job step = {
        .model = model,
        .cell = cell,
        .projected = lstmext_projects_ahead(model, cell, run->steps, run->rows),
        .z = lane->z,
        .c = lstmext_state_of(lane, lane->c, cell),
        .gate_scratch = lane->gate_scratch,
    };
    if (step.projected) lstmext_apply_dense(lane, &cell->input, run->rows, in, lane->z);

    /* A run of such a cell can take too long to leave an interruption waiting. */
    const bool slow = cell->recurrent.depth * cell->recurrent.columns >= 1 << 20;
    for (size_t at = 0, row = 0; at < run->steps; row += run->live[at++]) {
        if (slow && at > 0 && lstmext_should_stop(lane->team)) return;
        /* A step reads h from the output of the one before, until rows join or leave. */
        if (run->live[at] != step.rows) {
            save_h(&step, state);
            step.previous_h = state;
            step.rows = run->live[at];
            step.units_at_once = lstmext_groups_at_once(model, cell, step.rows) * model->kernels->lanes;
        }
        step.descending = lstmext_alternates(model, step.rows) && (lane->steps_taken + at) % 2;
        step.x = lstmext_rows_at(model, in, row, 0);
        if (step.projected) step.z = lstmext_rows_at(model, lane->z, row, 0);
        const lstmext_rows h = lstmext_rows_at(model, out, row, 0);
        take_step(lane, &step, h);
        step.previous_h = h;
    }
    save_h(&step, state);
}
