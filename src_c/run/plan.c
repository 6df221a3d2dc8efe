/* The driver's tuning choices. None of them changes what the kernels compute. */
#include "run/plan.h"

#include "threads/budget.h"

/* Work is counted in vector multiply-adds, of which a core does about 5000 a microsecond. */
enum {
    WORK_PER_THREAD = 200000,           /* repays waking a thread */
    WORK_PER_CROWDED_THREAD = 50000000, /* repays waiting out another program's time slice */
    MEETING = 5000,                     /* of threads, on cores that share no cache */
    WORK_PER_SLICE = 3 * MEETING,
    STREAMING_ROWS = 2, /* with fewer rows, reading the weights costs more than using them */
};

enum {
    REUSING_ROWS = 24, /* enough rows to hide reading weights from beyond L2 */
    BLOCK_ROWS = 66,
    BLAS_BLOCK_ROWS = 512, /* BLAS packs the weights at every call, so it wants many rows */
    FEWEST_RUN_ROWS = 132,
    MOST_RUN_ROWS = 528,
    MOST_RUN_BYTES = 64 << 20,
    MOST_STORED_BYTES = 256 << 20, /* that a block of images keeps between passes */
    FEWEST_WINDOW_ROWS = 12,
    MOST_WINDOW_ROWS = 96,
    RUNS_PER_STAGE = 8, /* so that a pipeline is full most of the time */
    FEWEST_STAGED_ROWS = 12,
};

static const double AFTER_WAITING = 0.9; /* of the gain, since every meeting waits for the slowest thread */

static double work_of(const lstmext_model *model, size_t rows, size_t weights) {
    return (double)larger(rows, STREAMING_ROWS) * (double)weights / (double)model->kernels->lanes;
}

static size_t threads_for(double work, double work_each, size_t threads) {
    return work >= work_each * (double)threads ? threads : larger(1, (size_t)(work / work_each));
}

static size_t bytes_of(const lstmext_model *model, size_t elements) {
    return elements * model->kernels->element_size;
}

static double work_in_passes(const lstmext_model *model, const lstmext_call *call) {
    double work = 0;
    for (const lstmext_pass *pass = model->passes; pass < model->passes + model->count.passes; pass++)
        work +=
            (double)lstmext_all_steps(model, call, pass->clock) * work_of(model, call->batch, pass->weights);
    return work;
}

static double work_in_attention(const lstmext_model *model, const lstmext_call *call) {
    double work = 0;
    for (size_t at = 0; model->attends && at < model->count.ops; at++) {
        const lstmext_op_spec *spec = &model->ops[at].spec;
        if (spec->primitive == LSTMEXT_ATTEND)
            work += (double)lstmext_all_steps(model, call, spec->key_clock) *
                    work_of(model, lstmext_row_steps(model, call, spec->clock),
                            spec->keys.width + spec->values.width);
    }
    return work;
}

size_t lstmext_useful_threads(const lstmext_model *model, const lstmext_call *call) {
    /* A threaded BLAS must never be called from several threads at once. */
    if (lstmext_blas_has_threads(model)) return 1;
    if (call->threads == 1) return 1;
    const double work = work_in_passes(model, call) + work_in_attention(model, call);
    const size_t threads = threads_for(work, WORK_PER_THREAD, call->threads);
    return threads > 1 && !model->blas.gemm && lstmext_cores_are_crowded()
               ? threads_for(work, WORK_PER_CROWDED_THREAD, threads)
               : threads;
}

size_t lstmext_slice_count(const lstmext_model *model, size_t threads, size_t rows, size_t weights) {
    return threads == 1 ? 1 : threads_for(work_of(model, rows, weights), WORK_PER_SLICE, threads);
}

typedef struct {
    lstmext_split split;
    size_t threads;
    double gain; /* the expected speed over one thread's */
} option;

