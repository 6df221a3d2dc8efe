/* The float product. Where the columns end half-way through a panel, as those of 50 units do, the last vector
 * is taken alone, in tiles that are twice as tall. */

enum { TALL_ROWS = 2 * TILE_ROWS - 2 }; /* More would not leave a register for each row's address. */

/* The last block of a matrix in triangles has no upper part, so these sums are in the usual order. */
static void multiply_last_vector(const lstmext_product *job) {
    const size_t rows = TALL_ROWS, vectors = 1, column = job->columns - PANEL;
    for (size_t top = 0; top < job->rows; top += rows) {
        /* The last tile overlaps the one before, and keeps only its own rows. */
        const size_t first = top + rows <= job->rows ? top : job->rows - rows;
        vec sums[MOST_SUMS];
        EACH_SUM(sums[at] = vec_load(row_of(job->start, first + at) + column));
        for (const lstmext_term *term = job->terms; term < job->terms + job->term_count; term++) {
            const lstmext_matrix *matrix = term->matrix;
            const real *weights =
                (const real *)matrix->panels + (job->first_column + column) / PANEL * matrix->panel_stride;
            const size_t stride = term->input.stride;
            for (const real *input = row_of(term->input, first), *end = input + matrix->words; input < end;
                 input++, weights += PANEL) {
                EACH_SUM(sums[at] = add_products(sums[at], input + at * stride, weights, 1));
            }
        }
        EACH_SUM(if (first + at >= top) vec_store(row_of(job->out, first + at) + column, sums[at]));
    }
}

static void KERNEL(multiply)(const lstmext_product *job) {
    const lstmext_matrix *matrix = job->terms[0].matrix;
    lstmext_product shorter;
    if (job->rows >= TALL_ROWS && matrix->ends_early && job->columns &&
        job->first_column + job->columns == matrix->columns) {
        multiply_last_vector(job);
        shorter = *job;
        shorter.columns -= PANEL;
        job = &shorter;
    }
    multiply_in_tiles(job, 1);
}
