/* Matrix products, by our kernels or by BLAS. */
#include <string.h>

#include "run/lane.h"
#include "threads/float_mode.h"

/* gemm packs all of the weights again at each call, which takes longer than gemv does for this many rows. */
enum { MOST_LONE_ROWS = 8 };

typedef union {
    int32_t narrow;
    int64_t wide;
} blas_integer;

typedef void fortran_gemm(const char *, const char *, const blas_integer *m, const blas_integer *n,
                          const blas_integer *k, const void *alpha, const void *a, const blas_integer *lda,
                          const void *b, const blas_integer *ldb, const void *beta, void *c,
                          const blas_integer *ldc);

typedef void fortran_gemv(const char *, const blas_integer *m, const blas_integer *n, const void *alpha,
                          const void *a, const blas_integer *lda, const void *x, const blas_integer *incx,
                          const void *beta, void *y, const blas_integer *incy);

/* Adds input * matrix to out. Fortran sees each row-major matrix transposed, so the operands swap. */
static void add_with_blas(const lstmext_model *model, const lstmext_product *product,
                          const lstmext_term *term) {
    static const float one32 = 1;
    static const double one64 = 1;
    const void *one = model->kernels->element_size == sizeof one32 ? (const void *)&one32 : &one64;
    enum { M, N, K, LDA, LDB, LDC, UNIT, COUNT };
    const size_t sizes[COUNT] = {product->columns,
                                 product->rows,
                                 term->matrix->depth,
                                 term->matrix->columns,
                                 term->input.stride,
                                 product->out.stride,
                                 1};
    blas_integer is[COUNT];
    for (size_t at = 0; at < COUNT; at++)
        is[at] = model->blas.wide_integers ? (blas_integer){.wide = (int64_t)sizes[at]}
                                           : (blas_integer){.narrow = (int32_t)sizes[at]};
    const void *weights = lstmext_offset(model, term->matrix->panels, product->first_column);
    if (product->rows <= MOST_LONE_ROWS)
        for (size_t row = 0; row < product->rows; row++)
            ((fortran_gemv *)model->blas.gemv)("N", &is[M], &is[K], one, weights, &is[LDA],
                                               lstmext_row_at(model, term->input, row), &is[UNIT], one,
                                               lstmext_row_at(model, product->out, row), &is[UNIT]);
    else
        ((fortran_gemm *)model->blas.gemm)("N", "N", &is[M], &is[N], &is[K], one, weights, &is[LDA],
                                           term->input.data, &is[LDB], one, product->out.data, &is[LDC]);
}

static void multiply_packed(const lstmext_model *model, lstmext_product *product) {
    const lstmext_integer_type *type = product->terms[0].matrix->type;
    const bool apart = product->term_count == 2 && (type || product->terms[1].matrix->type);
    if (apart) product->term_count = 1;
    (type ? type->multiply : model->kernels->multiply)(product);
    if (!apart) return;
    product->start = product->out;
    product->terms[0] = product->terms[1];
    multiply_packed(model, product);
}

void lstmext_multiply(const lstmext_model *model, lstmext_product *product) {
    if (!model->blas.gemm) {
        multiply_packed(model, product);
        return;
    }
    for (size_t row = 0; product->start.data != product->out.data && row < product->rows; row++)
        memcpy(lstmext_rows_at(model, product->out, row, 0).data,
               lstmext_rows_at(model, product->start, row, 0).data,
               product->columns * model->kernels->element_size);
    /* BLAS may start its threads in any call, and they would keep our mode for the whole process. */
    const lstmext_float_mode ours = lstmext_enter_float_mode(!lstmext_blas_has_threads(model));
    for (size_t at = 0; at < product->term_count; at++) add_with_blas(model, product, &product->terms[at]);
    lstmext_restore_float_mode(ours);
}

typedef struct {
    const lstmext_model *model;
    const lstmext_dense *dense;
    size_t rows;
    lstmext_term term;
    lstmext_rows out;
} dense_job;

static void dense_slice(void *context, size_t slice, size_t slices) {
    const dense_job *job = context;
    const lstmext_model *model = job->model;
    const size_t width = lstmext_panel_width(model), panels = job->dense->matrix.columns / width;
    const size_t first = panels * slice / slices * width, end = panels * (slice + 1) / slices * width;
    lstmext_multiply(model, &(lstmext_product){
                                .rows = job->rows,
                                .first_column = first,
                                .columns = end - first,
                                .start = {lstmext_offset(model, job->dense->bias, first), 0},
                                .out = lstmext_rows_at(model, job->out, 0, first),
                                .term_count = 1,
                                .terms = {job->term},
                            });
}

typedef struct {
    const lstmext_lane *lane;
    const lstmext_transform *transform;
    size_t rows;
    lstmext_rows in, out;
} transform_job;

static void transform_slice(void *context, size_t slice, size_t slices) {
    const transform_job *job = context;
    const lstmext_model *model = job->lane->model;
    const size_t lanes = model->kernels->lanes, groups = divide_up(job->rows, lanes);
    const size_t first = groups * slice / slices * lanes,
                 end = smaller(job->rows, groups * (slice + 1) / slices * lanes);
    model->kernels->transform(job->transform, lstmext_rows_at(model, job->in, first, 0),
                              lstmext_rows_at(model, job->out, first, 0), end - first,
                              lstmext_row_at(model, job->lane->kernel_scratch, slice));
}

void lstmext_apply_dense(const lstmext_lane *lane, const lstmext_dense *dense, size_t rows, lstmext_rows in,
                         lstmext_rows out) {
    const lstmext_model *model = lane->model;
    if (dense->transform.roots) {
        lstmext_share_product(lane, rows, lstmext_work_of(dense), transform_slice,
                              &(transform_job){lane, &dense->transform, rows, in, out});
        return;
    }
    const size_t most = dense->matrix.type ? lstmext_rounded_rows(model, lane->plan) : rows;
    for (size_t first = 0; first < rows; first += most) {
        dense_job job = {model, dense, smaller(most, rows - first),
                         .out = lstmext_rows_at(model, out, first, 0)};
        job.term =
            lstmext_term_of(&dense->matrix, lstmext_rows_at(model, in, first, 0), job.rows, lane->rounded_x);
        lstmext_share_product(lane, job.rows, lstmext_size_of(&dense->matrix), dense_slice, &job);
    }
}