/* Each thread reads all of the weights, which costs as much as a few more rows unless they are cached. Cached
 * integers come about as fast as one row uses them. */
static option split_rows(const lstmext_model *model, size_t batch, size_t threads) {
    const bool cached = bytes_of(model, model->largest_cell) <= model->caches.l2 / 2;
    const double reading = cached ? 0.5 : 3;
    const size_t rows_each = divide_up(batch, threads),
                 fewest = cached && model->widest_rounded ? 1 : STREAMING_ROWS;
    const double gain =
        ((double)larger(batch, fewest) + reading) / ((double)larger(rows_each, fewest) + reading);
    return (option){LSTMEXT_SPLIT_ROWS, divide_up(batch, rows_each), gain};
}

static option split_units(const lstmext_model *model, size_t batch, size_t threads) {
    const size_t slices = lstmext_slice_count(model, threads, batch, model->largest_cell);
    const double recurrent = work_of(model, batch, model->largest_cell);
    const double all = work_of(model, batch, larger(model->weights / model->cell_count, model->largest_cell));
    const size_t useful = threads_for(all, WORK_PER_SLICE, threads);
    const double shared =
        (all - recurrent) / (double)useful + recurrent / (double)slices + (slices > 1) * MEETING;
    return (option){LSTMEXT_SPLIT_UNITS, useful, AFTER_WAITING * all / shared};
}

static size_t staged_run_rows(size_t row_steps, size_t batch, size_t stages) {
    return larger(row_steps / (RUNS_PER_STAGE * stages), larger(FEWEST_STAGED_ROWS, batch));
}

static option split_layers(const lstmext_model *model, size_t batch, size_t row_steps, size_t threads) {
    const size_t layers_each = divide_up(model->cell_count, smaller(threads, MOST_STAGES));
    const size_t stages = divide_up(model->cell_count, layers_each);
    const size_t runs = divide_up(row_steps, staged_run_rows(row_steps, batch, stages));
    const bool one_pass = model->cell_passes == 1 && batch <= BLOCK_ROWS;
    const double gain =
        (double)(model->cell_count * runs) / (double)(layers_each * larger(runs + stages - 1, 1));
    return (option){LSTMEXT_SPLIT_LAYERS, stages, one_pass ? 0.85 * gain : 0}; /* layers differ in cost */
}

/* Threads that share every product share each row's attention too. */
static option split_attention(const lstmext_model *model, const lstmext_call *call, size_t threads) {
    const double shared = work_in_attention(model, call), rest = work_in_passes(model, call) + 1;
    return (option){LSTMEXT_SPLIT_UNITS, threads,
                    AFTER_WAITING * (rest + shared) / (rest + shared / (double)threads)};
}

static option best_split(const lstmext_model *model, const lstmext_call *call, size_t row_steps,
                         size_t threads) {
    const size_t batch = call->batch;
    if (model->blas.gemm || !model->cell_count) return split_rows(model, batch, threads);
    const option options[] = {
        split_rows(model, batch, threads),
        {LSTMEXT_SPLIT_DIRECTIONS, 2, model->paired[call->h != NULL] ? 1.95 : 0},
        split_layers(model, batch, row_steps, threads),
        split_units(model, batch, threads),
        split_attention(model, call, threads),
    };
    option best = {LSTMEXT_SPLIT_ROWS, 1, 1.1};
    /* On crowded cores every meeting may cost a time slice, which rules out all but the first two. */
    const size_t count = lstmext_cores_are_crowded() ? 2 : sizeof options / sizeof *options;
    for (size_t at = 0; at < count; at++)
        if (options[at].gain > best.gain) best = options[at];
    return best;
}

/* Returns how many rows a block has room for. A step of an image may be megabytes. */
static size_t affordable_rows(const lstmext_model *model, const lstmext_call *call) {
    size_t stored = 1;
    for (size_t at = 0; at < model->count.between_slots; at++) {
        const lstmext_slot *slot = &model->between_slots[at];
        stored += lstmext_all_steps(model, call, slot->clock) * slot->widths[1];
    }
    return larger(1, smaller(MOST_RUN_BYTES / bytes_of(model, model->run_width + 1),
                             MOST_STORED_BYTES / model->kernels->element_size / stored));
}

