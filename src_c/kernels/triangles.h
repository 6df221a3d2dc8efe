/* Two steps of one row for one reading of the recurrent weights.
 *
 * Such a step takes as long as fetching its weights. Cut the units into blocks, and the matrix into two
 * triangles: a block's lower part reads the h of the blocks up to itself, and its upper part the rest. Going
 * up through the lower triangle finishes a step block by block, so the same weights can take the new h too,
 * for the next step. Coming down through the upper triangle finishes that one, and starts a third.
 *
 * So the two parts are summed in either order. For the same bits, multiply.h too keeps them apart. */

enum { BLOCK_UNITS = LSTMEXT_BLOCK_UNITS };

/* A block's weights, and where its sums are. */
typedef struct {
    const real *weights;
    size_t panel_stride, panels;
    lstmext_rows sums;
} block_sums;

/* This is multiply.h's tile without its set-up, which would take a fifth of so short a product. */
INLINE void add_to_tile(const block_sums *block, size_t panel, lstmext_rows h, size_t first, size_t end,
                        const size_t rows, const size_t panels) {
    const size_t vectors = panels * PANEL_VECTORS, panel_stride = block->panel_stride;
    const lstmext_rows z = corner_of(block->sums, 0, panel * PANEL);
    const real *weights = block->weights + panel * panel_stride + first * PANEL;
    vec sums[MOST_SUMS];
    EACH_SUM(sums[at] = first_sum(z, ROW, VECTOR * LANES, 1));
#pragma GCC unroll 2
    for (const real *input = row_of(h, 0) + first; input < row_of(h, 0) + end; input++, weights += PANEL) {
        EACH_SUM(sums[at] = add_products(sums[at], input + ROW * h.stride,
                                         weights_at(weights, panel_stride, VECTOR), 1));
    }
    EACH_SUM(store_sum(z, ROW, VECTOR * LANES, sums[at]));
}

#define BLOCK_TILE(p)                                                                                        \
    case p:                                                                                                  \
        if (p <= widest) add_to_tile(block, panel, h, first, end, rows, p);                                  \
        break;

INLINE void add_to_block(const block_sums *block, lstmext_rows h, size_t first, size_t end,
                         const size_t rows) {
    const size_t widest = widest_tile(rows, 1) < 4 ? widest_tile(rows, 1) : 4;
    for (size_t panel = 0, panels; first < end && panel < block->panels; panel += panels)
        switch (panels = next_width(block->panels - panel, widest)) {
            BLOCK_TILE(1)
            BLOCK_TILE(2)
            BLOCK_TILE(3)
            BLOCK_TILE(4)
        }
}

/* This and the next add the products of h's units from `first` to `end`. */
static __attribute__((noinline)) void add_to_one_step(const block_sums *block, lstmext_rows h, size_t first,
                                                      size_t end) {
    add_to_block(block, h, first, end, 1);
}

static __attribute__((noinline)) void add_to_two_steps(const block_sums *block, lstmext_rows h, size_t first,
                                                       size_t end) {
    add_to_block(block, h, first, end, 2);
}

/* Returns a block's weights, and the sums that the lower triangle adds to for `step` and the next. */
INLINE block_sums lower_sums(const lstmext_lone_row *job, size_t step, size_t unit) {
    const lstmext_matrix *matrix = job->matrix;
    const size_t panel = 4 * unit / PANEL, left = matrix->columns / PANEL - panel;
    return (block_sums){(const real *)matrix->panels + panel * matrix->panel_stride, matrix->panel_stride,
                        left < BLOCK_PANELS ? left : BLOCK_PANELS, corner_of(job->z, step, 4 * unit)};
}

INLINE size_t end_of_block(const lstmext_lone_row *job, size_t unit) {
    return unit + BLOCK_UNITS < job->matrix->depth ? unit + BLOCK_UNITS : job->matrix->depth;
}

/* Sums the upper triangle for one or two `steps`. An even step's sums are in the first row of `upper`. */
INLINE void sum_upper(const lstmext_lone_row *job, size_t step, size_t steps, size_t unit) {
    block_sums block = lower_sums(job, step, unit);
    block.sums = corner_of(job->upper, step % 2, 4 * unit);
    for (size_t row = 0; row < steps; row++)
        for (size_t panel = 0; panel < block.panels; panel++)
            UNROLL (at, PANEL_VECTORS)
                vec_store(row_of(block.sums, row) + panel * PANEL + at * LANES, vec_splat(0));
    (steps > 1 ? add_to_two_steps : add_to_one_step)(&block, corner_of(job->h, step - 1, 0),
                                                     end_of_block(job, unit), job->matrix->depth);
}

INLINE void finish_block(const lstmext_lone_row *job, size_t step, size_t unit) {
    const lstmext_gates gates = {.rows = 1,
                                 .units = end_of_block(job, unit) - unit,
                                 .z = corner_of(job->z, step, 4 * unit),
                                 .recurrent = corner_of(job->upper, step % 2, 4 * unit),
                                 .c = {(real *)job->c + unit, 0},
                                 .h = corner_of(job->h, step, unit)};
    KERNEL(plain_gates)(&gates);
}

INLINE void go_up(const lstmext_lone_row *job, size_t step, bool has_next) {
    const lstmext_rows previous_h = corner_of(job->h, step - 1, 0);
    for (size_t unit = 0; unit < job->matrix->depth; unit += BLOCK_UNITS) {
        block_sums block = lower_sums(job, step, unit);
        (has_next ? add_to_two_steps : add_to_one_step)(&block, previous_h, 0, unit);
        add_to_one_step(&block, previous_h, unit, end_of_block(job, unit));
        finish_block(job, step, unit);
        if (!has_next) continue;
        block.sums = corner_of(block.sums, 1, 0);
        add_to_one_step(&block, corner_of(job->h, step, 0), unit, end_of_block(job, unit));
    }
}

INLINE void go_down(const lstmext_lone_row *job, size_t step, bool has_next) {
    for (size_t blocks = (job->matrix->depth - 1) / BLOCK_UNITS + 1; blocks-- > 0;) {
        sum_upper(job, step, has_next ? 2 : 1, blocks * BLOCK_UNITS);
        finish_block(job, step, blocks * BLOCK_UNITS);
    }
}

static void KERNEL(lone_row_step)(const lstmext_lone_row *job, size_t step) {
    for (size_t unit = 0; step == 1 && unit < job->matrix->depth; unit += BLOCK_UNITS)
        sum_upper(job, 1, 1, unit);
    if (step % 2)
        go_up(job, step, step + 1 < job->steps);
    else
        go_down(job, step, step + 1 < job->steps);
}
