#include "run/scratch.h"

#include <stdlib.h>

/* Hands out pieces of the workspace. Past its end it only measures. */
typedef struct {
    const lstmext_workspace *workspace;
    size_t bytes; /* SIZE_MAX after an overflow */
} arena;

static void *take(arena *from, size_t count, size_t size) {
    const size_t start = from->bytes;
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2 || start > SIZE_MAX / 4)
        from->bytes = SIZE_MAX;
    else
        from->bytes += round_up(bytes, CACHE_LINE);
    if (from->bytes > from->workspace->bytes) return NULL;
    return (char *)from->workspace->memory + start;
}

/* Kernels work in whole panels and may read one vector beyond. A stride of an odd number of lines
 * keeps the rows of a tile in different cache sets. */
static lstmext_rows take_rows(arena *from, const lstmext_model *model, size_t rows, size_t width) {
    if (!width) return (lstmext_rows){NULL, 0};
    const size_t size = model->kernels->element_size, panel = lstmext_panel_width(model);
    const size_t padded = ((width + panel - 1) & -panel) * size;
    const size_t stride = (divide_up(padded, CACHE_LINE) | 1) * CACHE_LINE;
    void *data = take(from, rows, stride);
    take(from, 1, CACHE_LINE);
    return (lstmext_rows){data, size == sizeof(float) ? stride / sizeof(float) : stride / sizeof(double)};
}

static lstmext_rows *take_run_slots(arena *from, const lstmext_model *model, const lstmext_call *call,
                                    const lstmext_plan *plan) {
    lstmext_rows *slots = take(from, model->count.run_slots, sizeof *slots);
    for (size_t at = 0; at < model->count.run_slots; at++) {
        const lstmext_slot *slot = &model->run_slots[at];
        const size_t rows = slot->clock == VECTOR_CLOCK ? plan->block_rows : plan->run_rows;
        const lstmext_rows taken = take_rows(from, model, rows, slot->widths[call->y != NULL]);
        if (slots) slots[at] = taken;
    }
    return slots;
}

static lstmext_sequence *take_between(arena *from, const lstmext_model *model, const lstmext_call *call,
                                      const lstmext_plan *plan) {
    lstmext_sequence *slots = take(from, model->count.between_slots, sizeof *slots);
    for (size_t at = 0; at < model->count.between_slots; at++) {
        const lstmext_slot *slot = &model->between_slots[at];
        const size_t width = slot->widths[call->y != NULL], line = CACHE_LINE / sizeof(float);
        /* Attention reads many steps of one row, which must not all fall in the same cache sets. */
        const size_t packed = plan->block_rows * width;
        const size_t step = packed + (model->attends && packed && packed % (2 * line) == 0 ? line : 0);
        void *data =
            take(from, lstmext_all_steps(model, call, slot->clock), step * model->kernels->element_size);
        if (slots)
            slots[at] =
                (lstmext_sequence){data, slot->clock == VECTOR_CLOCK ? 0 : (ptrdiff_t)step, (ptrdiff_t)width};
    }
    return slots;
}

static void take_lane(lstmext_lane *lane, arena *from, const lstmext_model *model, const lstmext_call *call,
                      const lstmext_plan *plan) {
    const size_t rows = plan->block_rows;
    lane->model = model;
    lane->call = call;
    lane->plan = plan;
    lane->threads = plan->split == LSTMEXT_SPLIT_UNITS ? plan->threads : 1;
    lane->steps_taken = from->workspace->steps_taken;
    lane->order = take(from, rows, sizeof *lane->order);
    lane->live = take(from, plan->run_rows, sizeof *lane->live);
    lane->slots = take_run_slots(from, model, call, plan);
    lane->z = take_rows(from, model, plan->run_rows, model->widest_z);
    lane->h = take_rows(from, model, model->cell_count * rows, model->widest_h);
    lane->c = take_rows(from, model, model->cell_count * rows, model->widest_c);
    lane->memory = take_rows(from, model, rows, model->memory_room);
    lane->unprojected = take_rows(from, model, rows, model->widest_c);
    lane->gate_scratch = take_rows(from, model, 4, model->widest_c).data;
    lane->recurrent_sums = take_rows(from, model, rows + 1, model->widest_apart_z);
    lane->rounded_x = take_rows(from, model, lstmext_rounded_rows(model, plan), model->widest_rounded);
    lane->rounded_h = take_rows(from, model, rows, model->widest_rounded);
    if (model->widest_window) {
        lane->windows = take_rows(from, model, plan->window_rows, model->widest_window);
        lane->window_sums = take_rows(from, model, plan->window_rows, model->widest_sums);
    }
    lane->kernel_scratch =
        take_rows(from, model, plan->threads, model->kernel_panels * lstmext_panel_width(model));
    if (!model->widest_masked_x) return;
    lane->visible_x = take_rows(from, model, plan->run_rows, model->widest_masked_x);
    lane->visible_h = take_rows(from, model, rows, model->widest_h);
    lane->visible_c = take_rows(from, model, rows, model->widest_c);
    lane->visible_out = take_rows(from, model, rows, model->widest_h);
}

/* Returns the bytes needed; the pointers are good only if the workspace has that many. */
static size_t carve(lstmext_scratch *scratch, const lstmext_workspace *workspace, const lstmext_model *model,
                    const lstmext_call *call, const lstmext_plan *plan) {
    arena from = {workspace, 0};
    scratch->worker_count = plan->split == LSTMEXT_SPLIT_ROWS ? plan->threads : 1;
    scratch->workers = take(&from, scratch->worker_count, sizeof *scratch->workers);
    scratch->rows = take(&from, call->batch, sizeof *scratch->rows);
    scratch->blocks = take(&from, call->batch, sizeof *scratch->blocks);
    for (size_t index = 0; index < scratch->worker_count; index++) {
        lstmext_worker only_measured;
        lstmext_worker *worker = scratch->workers ? &scratch->workers[index] : &only_measured;
        for (size_t at = 0; at < plan->lanes; at++) take_lane(&worker->lanes[at], &from, model, call, plan);
        worker->between = take_between(&from, model, call, plan);
    }
    return from.bytes;
}

bool lstmext_lay_out(lstmext_scratch *scratch, lstmext_workspace *workspace, const lstmext_model *model,
                     const lstmext_call *call, const lstmext_plan *plan) {
    const size_t bytes = carve(scratch, workspace, model, call, plan);
    if (bytes <= workspace->bytes) return true;
    lstmext_workspace_release(workspace);
    workspace->memory = bytes < SIZE_MAX - CACHE_LINE ? lstmext_allocate_lines(bytes) : NULL;
    if (!workspace->memory) return false;
    workspace->bytes = bytes;
    carve(scratch, workspace, model, call, plan);
    return true;
}

void lstmext_workspace_release(lstmext_workspace *workspace) {
    lstmext_free_lines(workspace->memory);
    *workspace = (lstmext_workspace){0};
}
