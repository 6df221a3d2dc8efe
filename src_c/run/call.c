/* A call: sort the rows, cut them into blocks, and take each block through every pass. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "run/scratch.h"
#include "run/sweep.h"
#include "threads/budget.h"

typedef struct {
    const lstmext_model *model;
    const lstmext_call *call;
    lstmext_plan plan;
    lstmext_scratch scratch;
    lstmext_team *team;
    size_t block_count;
    atomic_size_t next_block;
    bool assisted;
} call_job;

static int longest_first(const void *left, const void *right) {
    const lstmext_row *a = left, *b = right;
    if (a->length != b->length) return a->length > b->length ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

static void sort_rows(const lstmext_model *model, const lstmext_call *call, lstmext_row *rows) {
    for (size_t row = 0; row < call->batch; row++)
        rows[row] =
            (lstmext_row){.length = lstmext_length(model, call, model->main_clock, row), .index = row};
    if (lstmext_lengths_of(model, call, model->main_clock))
        qsort(rows, call->batch, sizeof *rows, longest_first);
}

/* Cuts the rows into blocks of about equal work, in a number that the workers can share evenly. */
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

/* Runs this pass, and the next too if they can go side by side. Returns how many that was. */
static size_t run_passes(const call_job *job, lstmext_worker *worker, const lstmext_pass *pass,
                         lstmext_block block) {
    if (!job->call->y && !pass->for_state) return 1;
    lstmext_sweep sweeps[2];
    sweeps[0] = lstmext_start_sweep(&worker->lanes[0], pass, block, worker->between);
    const lstmext_pass *next = pass + 1, *end = job->model->passes + job->model->count.passes;
    if (job->plan.split == LSTMEXT_SPLIT_DIRECTIONS && pass->cells && next < end &&
        next->phase == pass->phase && next->cells) {
        sweeps[1] = lstmext_start_sweep(&worker->lanes[1], next, block, worker->between);
        lstmext_share_and_assist(job->team, 2, run_sweeps, sweeps);
        return 2;
    }
    if (job->plan.split == LSTMEXT_SPLIT_LAYERS && pass->cells)
        lstmext_sweep_in_stages(sweeps[0], job->plan.threads);
    else
        lstmext_sweep_to_end(sweeps[0]);
    return 1;
}

static void zero_padding(const call_job *job, lstmext_block block, size_t number) {
    const lstmext_model *model = job->model;
    const lstmext_outlet output = model->outputs[number];
    const lstmext_sequence y = job->call->y[number];
    const size_t size = model->kernels->element_size,
                 steps = lstmext_all_steps(model, job->call, output.clock);
    for (const lstmext_row *row = block.rows; row < block.rows + block.count; row++)
        for (size_t time = lstmext_length(model, job->call, output.filled_clock, row->index); time < steps;
             time++) {
            ptrdiff_t offset = (ptrdiff_t)time * y.step_stride + (ptrdiff_t)row->index * y.row_stride;
            memset((char *)y.data + offset * (ptrdiff_t)size, 0, output.width * size);
        }
}

static void run_block(const call_job *job, lstmext_worker *worker, lstmext_block block) {
    const lstmext_model *model = job->model;
    for (size_t at = 0; at < model->count.passes;) {
        if (at > 0 && lstmext_should_stop(job->team)) return;
        at += run_passes(job, worker, &model->passes[at], block);
    }
    for (size_t number = 0; job->call->y && number < model->count.outputs; number++)
        zero_padding(job, block, number);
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
    job->assisted = lstmext_was_assisted(team);
}

static void finish_profile(const call_job *job) {
    int64_t *profile = job->call->profile;
    const size_t apart = job->plan.split == LSTMEXT_SPLIT_UNITS ? 1 : job->plan.threads;
    const lstmext_outline count = job->model->count;
    for (size_t stage = 0; stage < count.stages; stage++) profile[stage] /= (int64_t)apart;
    for (size_t clock = 0; clock < count.clocks; clock++)
        profile[count.stages + clock] = (int64_t)lstmext_row_steps(job->model, job->call, clock);
}

lstmext_status lstmext_run(const lstmext_model *model, const lstmext_call *call,
                           lstmext_workspace *workspace) {
    if (call->batch == 0) return LSTMEXT_OK;
    const size_t wanted = lstmext_useful_threads(model, call), claimed = lstmext_claim_threads(wanted);
    call_job job = {.model = model, .call = call, .plan = lstmext_make_plan(model, call, wanted, claimed)};
    if (job.plan.threads < claimed) lstmext_return_threads(claimed - job.plan.threads);

    lstmext_status status = LSTMEXT_NO_MEMORY;
    if (lstmext_lay_out(&job.scratch, workspace, model, call, &job.plan)) {
        sort_rows(model, call, job.scratch.rows);
        cut_blocks(&job);
        status = lstmext_with_team(job.plan.threads, call, lead, &job);
        workspace->steps_taken += lstmext_all_steps(model, call, model->main_clock);
        workspace->latest = (lstmext_sharing){job.plan.split, job.plan.threads, job.assisted};
        if (call->profile) finish_profile(&job);
    }
    lstmext_return_threads(job.plan.threads);
    return status;
}