static size_t window_rows(const lstmext_model *model) {
    const size_t row_bytes = bytes_of(model, model->widest_window + model->widest_sums);
    if (model->blas.gemm) return larger(1, smaller(BLAS_BLOCK_ROWS, MOST_RUN_BYTES / row_bytes));
    const size_t cached = model->caches.l2 / 2 / row_bytes;
    return larger(FEWEST_WINDOW_ROWS, smaller(cached - cached % FEWEST_WINDOW_ROWS, MOST_WINDOW_ROWS));
}

lstmext_plan lstmext_make_plan(const lstmext_model *model, const lstmext_call *call, size_t wanted,
                               size_t granted) {
    /* BLAS rounds differently for each block size, which should therefore not depend on what else is running.
     */
    const size_t threads = model->blas.gemm ? wanted : granted;
    const size_t row_steps = lstmext_row_steps(model, call, model->main_clock);
    const bool ragged = row_steps != call->batch * lstmext_all_steps(model, call, model->main_clock);
    lstmext_plan plan = {.split = LSTMEXT_SPLIT_ROWS,
                         .threads = 1,
                         .lanes = 1,
                         .shares = 1,
                         .block_rows = call->batch,
                         .row_steps = row_steps};
    if (threads > 1) {
        const option best = best_split(model, call, row_steps, threads);
        plan.split = best.split;
        plan.threads = smaller(best.threads, granted);
        plan.assisting = !model->blas.gemm && !lstmext_cores_are_crowded();
        if (best.split == LSTMEXT_SPLIT_ROWS) plan.shares = best.threads;
        if (best.split == LSTMEXT_SPLIT_DIRECTIONS || best.split == LSTMEXT_SPLIT_LAYERS)
            plan.lanes = best.threads;
        /* Threads share steps equally, so a block of short rows needs more than its share of rows. */
        if (best.split == LSTMEXT_SPLIT_ROWS)
            plan.block_rows = smaller(call->batch, divide_up(call->batch, best.threads) * (ragged ? 2 : 1));
    }
    const size_t most_rows = model->blas.gemm ? BLAS_BLOCK_ROWS : BLOCK_ROWS;
    plan.block_rows = smaller(plan.block_rows, most_rows);
    if (model->has_positions) plan.block_rows = smaller(plan.block_rows, affordable_rows(model, call));
    if (model->widest_window) plan.window_rows = window_rows(model);

    const size_t cached_rows =
        model->caches.l2 / 4 / bytes_of(model, model->widest_z + model->run_width / 2 + 1);
    const size_t run_rows = larger(most_rows, larger(FEWEST_RUN_ROWS, smaller(cached_rows, MOST_RUN_ROWS)));
    size_t longest = 1;
    for (size_t clock = 0; clock < model->count.clocks; clock++)
        longest = larger(longest, lstmext_all_steps(model, call, clock));
    const size_t affordable = larger(plan.block_rows, MOST_RUN_BYTES / bytes_of(model, model->run_width + 1));
    plan.run_rows = smaller(smaller(run_rows, affordable), plan.block_rows * longest);
    if (plan.split == LSTMEXT_SPLIT_LAYERS)
        plan.run_rows = smaller(plan.run_rows, staged_run_rows(row_steps, call->batch, plan.threads));
    return plan;
}

/* A run should stay in the cache, but must use each weight often. Windows inside a step count towards that.
 */
