/* The time loop of one cell. */
#include <math.h>

#include "run/elements.h"
#include "run/lane.h"

typedef struct {
    const lstmext_model *model;
    const lstmext_cell *cell;
    size_t rows, units_at_once;
    bool projected; /* z already holds the bias and the inputs' product */
    bool h_is_zero; /* so its product adds nothing */
    bool descending;
    lstmext_rows x, previous_h, z, c, h;
    lstmext_term input, recurrent; /* x and previous_h, as their matrices take them */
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
    lstmext_product product = {
        .rows = step->rows,
        .first_column = column,
        .columns = (end == cell->settings.hidden ? cell->recurrent.matrix.columns : end * gates) - column,
        .start = z,
        .out = z,
        .term_count = 1,
        .terms = {step->recurrent, step->recurrent},
    };
    if (!step->projected) {
        product.start = (lstmext_rows){lstmext_offset(step->model, cell->input.bias, column), 0};
        product.terms[0] = step->input;
        product.term_count = 2;
    }
    product.term_count -= step->h_is_zero;
    if (product.term_count) lstmext_multiply(step->model, &product);
}

/* Takes one thread's units of one step, a few at a time, so that their sums are finished while hot. */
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
    if (begin >= end) return;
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

static void take_lstm_step(lstmext_lane *lane, step_job *step, lstmext_rows out) {
    const lstmext_cell *cell = step->cell;
    const bool projection = cell->second.matrix.panels;
    step->h = projection ? lane->unprojected : out;
    size_t weights = lstmext_size_of(&cell->recurrent.matrix);
    step->recurrent = lstmext_term_of(&cell->recurrent.matrix, step->previous_h, step->rows, lane->rounded_h);
    if (!step->projected) {
        weights += lstmext_size_of(&cell->input.matrix);
        step->input = lstmext_term_of(&cell->input.matrix, step->x, step->rows, lane->rounded_x);
    }
    lstmext_share_product(lane, step->rows, weights, step_slice, step);
    if (cell->settings.norm_weights) finish_units(step, 0, cell->settings.hidden, step->z);
    if (!projection) return;

    lstmext_apply_dense(lane, &cell->second, step->rows, step->h, out);
    const double clip = cell->settings.options.projection_clip;
    if (!isinf(clip))
        lane->model->kernels->activate(out, out, step->rows, cell->recurrent.matrix.depth,
                                       &(lstmext_activation){LSTMEXT_CLAMP, -clip, clip});
}

static void take_simple_step(lstmext_lane *lane, const step_job *step, lstmext_rows out) {
    const lstmext_cell *cell = step->cell;
    const lstmext_gates gates = {.settings = &cell->settings,
                                 .rows = step->rows,
                                 .units = cell->settings.hidden,
                                 .z = step->z,
                                 .h = out,
                                 .recurrent = lane->recurrent_sums,
                                 .previous_h = step->previous_h};
    lstmext_apply_dense(lane, &cell->recurrent, step->rows, step->previous_h, gates.recurrent);
    if (cell->settings.options.kind == LSTMEXT_GRU_RESET_BEFORE) {
        lane->model->kernels->reset_gates(&gates);
        lstmext_apply_dense(lane, &cell->second, step->rows, out,
                            lstmext_rows_at(lane->model, gates.recurrent, 0, 2 * cell->settings.padded));
    }
    cell->gates(&gates);
}

/* `row` is where the step starts in the run's inputs, and `at` counts the run's steps. */
static inline void take_step(lstmext_lane *lane, step_job *step, lstmext_rows in, size_t row, size_t at,
                             lstmext_rows out) {
    const lstmext_model *model = step->model;
    step->descending = lstmext_alternates(model, step->rows) && (lane->steps_taken + at) % 2;
    if (step->projected)
        step->z = lstmext_rows_at(model, lane->z, row, 0);
    else
        step->x = lstmext_rows_at(model, in, row, 0);
    if (step->cell->settings.options.kind == LSTMEXT_LSTM)
        take_lstm_step(lane, step, out);
    else
        take_simple_step(lane, step, out);
}

static step_job start_run(lstmext_lane *lane, const lstmext_cell *cell, size_t steps, size_t rows,
                          lstmext_rows in) {
    const step_job step = {
        .model = lane->model,
        .cell = cell,
        .projected = lstmext_projects_ahead(lane->model, cell, steps, rows),
        .z = lane->z,
        .c = lstmext_state_of(lane, lane->c, cell),
        .gate_scratch = lane->gate_scratch,
    };
    if (!cell->projected && step.projected && rows)
        lstmext_apply_dense(lane, &cell->input, rows, in, lane->z);
    for (size_t row = 0; cell->projected && in.data && row < rows; row++)
        lane->model->kernels->order_sums(&cell->settings, cell->plain, lstmext_row_at(lane->model, in, row),
                                         lstmext_row_at(lane->model, lane->z, row));
    return step;
}

