/* A product for each window inside a step. Its indices list each window's runs, as a start and a width. */
#include "run/elements.h"
#include "run/lane.h"

/* Copies a window's runs side by side, and returns the next window's. */
static inline const int64_t *gather_window(char *to, size_t bytes, const char *step, const int64_t *run,
                                           size_t size) {
    for (const char *end = to + bytes; to < end; to += (size_t)run[1] * size, run += 2)
        if (run[0] < 0)
            memset(to, 0, (size_t)run[1] * size);
        else
            lstmext_copy_vector(to, step + (size_t)run[0] * size, (size_t)run[1] * size);
    return run;
}

/* Windows become the rows of a product, a few at a time, so that their copies never leave the cache. */
static void multiply_windows(const lstmext_lane *lane, const lstmext_op *op, size_t rows, lstmext_rows in,
                             lstmext_rows out) {
    const lstmext_model *model = lane->model;
    const size_t size = model->kernels->element_size, windows = op->spec.groups, outputs = op->spec.inner;
    const int64_t *run = op->indices;
    for (size_t done = 0, count; done < rows * windows; done += count) {
        count = smaller(lane->plan->window_rows, rows * windows - done);
        for (size_t at = 0, row = done / windows, window = done % windows; at < count; at++) {
            run = gather_window(lstmext_row_at(model, lane->windows, at), op->spec.size * size,
                                lstmext_row_at(model, in, row), window ? run : op->indices, size);
            if (++window == windows) window = 0, row++;
        }
        lstmext_apply_dense(lane, &op->dense, count, lane->windows, lane->window_sums);
        for (size_t at = 0, row = done / windows, window = done % windows; at < count; at++) {
            lstmext_copy_vector(lstmext_rows_at(model, out, row, window * outputs).data,
                                lstmext_row_at(model, lane->window_sums, at), outputs * size);
            if (++window == windows) window = 0, row++;
        }
    }
}

typedef struct {
    const lstmext_model *model;
    const lstmext_op *op;
    size_t rows;
    lstmext_rows in, out;
} windows_job;

/* Takes each window for all the rows, with a term for each run that is not padding. Its last panel spills
 * into the next window, which is why they go in rising order. */
static void multiply_in_place(void *context, size_t slice, size_t slices) {
    const windows_job *job = context;
    const lstmext_model *model = job->model;
    const lstmext_op *op = job->op;
    const size_t first = job->rows * slice / slices, rows = job->rows * (slice + 1) / slices - first;
    lstmext_matrix parts[LSTMEXT_MOST_TERMS] = {op->dense.matrix, op->dense.matrix, op->dense.matrix};
    lstmext_product product = {.rows = rows, .columns = parts->columns};
    const int64_t *run = op->indices;
    for (size_t window = 0; window < op->spec.groups; window++) {
        product.start = (lstmext_rows){op->dense.bias, 0};
        product.out = lstmext_rows_at(model, job->out, first, window * op->spec.inner);
        for (size_t depth = 0; depth < op->spec.size; product.start = product.out) {
            for (product.term_count = 0;
                 depth < op->spec.size && (run[0] < 0 || product.term_count < LSTMEXT_MOST_TERMS);
                 depth += (size_t)run[1], run += 2) {
                if (run[0] < 0) continue;
                lstmext_matrix *part = &parts[product.term_count];
                part->panels =
                    lstmext_offset(model, op->dense.matrix.panels, depth * lstmext_panel_width(model));
                part->words = (size_t)run[1];
                product.terms[product.term_count++] =
                    (lstmext_term){lstmext_rows_at(model, job->in, first, (size_t)run[0]), part};
            }
            if (product.term_count)
                model->kernels->multiply(&product);
            else
                lstmext_copy_rows(model, product.out, product.start, rows, op->spec.inner);
        }
    }
}

void lstmext_run_product(const lstmext_lane *lane, const lstmext_op *op, size_t rows, lstmext_rows in,
                         lstmext_rows out) {
    if (!op->indices)
        lstmext_apply_dense(lane, &op->dense, rows, in, out);
    else if (lstmext_copies_windows(lane->model, op, rows))
        multiply_windows(lane, op, rows, in, out);
    else
        lstmext_share_product(lane, rows, op->spec.groups * lstmext_size_of(&op->dense.matrix),
                              multiply_in_place, &(windows_job){lane->model, op, rows, in, out});
}