size_t lstmext_run_rows(const lstmext_model *model, const lstmext_plan *plan, const lstmext_pass *pass) {
    if (plan->run_rows <= FEWEST_STAGED_ROWS || model->blas.gemm) return plan->run_rows;
    const size_t fewest = divide_up(FEWEST_RUN_ROWS * pass->own_weights, pass->weights + !pass->weights);
    const size_t cached = model->caches.l2 / 2 / bytes_of(model, smaller(pass->width, model->run_width) + 1);
    return smaller(plan->run_rows, round_up(larger(fewest, cached), FEWEST_WINDOW_ROWS));
}

bool lstmext_projects_ahead(const lstmext_model *model, const lstmext_cell *cell, size_t steps,
                            size_t row_steps) {
    if (cell->projected) return true;
    if (cell->settings.options.kind != LSTMEXT_LSTM) return true; /* their gates need the two sums apart */
    if (steps == 1) return false;
    if (model->blas.gemm || lstmext_repays_pairs(cell, steps, row_steps)) return true;
    /* So few inputs cost less than storing and fetching the sums. */
    const size_t few_inputs = 4;
    const size_t depth = cell->input.matrix.words;
    const bool cached = bytes_of(model, (depth + cell->recurrent.matrix.words) *
                                            cell->recurrent.matrix.columns) <= model->caches.l2 / 2;
    return depth > few_inputs && row_steps < steps * (cached ? model->kernels->tile_rows : REUSING_ROWS);
}

bool lstmext_is_tiny(const lstmext_model *model, const lstmext_tiny_cell *cell, size_t steps,
                     size_t row_steps) {
    /* Each row of each step reads all of the weights, so they have to stay in L1, or nearly. The widest
     * vectors use them too fast for L2 to bring much of them. */
    const size_t bytes = bytes_of(model, 4 * cell->hidden * (cell->inputs + cell->hidden)),
                 l1 = model->caches.l1;
    const bool wide = lstmext_has_wide_vectors(model);
    const size_t overflow = !wide ? l1 / 4 : row_steps == steps ? l1 / 16 : 0;
    if (!cell->hidden || bytes > l1 + overflow) return false;
    /* With more rows and units, tiles gain more by sharing weights than they lose in calls. */
    const size_t few_rows = 4, few_units = smaller(24, 3 * model->kernels->lanes), few_wide_units = 40;
    return row_steps <= few_rows * steps || (cell->hidden <= few_units && cell->inputs <= 2 * cell->hidden) ||
           (wide && cell->hidden <= few_wide_units && 2 * cell->inputs <= cell->hidden);
}

size_t lstmext_rows_across(const lstmext_model *model, const lstmext_tiny_cell *cell, size_t rows) {
    const size_t lanes = model->kernels->lanes, idle_lanes = smaller(2, lanes / 4);
    return cell->hidden < 2 * lanes ? smaller(rows, (rows + idle_lanes) / lanes * lanes) : 0;
}

size_t lstmext_groups_at_once(const lstmext_model *model, const lstmext_cell *cell, size_t rows) {
    const lstmext_gate_settings *settings = &cell->settings;
    const size_t lanes = model->kernels->lanes, groups = settings->padded / lanes;
    if (model->blas.gemm) return groups;
    /* The sums should stay in L1, and a step in several pieces can walk L2 in alternate orders. */
    const size_t group_bytes = bytes_of(model, settings->gates * lanes);
    size_t most = smaller(model->caches.l1 / 2 / (rows * group_bytes),
                          larger(6, model->caches.l2 / 4 / (cell->recurrent.matrix.words * group_bytes)));
    /* The general kernel makes several calls for each row, which a narrow piece would not repay. */
    most = larger(most, cell->plain ? 2 : 16);
    if (groups <= most) return groups;
    /* Each piece starts on a panel, or else on a block. */
    return round_up(divide_up(groups, divide_up(groups, most)),
                    cell->recurrent.matrix.in_triangles && most * lanes >= LSTMEXT_BLOCK_UNITS
                        ? LSTMEXT_BLOCK_UNITS / lanes
                        : 2);
}
