/* The usual LSTM: sigmoid gates, tanh twice and no other option.
 *
 * The sigmoids' weights are packed times -1/2, which is exact. One function then serves every column:
 * sigmoid(z) = 1 / (n + 2), with n the tanh numerator of -z / 2. Every kernel of this cell goes through the
 * two formulas below, and so gives the same bits. Their arguments, other than c, are such numerators. */

INLINE vec next_c(vec c, vec input, vec forget, vec candidate) {
    return c / (forget + 2) + candidate / ((input + 2) * (candidate + 2));
}

INLINE vec next_h(vec output, vec new_c) { return new_c / ((output + 2) * (new_c + 2)); }

/* Returns one gate of the group whose sums start at z and fill `vectors`. */
INLINE vec gate_of(const vec *z, const size_t gate, const size_t vectors) {
    const vec holder = z[gate * vectors / 4];
    const real_bits first = (real_bits)(gate * vectors % 4 * LANES / 4);
    return first ? vec_shuffle(holder, holder, (vec_lane_numbers() + first) % LANES) : holder;
}

/* Updates a group's c, and leaves its output gate in h. The divisions overlap with the next group's
 * exponentials. A narrow group's spare lanes compute garbage that nothing reads. */
INLINE void update_c(const real *sums, const real *upper, const size_t vectors, real *c, real *h,
                     const size_t terms) {
    vec z[4];
    UNROLL (at, vectors) z[at] = vec_load(sums + at * LANES);
    if (upper)
        UNROLL (at, vectors) z[at] += vec_load(upper + at * LANES);
    tanh_numerators(z, vectors, terms);
    vec_store(h, gate_of(z, 3, vectors));
    vec_store(c, next_c(vec_load(c), gate_of(z, 0, vectors), gate_of(z, 1, vectors), gate_of(z, 2, vectors)));
}

INLINE void finish_some_h(lstmext_rows c, lstmext_rows h, const size_t rows, const size_t terms) {
    vec new_c[MOST_AT_ONCE];
    UNROLL (row, rows) new_c[row] = vec_load(row_of(c, row));
    tanh_numerators(new_c, rows, terms);
    UNROLL (row, rows) vec_store(row_of(h, row), next_h(vec_load(row_of(h, row)), new_c[row]));
}

/* Finishes one group in each row of h, which holds the output gates. Rows taken together hide each other's
 * latency. */
INLINE void finish_h(lstmext_rows c, lstmext_rows h, size_t rows, const size_t terms) {
    size_t first = 0;
    for (; first + MOST_AT_ONCE <= rows; first += MOST_AT_ONCE)
        finish_some_h(corner_of(c, first, 0), corner_of(h, first, 0), MOST_AT_ONCE, terms);
    UNROLL (count, MOST_AT_ONCE)
        if (count && first + count == rows)
            finish_some_h(corner_of(c, first, 0), corner_of(h, first, 0), count, terms);
}

/* `terms` is the length of the exponential's series. */
INLINE void finish_plain_gates(const lstmext_gates *job, const size_t terms) {
    const size_t rows = job->rows, last = (job->units - 1) / LANES * LANES, groups = last / LANES + 1;
    const size_t width = lstmext_plain_width(job->units - last, LANES),
                 whole = width == LANES ? last + LANES : last;
    const lstmext_rows all_z = job->z, all_upper = job->recurrent, all_c = job->c, all_h = job->h;
    for (size_t row = 0; row < rows; row++) {
        const real *z = row_of(all_z, row), *upper = all_upper.data ? row_of(all_upper, row) : NULL;
        real *c = row_of(all_c, row), *h = row_of(all_h, row);
        if (2 * width == LANES)
            update_c(z + 4 * last, upper ? upper + 4 * last : NULL, 2, c + last, h + last, terms);
        if (4 * width == LANES)
            update_c(z + 4 * last, upper ? upper + 4 * last : NULL, 1, c + last, h + last, terms);
        for (size_t unit = 0; unit < whole; unit += LANES)
            update_c(z + 4 * unit, upper ? upper + 4 * unit : NULL, 4, c + unit, h + unit, terms);
    }
    /* Go whichever way has more groups. */
    if (groups > rows)
        for (size_t row = 0; row < rows; row++)
            finish_h((lstmext_rows){row_of(all_c, row), LANES}, (lstmext_rows){row_of(all_h, row), LANES},
                     groups, terms);
    else
        for (size_t unit = 0; unit <= last; unit += LANES)
            finish_h(corner_of(all_c, 0, unit), corner_of(all_h, 0, unit), rows, terms);
}
