/* Cuts a tiny cell's run into stretches of the same rows, for the kernels that own the time loop. */
#include "run/elements.h"
#include "run/lane.h"

static lstmext_stretch rows_from(const lstmext_model *model, lstmext_stretch stretch, size_t first) {
    lstmext_rows *const parts[] = {&stretch.x, &stretch.h, &stretch.previous_h, &stretch.c, &stretch.y};
    for (size_t at = 0; at < 4u + (stretch.head != NULL); at++)
        *parts[at] = lstmext_rows_at(model, *parts[at], first, 0);
    stretch.rows -= first;
    return stretch;
}

static void take_stretch(const lstmext_lane *lane, lstmext_stretch *stretch, const lstmext_dense *head) {
    const lstmext_model *model = lane->model;
    const size_t across = lstmext_rows_across(model, stretch->cell, stretch->rows);
    if (!across) {
        model->kernels->tiny_steps(stretch);
        return;
    }
    stretch->head = NULL;
    if (across < stretch->rows) {
        const lstmext_stretch rest = rows_from(model, *stretch, across);
        model->kernels->tiny_steps(&rest);
    }
    stretch->rows = across;
    model->kernels->steps_across(stretch);
    if (head) lstmext_apply_dense(lane, head, stretch->steps * stretch->step_rows, stretch->h, stretch->y);
}

void lstmext_run_tiny_cell(lstmext_lane *lane, const lstmext_cell *cell, const lstmext_run_shape *run,
                           lstmext_rows in, lstmext_rows out, const lstmext_dense *head, lstmext_rows y) {
    const lstmext_model *model = lane->model;
    const lstmext_rows state = lstmext_state_of(lane, lane->h, cell);
    for (size_t at = 0, row = 0; at < run->steps;) {
        const size_t rows = run->live[at], left = run->steps - at;
        /* Rows only join or only leave, so the same number at the end means no change on the way. */
        size_t steps = run->live[run->steps - 1] == rows ? left : 1;
        while (steps < left && run->live[at + steps] == rows) steps++;
        lstmext_stretch stretch = {.cell = &cell->tiny,
                                   .steps = steps,
                                   .rows = rows,
                                   .step_rows = rows,
                                   .x = lstmext_rows_at(model, in, row, 0),
                                   .h = lstmext_rows_at(model, out, row, 0),
                                   .previous_h = state,
                                   .c = lstmext_state_of(lane, lane->c, cell),
                                   .head = head ? &head->matrix : NULL,
                                   .head_bias = head ? head->bias : NULL,
                                   .y = head ? lstmext_rows_at(model, y, row, 0) : y};
        take_stretch(lane, &stretch, head);
        at += steps;
        row += steps * rows;
        lstmext_copy_rows(model, state, lstmext_rows_at(model, out, row - rows, 0), rows, cell->tiny.hidden);
    }
}
