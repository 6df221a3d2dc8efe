/* Runs a tiny cell on many rows. Its few units would leave lanes idle, so here a vector is one value of LANES
 * rows. */

enum { UNITS_ACROSS = LSTMEXT_UNITS_ACROSS, SUMS_ACROSS = ACCUMULATORS < 16 ? 8 : 16 };

/* Sums `count` gates of a tile. `values` is x and then h. */
INLINE void sum_across(vec *z, const real *weights, const vec *values, size_t depth, const size_t count) {
    vec sums[SUMS_ACROSS];
    UNROLL (at, count) sums[at] = vec_splat(weights[at]);
    for (size_t index = 0; index < depth; index++) {
        weights += 4 * UNITS_ACROSS;
        UNROLL (at, count) sums[at] = vec_fma(values[index], vec_splat(weights[at]), sums[at]);
    }
    UNROLL (at, count) z[at] = sums[at];
}

static void take_steps_across(const lstmext_stretch *job, size_t first_row, size_t rows) {
    const size_t inputs = job->cell->inputs, hidden = job->cell->hidden, depth = inputs + hidden;
    /* x ends where h starts. A square of x may spill into h's place, so it passes through z. */
    vec values[LSTMEXT_MOST_TINY_INPUTS + TINY_UNITS], c[TINY_UNITS];
    vec z[4 * TINY_UNITS > LSTMEXT_MOST_TINY_INPUTS ? 4 * TINY_UNITS : LSTMEXT_MOST_TINY_INPUTS];
    vec *h = values + inputs;
    spread_rows(h, 1, row_of(job->previous_h, first_row), (ptrdiff_t)job->previous_h.stride, rows, hidden);
    spread_rows(c, 1, row_of(job->c, first_row), (ptrdiff_t)job->c.stride, rows, hidden);
    for (size_t step = 0, row = first_row; step < job->steps; step++, row += job->step_rows) {
        spread_rows(z, 1, row_of(job->x, row), (ptrdiff_t)job->x.stride, rows, inputs);
        for (size_t at = 0; at < inputs; at++) values[at] = z[at];
        for (size_t gate = 0; gate < 4 * hidden; gate += SUMS_ACROSS) {
            const size_t tile = gate / (4 * UNITS_ACROSS), within = gate % (4 * UNITS_ACROSS);
            const real *weights =
                (const real *)job->cell->by_unit + tile * (1 + depth) * 4 * UNITS_ACROSS + within;
            if (4 * hidden - gate > 8)
                sum_across(z + gate, weights, values, depth, SUMS_ACROSS);
            else
                sum_across(z + gate, weights, values, depth, 8);
        }
        KERNEL(plain_gates)(
            &(lstmext_gates){.rows = 1, .units = hidden * LANES, .z = {z, 0}, .c = {c, 0}, .h = {h, 0}});
        collect_rows(row_of(job->h, row), (ptrdiff_t)job->h.stride, h, 1, rows, hidden);
    }
    collect_rows(row_of(job->c, first_row), (ptrdiff_t)job->c.stride, c, 1, rows, hidden);
}

static void KERNEL(steps_across)(const lstmext_stretch *job) {
    for (size_t row = 0; row < job->rows; row += LANES)
        take_steps_across(job, row, job->rows - row < LANES ? job->rows - row : LANES);
}
