#include "scratch.h"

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
    const size_t size = model->kernels->element_size, panel = lstmext_panel_width(model);
    const size_t padded = ((width + panel - 1) & -panel) * size;
    const size_t stride = (divide_up(padded, CACHE_LINE) | 1) * CACHE_LINE;
    void *data = take(from, rows, stride);
    take(from, 1, CACHE_LINE);
    return (lstmext_rows){data, size == sizeof(float) ? stride / sizeof(float) : stride / sizeof(double)};
}

static lstmext_sequence take_sequence(arena *from, const lstmext_model *model, size_t steps, size_t rows,
                                      size_t width) {
    void *data = take(from, steps, rows * width * model->kernels->element_size);
    return (lstmext_sequence){data, (ptrdiff_t)(rows * width), (ptrdiff_t)width};
}

static void take_lane(lstmext_lane *lane, arena *from, const lstmext_model *model, const lstmext_call *call,
                      const lstmext_plan *plan) {
    const size_t state_rows = model->cell_count * plan->block_rows;
    lane->model = model;
    lane->call = call;
    lane->plan = plan;
    lane->threads = plan->split == SPLIT_UNITS ? plan->threads : 1;
    lane->steps_taken = from->workspace->steps_taken;
    lane->live = take(from, plan->run_rows, sizeof *lane->live);
    for (size_t at = 0; at < 2; at++)
        lane->stacks[at] =
            take_rows(from, model, plan->run_rows, call->y.data ? model->widest_row : model->widest_body_row);
    lane->z = take_rows(from, model, plan->run_rows, model->widest_z);
    lane->h = take_rows(from, model, state_rows, model->widest_h);
    lane->c = take_rows(from, model, state_rows, model->widest_c);
    lane->unprojected = take_rows(from, model, plan->block_rows, model->widest_c);
    lane->gate_scratch = take_rows(from, model, 4, model->widest_c).data;
    lane->ring = take_sequence(from, model, plan->ring_steps, plan->block_rows, model->widest_body_row);
}

/* The sequence that phases `first`, `first + 2` and so on hand to their successors. */
static lstmext_sequence take_between(arena *from, const lstmext_model *model, const lstmext_call *call,
                                     const lstmext_plan *plan, size_t first) {
    size_t width = 0, steps = 1;
    for (size_t at = first; at + 1 < lstmext_phases_needed(model, call); at += 2) {
        width = larger(width, model->phases[at].width);
        if (model->phases[at].keep == LSTMEXT_KEEP_ALL) steps = larger(steps, call->steps);
    }
    return take_sequence(from, model, steps, plan->block_rows, width);
}

/* Returns the bytes needed; the pointers are good only if the workspace has that many. */
static size_t carve(lstmext_scratch *scratch, const lstmext_workspace *workspace, const lstmext_model *model,
                    const lstmext_call *call, const lstmext_plan *plan) {
    arena from = {workspace, 0};
    scratch->worker_count = plan->split == SPLIT_ROWS ? plan->threads : 1;
    scratch->workers = take(&from, scratch->worker_count, sizeof *scratch->workers);
    scratch->rows = take(&from, call->batch, sizeof *scratch->rows);
    scratch->blocks = take(&from, call->batch, sizeof *scratch->blocks);
    for (size_t index = 0; index < scratch->worker_count; index++) {
        lstmext_worker only_measured;
        lstmext_worker *worker = scratch->workers ? &scratch->workers[index] : &only_measured;
        for (size_t at = 0; at < plan->lanes; at++) take_lane(&worker->lanes[at], &from, model, call, plan);
        worker->between[0] = take_between(&from, model, call, plan, 0);
        worker->between[1] = take_between(&from, model, call, plan, 1);
        worker->pooled_rows = take(&from, plan->block_rows, sizeof *worker->pooled_rows);
    }
    return from.bytes;
}

bool lstmext_lay_out(lstmext_scratch *scratch, lstmext_workspace *workspace, const lstmext_model *model,
                     const lstmext_call *call, const lstmext_plan *plan) {
    const size_t bytes = carve(scratch, workspace, model, call, plan);
    if (bytes <= workspace->bytes) return true;
    lstmext_workspace_release(workspace);
    workspace->memory = bytes < SIZE_MAX ? aligned_alloc(CACHE_LINE, bytes) : NULL;
    if (!workspace->memory) return false;
    workspace->bytes = bytes;
    carve(scratch, workspace, model, call, plan);
    return true;
}

void lstmext_workspace_release(lstmext_workspace *workspace) {
    free(workspace->memory);
    *workspace = (lstmext_workspace){0};
}
