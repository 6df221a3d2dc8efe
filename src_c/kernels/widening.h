/* Where many rows of int8 would spill much, they are kept as int16 instead, and the weights are widened to
 * match. The sums are the same. */

enum {
    WIDENED = -1, /* in place of the first row's number of spills */
    WIDENING_ROWS = 8,
    DEEPEST_WIDENED = 1024,
    WIDENED_ROOM = DEEPEST_WIDENED / 2 * PANEL,
};

/* int16 takes as long as a spill in every eighth word, and the widening as long as twelve rows' spills. */
INLINE bool repays_widening(const lstmext_matrix *matrix, size_t rows, size_t spills, size_t in_rows) {
    return matrix->depth <= DEEPEST_WIDENED && 8 * spills * rows > in_rows * matrix->words * (rows + 12);
}

INLINE void widen_panel(real *to, const real *from, size_t words) {
    for (size_t word = 0; word < words; word++, from += PANEL, to += 2 * PANEL)
        UNROLL (half, 2)
            UNROLL (at, PANEL_VECTORS)
                vec_store(to + half * PANEL + at * LANES,
                          (vec)ints_widened(ints_load(from + at * LANES), (uint32_t)half));
}

/* Widens as many panels at a time as fill half of the room, so that the inputs have some of L1 too. */
static void multiply_widened(const lstmext_product *job) {
    vec room[WIDENED_ROOM / LANES];
    const lstmext_matrix *stored = job->terms[0].matrix;
    lstmext_matrix wide = {
        .panels = room, .words = 2 * stored->words, .panel_stride = 2 * stored->words * PANEL};
    const size_t most = (WIDENED_ROOM / 2 + wide.panel_stride - 1) / wide.panel_stride * PANEL;
    lstmext_product part = {.rows = job->rows, .term_count = 1, .terms = {{job->terms[0].input, &wide}}};
    for (size_t done = 0; done < job->columns; done += part.columns) {
        const size_t column = job->first_column + done;
        part.columns = job->columns - done < most ? job->columns - done : most;
        for (size_t panel = 0; panel < part.columns / PANEL; panel++)
            widen_panel((real *)room + panel * wide.panel_stride,
                        (const real *)stored->panels + (column / PANEL + panel) * stored->panel_stride,
                        stored->words);
        wide.scales = stored->scales + column;
        wide.first_sums = stored->first_sums + column;
        part.start = corner_of(job->start, 0, done);
        part.out = corner_of(job->out, 0, done);
        KERNEL(multiply_int16)(&part);
    }
}
