/* A call: sort the rows, cut them into blocks, and take each block through every phase. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "budget.h"
#include "scratch.h"
#include "sweep.h"

typedef struct {
    const lstmext_model *model;
    const lstmext_call *call;
    lstmext_plan plan;
    lstmext_scratch scratch;
    lstmext_team *team;
    size_t block_count;
    atomic_size_t next_block;
} call_job;

static int longest_first(const void *left, const void *right) {
    const lstmext_row *a = left, *b = right;
    if (a->length != b->length) return a->length > b->length ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

static void sort_rows(const lstmext_call *call, lstmext_row *rows) {
    for (size_t row = 0; row < call->batch; row++)
        rows[row] = (lstmext_row){call->lengths ? (size_t)call->lengths[row] : call->steps, row};
    if (call->lengths) qsort(rows, call->batch, sizeof *rows, longest_first);
}

/* Blocks of about equal work, in a number that the workers can share evenly. */
static void cut_blocks(call_job *job) {
    const size_t batch = job->call->batch, most_rows = job->plan.block_rows;
    const lstmext_row *row = job->scratch.rows, *end = row + batch;
    size_t blocks_left = round_up(divide_up(batch, most_rows), job->plan.shares);
    size_t work_left = job->plan.row_steps + batch; /* an empty row still has a state to copy */
    while (row < end) {
        const size_t share = divide_up(work_left, blocks_left);
        lstmext_block block = {row, 0};
        size_t work = 0;
        for (; row < end && block.count < most_rows && work < share; row++, block.count++)
            work += row->length + 1;
        job->scratch.blocks[job->block_count++] = block;
        work_left -= work;
        blocks_left -= blocks_left > 1;
    }
}

static void run_sweeps(void *context, size_t index, size_t count) {
    (void)count;
    lstmext_sweep_to_end(((const lstmext_sweep *)context)[index]);
}

static void run_phase(lstmext_worker *worker, const lstmext_phase *phase, lstmext_block block,
                      lstmext_port from, lstmext_port to) {
    const lstmext_plan *plan = worker->lanes[0].plan;
    const bool together = plan->split == SPLIT_DIRECTIONS;
    lstmext_sweep sweeps[2];
    for (size_t at = 0; at < phase->pass_count; at++) {
        lstmext_pass pass = phase->passes[at];
        /* With nowhere to write, what follows the last cell is not needed. */
        while (!to.sequence.data && pass.ops[pass.op_count - 1].kind != OP_CELL) pass.op_count--;
        sweeps[at] = (lstmext_sweep){&worker->lanes[together ? at : 0],
                                     pass,
                                     block,
                                     from,
                                     to,
                                     phase->input_width,
                                     phase->keep,
                                     phase->reverse_output,
                                     0};
    }
    if (together)
        lstmext_share_and_assist(worker->lanes[0].team, phase->pass_count, run_sweeps, sweeps);
    else if (plan->split == SPLIT_LAYERS && phase == worker->lanes[0].model->phases)
        lstmext_sweep_in_stages(sweeps[0], plan->threads);
    else
        for (size_t at = 0; at < phase->pass_count; at++) lstmext_sweep_to_end(sweeps[at]);
}

/* The block as the output sees it. When pooled, rows have one step, or none if there was no last. */
static lstmext_block output_block(lstmext_worker *worker, lstmext_block block, lstmext_keep keep) {
    if (keep == LSTMEXT_KEEP_ALL) return block;
    for (size_t row = 0; row < block.count; row++)
        worker->pooled_rows[row] =
            (lstmext_row){keep == LSTMEXT_KEEP_FINAL || block.rows[row].length > 0, block.rows[row].index};
    return (lstmext_block){worker->pooled_rows, block.count};
}

static void zero_padding(const call_job *job, lstmext_block block, size_t steps) {
    const lstmext_sequence y = job->call->y;
    const size_t size = job->model->kernels->element_size;
    for (const lstmext_row *row = block.rows; row < block.rows + block.count; row++)
        for (size_t time = row->length; time < steps; time++) {
            ptrdiff_t offset = (ptrdiff_t)time * y.step_stride + (ptrdiff_t)row->index * y.row_stride;
            memset((char *)y.data + offset * (ptrdiff_t)size, 0, job->model->width * size);
        }
}

static void run_block(const call_job *job, lstmext_worker *worker, lstmext_block block) {
    const lstmext_model *model = job->model;
    const lstmext_call *call = job->call;
    const lstmext_keep keep = model->phases[model->top_phase].keep;
    const lstmext_block output = output_block(worker, block, keep);
    const size_t phases = lstmext_phases_needed(model, call);

    lstmext_port from = {call->x, true, SIZE_MAX};
    for (size_t at = 0; at < phases; at++) {
        const bool last = at + 1 == phases;
        const lstmext_port to = {last ? call->y : worker->between[at % 2], last, SIZE_MAX};
        run_phase(worker, &model->phases[at], at > model->top_phase ? output : block, from, to);
        if (!last && lstmext_should_stop(job->team)) return;
        from = to;
    }
    if (call->y.data) zero_padding(job, output, keep == LSTMEXT_KEEP_ALL ? call->steps : 1);
}

static void run_blocks(void *context, size_t index, size_t count) {
    (void)count;
    call_job *job = context;
    lstmext_worker *worker = &job->scratch.workers[index];
    for (size_t at = 0; at < job->plan.lanes; at++) {
        worker->lanes[at].team = job->team;
        worker->lanes[at].seat = index + at; /* there is one worker, or each has one lane */
    }
    for (size_t at; (at = job->next_block++) < job->block_count;) {
        if (at > 0 && lstmext_should_stop(job->team)) return;
        run_block(job, worker, job->scratch.blocks[at]);
    }
}

static void lead(lstmext_team *team, void *context) {
    call_job *job = context;
    job->team = team;
    lstmext_share_and_assist(team, job->scratch.worker_count, run_blocks, job);
}

static void finish_profile(const call_job *job) {
    int64_t *profile = job->call->profile;
    const size_t apart = job->plan.split == SPLIT_UNITS ? 1 : job->plan.threads;
    for (size_t stage = 0; stage < job->model->stage_count; stage++) profile[stage] /= (int64_t)apart;
    profile[job->model->stage_count] = (int64_t)job->plan.row_steps;
}

lstmext_status lstmext_run(const lstmext_model *model, const lstmext_call *call,
                           lstmext_workspace *workspace) {
    if (call->batch == 0) return LSTMEXT_OK;
    const size_t wanted = lstmext_useful_threads(model, call), claimed = lstmext_claim_threads(wanted);
    call_job job = {.model = model, .call = call, .plan = lstmext_make_plan(model, call, wanted, claimed)};
    if (job.plan.threads < claimed) lstmext_return_threads(claimed - job.plan.threads);

    lstmext_status status = LSTMEXT_NO_MEMORY;
    if (lstmext_lay_out(&job.scratch, workspace, model, call, &job.plan)) {
        sort_rows(call, job.scratch.rows);
        cut_blocks(&job);
        status = lstmext_with_team(job.plan.threads, call, lead, &job);
        workspace->steps_taken += call->steps;
        if (call->profile) finish_profile(&job);
    }
    lstmext_return_threads(job.plan.threads);
    return status;
}
