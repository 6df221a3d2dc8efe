/* Every tuning choice is here. None of them changes a result. */
#include "plan.h"

/* Work is counted in vector multiply-adds, of which a core does about 5000 a microsecond. */
enum {
    WORK_PER_THREAD = 200000, /* repays waking a thread */
    WORK_PER_SLICE = 6000,    /* repays a meeting of threads */
    STREAMING_ROWS = 2,       /* with fewer rows, reading the weights costs more than using them */
};

enum {
    L1_BYTES = 32 << 10, /* the smallest caches of the CPUs that have kernels */
    L2_BYTES = 512 << 10,
    REUSING_ROWS = 24, /* enough rows to hide reading weights from beyond L2 */
    BLOCK_ROWS = 66,
    BLAS_BLOCK_ROWS = 512, /* BLAS packs the weights at every call, so it wants many rows */
    FEWEST_RUN_ROWS = 132,
    MOST_RUN_ROWS = 528,
};

static double work_of(const lstmext_model *model, size_t rows, size_t weights) {
    return (double)larger(rows, STREAMING_ROWS) * (double)weights / (double)model->kernels->lanes;
}

static size_t threads_for(double work, double work_each, size_t threads) {
    return work >= work_each * (double)threads ? threads : larger(1, (size_t)(work / work_each));
}

static size_t bytes_of(const lstmext_model *model, size_t elements) {
    return elements * model->kernels->element_size;
}

size_t lstmext_useful_threads(const lstmext_model *model, const lstmext_call *call) {
    /* A threaded BLAS must never be called from several threads at once. */
    if (lstmext_blas_has_threads(model)) return 1;
    const double work = (double)call->steps * work_of(model, call->batch, model->weights);
    return threads_for(work, WORK_PER_THREAD, call->threads);
}

size_t lstmext_slice_count(const lstmext_model *model, size_t threads, size_t rows, size_t weights) {
    return threads == 1 ? 1 : threads_for(work_of(model, rows, weights), WORK_PER_SLICE, threads);
}

/* Rows and directions need no meetings, so they come first, unless rows would leave each thread
 * reading all of the weights for too few of them. */
static void choose_split(lstmext_plan *plan, const lstmext_model *model, size_t batch) {
    const size_t threads = plan->threads;
    const size_t slices = lstmext_slice_count(model, threads, batch, model->largest_cell);
    const bool cached = bytes_of(model, model->largest_cell) <= L2_BYTES / 2;
    const size_t rows_each = cached ? 4 : REUSING_ROWS;

    plan->split = SPLIT_ROWS;
    if (model->blas.gemm || batch >= threads * rows_each) {
        plan->threads = smaller(threads, batch);
    } else if (model->paired && (threads == 2 || (slices <= 2 && batch <= 2))) {
        plan->split = SPLIT_DIRECTIONS;
        plan->threads = 2;
    } else if (slices > 1) {
        plan->split = SPLIT_UNITS;
        plan->threads = slices;
    } else {
        plan->threads = smaller(threads, batch);
    }
}

lstmext_plan lstmext_make_plan(const lstmext_model *model, const lstmext_call *call, size_t threads) {
    lstmext_plan plan = {.threads = threads, .row_steps = call->steps * call->batch};
    if (call->lengths) {
        plan.row_steps = 0;
        for (size_t row = 0; row < call->batch; row++) plan.row_steps += (size_t)call->lengths[row];
    }
    if (threads > 1) choose_split(&plan, model, call->batch);

    const size_t most_rows = model->blas.gemm ? BLAS_BLOCK_ROWS : BLOCK_ROWS;
    /* Threads share steps equally, so a block of short rows needs more than its share of rows. */
    const size_t share = divide_up(call->batch, plan.split == SPLIT_ROWS ? plan.threads : 1);
    plan.block_rows = smaller(smaller(call->batch, call->lengths ? 2 * share : share), most_rows);

    const size_t cached_rows = L2_BYTES / 4 / bytes_of(model, model->widest_z + model->widest_row);
    const size_t run_rows = larger(most_rows, larger(FEWEST_RUN_ROWS, smaller(cached_rows, MOST_RUN_ROWS)));
    plan.run_rows = smaller(run_rows, plan.block_rows * larger(call->steps, 1));
    return plan;
}

bool lstmext_projects_ahead(const lstmext_model *model, const lstmext_cell *cell, size_t steps,
                            size_t row_steps) {
    if (steps == 1) return false;
    if (model->blas.gemm) return true;
    /* So few inputs cost less than storing and fetching the sums. */
    const size_t few_inputs = 4;
    const size_t depth = cell->input.matrix.depth;
    const bool cached =
        bytes_of(model, (depth + cell->recurrent.depth) * cell->recurrent.columns) <= L2_BYTES / 2;
    return depth > few_inputs && row_steps < steps * (cached ? model->kernels->tile_rows : REUSING_ROWS);
}

size_t lstmext_groups_at_once(const lstmext_model *model, const lstmext_cell *cell, size_t rows) {
    const lstmext_gate_settings *settings = &cell->settings;
    const size_t groups = settings->padded / model->kernels->lanes;
    if (model->blas.gemm) return groups;
    /* The sums should stay in L1, and a step in several pieces can walk them in alternate orders. */
    const size_t most = rows <= model->kernels->tile_rows ? 6 : 2;
    const bool small = bytes_of(model, cell->recurrent.columns * (cell->recurrent.depth + rows)) <= L1_BYTES;
    return small ? groups : most;
}
