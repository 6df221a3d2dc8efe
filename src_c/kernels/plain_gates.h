/* The usual LSTM: sigmoid gates, tanh twice and no other option.
 *
 * The sigmoids' weights are packed times -1/2, which is exact. One function then serves every column:
 * sigmoid(z) = 1 / (n + 2), with n the tanh numerator of -z / 2. Every kernel of this cell goes through the
 * two formulas below, and so gives the same bits. Their arguments, other than c, are such numerators. */

INLINE vec next_c(vec c, vec input, vec forget, vec candidate) {
    return c / (forget + 2) + candidate / ((input + 2) * (candidate + 2));
}

INLINE vec next_h(vec output, vec new_c) { return new_c / ((output + 2) * (new_c + 2)); }

INLINE void make_numerators(real *z, const real *upper, const size_t count, const size_t terms) {
    vec x[MOST_AT_ONCE];
    UNROLL (at, count) x[at] = vec_load(z + at * LANES);
    if (upper)
        UNROLL (at, count) x[at] += vec_load(upper + at * LANES);
    tanh_numerators(x, count, terms);
    UNROLL (at, count) vec_store(z + at * LANES, x[at]);
}

/* Where a group of units has its gates, c and h. A narrow group's spare lanes compute garbage that nothing
 * reads. */
typedef struct {
    const real *z;
    real *c, *h;
} group_place;

/* Updates `count` groups, each `next` elements after the one before, whose gates are `width` apart. */
INLINE void update_groups(group_place first, const size_t next[3], size_t width, const size_t count,
                          const size_t terms) {
    vec new_c[MOST_AT_ONCE];
    UNROLL (at, count) {
        const real *z = first.z + at * next[0];
        real *c = first.c + at * next[1];
        new_c[at] = next_c(vec_load(c), vec_load(z), vec_load(z + width), vec_load(z + 2 * width));
        vec_store(c, new_c[at]);
    }
    tanh_numerators(new_c, count, terms);
    UNROLL (at, count)
        vec_store(first.h + at * next[2], next_h(vec_load(first.z + at * next[0] + 3 * width), new_c[at]));
}

/* Runs `statement` for pieces of `total`. Each starts at `first`, and its `count` is a constant. */
#define IN_PIECES(total, statement)                                                                          \
    do {                                                                                                     \
        size_t first = 0;                                                                                    \
        for (const size_t count = MOST_AT_ONCE; first + count <= (total); first += count) statement;         \
        UNROLL (count, MOST_AT_ONCE)                                                                         \
            if (count && first + count == (total)) statement;                                                \
    } while (0)

INLINE void update_along(group_place at, size_t groups, const size_t terms) {
    IN_PIECES(groups, update_groups(
                          (group_place){at.z + 4 * first * LANES, at.c + first * LANES, at.h + first * LANES},
                          (size_t[]){4 * LANES, LANES, LANES}, LANES, count, terms));
}

INLINE void update_down(const lstmext_gates *job, size_t unit, size_t width, const size_t terms) {
    const lstmext_rows z = job->z, c = job->c, h = job->h;
    const size_t rows = job->rows;
    IN_PIECES(rows, update_groups((group_place){row_of(z, first) + 4 * unit, row_of(c, first) + unit,
                                                row_of(h, first) + unit},
                                  (size_t[]){z.stride, c.stride, h.stride}, width, count, terms));
}

/* `terms` is the length of the exponential's series. */
INLINE void finish_plain_gates(const lstmext_gates *job, const size_t terms) {
    const size_t rows = job->rows, last = (job->units - 1) / LANES * LANES;
    const size_t width = lstmext_plain_width(job->units - last, LANES), vectors = 4 * (last + width) / LANES;
    for (size_t row = 0; row < rows; row++) {
        real *z = row_of(job->z, row);
        const real *upper = job->recurrent.data ? row_of(job->recurrent, row) : NULL;
        IN_PIECES(vectors,
                  make_numerators(z + first * LANES, upper ? upper + first * LANES : NULL, count, terms));
    }
    /* Groups that are updated together hide each other's latency, so go whichever way has more of them. */
    const size_t whole = last / LANES + (width == LANES), along = whole > rows ? whole : 0;
    for (size_t row = 0; along && row < rows; row++)
        update_along((group_place){row_of(job->z, row), row_of(job->c, row), row_of(job->h, row)}, along,
                     terms);
    for (size_t unit = along * LANES; unit <= last; unit += LANES)
        update_down(job, unit, unit == last ? width : LANES, terms);
}