static void set_rows(step_job *step, size_t rows) {
    step->rows = rows;
    step->units_at_once = lstmext_groups_at_once(step->model, step->cell, rows) * step->model->kernels->lanes;
}

/* A slow cell looks for an interruption at every step, since a run would take too long. */
static bool is_slow(const lstmext_cell *cell) { return lstmext_size_of(&cell->recurrent.matrix) >= 1 << 20; }

/* Steps go in pairs where that pays, unless another thread could take half of each step. */
static bool goes_in_pairs(const lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run) {
    if (!lstmext_repays_pairs(cell, run->steps, run->rows)) return false;
    const size_t threads =
        lane->threads + (lane->plan->assisting && lstmext_has_assistant(lane->team, lane->seat));
    return lstmext_slice_count(lane->model, threads, 1, lstmext_size_of(&cell->recurrent.matrix)) == 1;
}

void lstmext_run_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                      lstmext_rows in, lstmext_rows out, bool h_is_zero) {
    const lstmext_model *model = lane->model;
    const lstmext_rows state = lstmext_state_of(lane, lane->h, cell);
    const size_t width = cell->recurrent.matrix.depth;
    const bool slow = is_slow(cell), in_pairs = goes_in_pairs(lane, cell, run);
    step_job step = start_run(lane, cell, run->steps, run->rows, in);
    const lstmext_lone_row lone = {&cell->recurrent.matrix, run->steps, lane->z, out,
                                   lane->recurrent_sums,    step.c.data};
    for (size_t at = 0, row = 0; at < run->steps; row += run->live[at++]) {
        if (slow && at > 0 && lstmext_should_stop(lane->team)) return;
        /* A step reads h from the output of the one before, until rows join or leave. */
        if (run->live[at] != step.rows) {
            lstmext_copy_rows(model, state, step.previous_h, step.rows, width);
            step.previous_h = state;
            set_rows(&step, run->live[at]);
        }
        const lstmext_rows h = lstmext_rows_at(model, out, row, 0);
        step.h_is_zero = h_is_zero && at == 0;
        if (in_pairs && at > 0)
            model->kernels->lone_row_step(&lone, at);
        else
            take_step(lane, &step, in, row, at, h);
        step.previous_h = h;
    }
    lstmext_copy_rows(model, state, step.previous_h, step.rows, width);
}

/* Copies the rows that a mask lets through together, or back again. Returns how many there are. */
static size_t move_visible(const lstmext_model *model, lstmext_rows mask, size_t rows, lstmext_rows all,
                           lstmext_rows visible, size_t width, bool back) {
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        if (lstmext_number_at(model, lstmext_row_at(model, mask, row)) == 0) continue;
        char *spread = lstmext_row_at(model, all, row), *packed = lstmext_row_at(model, visible, count++);
        lstmext_copy_vector(back ? spread : packed, back ? packed : spread,
                            width * model->kernels->element_size);
    }
    return count;
}

/* Only the unmasked rows of each step are packed together and run, so a masked step costs no product. */
void lstmext_run_masked_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                             lstmext_rows in, lstmext_rows mask, lstmext_rows out) {
    const lstmext_model *model = lane->model;
    const lstmext_rows h = lstmext_state_of(lane, lane->h, cell), c = lstmext_state_of(lane, lane->c, cell);
    const size_t width = cell->recurrent.matrix.depth, hidden = cell->settings.hidden;
    const size_t all = move_visible(model, mask, run->rows, in, lane->visible_x, cell->inputs, false);
    step_job step = start_run(lane, cell, run->steps, all, lane->visible_x);
    step.previous_h = lane->visible_h;
    step.c = lane->visible_c;
    for (size_t at = 0, row = 0, taken = 0; at < run->steps; row += run->live[at++]) {
        if (is_slow(cell) && at > 0 && lstmext_should_stop(lane->team)) return;
        const lstmext_rows visible = lstmext_rows_at(model, mask, row, 0);
        const size_t live = run->live[at],
                     count = move_visible(model, visible, live, h, step.previous_h, width, false);
        if (count) {
            if (count != step.rows) set_rows(&step, count);
            move_visible(model, visible, live, c, step.c, hidden, false);
            take_step(lane, &step, lane->visible_x, taken, at, lane->visible_out);
            move_visible(model, visible, live, c, step.c, hidden, true);
            move_visible(model, visible, live, h, lane->visible_out, width, true);
            taken += count;
        }
        lstmext_copy_rows(model, lstmext_rows_at(model, out, row, 0), h, live, width);
    }
}
