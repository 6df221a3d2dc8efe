/* Turns a GRU's or a plain RNN's sums into its new h. Each gate is a block of `padded` columns. Every loop
 * takes all the rows, so that their chains of dependent operations overlap. */

#define EACH_VECTOR(width)                                                                                   \
    for (size_t row = 0; row < job->rows; row++)                                                             \
        for (size_t at = 0; at < (width); at += LANES)

#define PLACE(rows, block) (row_of(job->rows, row) + (block) * padded + at)

static void activate_sums(const lstmext_gates *job, lstmext_rows sums, size_t width,
                          const lstmext_activation *how) {
    const double clip = job->settings->options.gate_clip;
    if (!__builtin_isinf(clip))
        KERNEL(activate)(sums, sums, job->rows, width, &(lstmext_activation){LSTMEXT_CLAMP, -clip, clip});
    KERNEL(activate)(sums, sums, job->rows, width, how);
}

INLINE void finish_update_and_reset(const lstmext_gates *job) {
    const size_t padded = job->settings->padded;
    EACH_VECTOR(2 * padded)
    vec_store(PLACE(recurrent, 0), vec_load(PLACE(z, 0)) + vec_load(PLACE(recurrent, 0)));
    activate_sums(job, job->recurrent, 2 * padded, &job->settings->options.gate);
}

static void KERNEL(reset_gates)(const lstmext_gates *job) {
    const size_t padded = job->settings->padded;
    finish_update_and_reset(job);
    EACH_VECTOR(padded)
    vec_store(PLACE(h, 0), vec_load(PLACE(recurrent, 1)) * vec_load(PLACE(previous_h, 0)));
}

static void KERNEL(simple_gates)(const lstmext_gates *gates) {
    const lstmext_gates copy = *gates, *job = &copy; /* the stores below can't alias a copy */
    const lstmext_cell_kind kind = job->settings->options.kind;
    const size_t padded = job->settings->padded, candidate = job->settings->gates - 1;
    if (kind == LSTMEXT_GRU) finish_update_and_reset(job);
    EACH_VECTOR(padded) {
        const vec reset = kind == LSTMEXT_GRU ? vec_load(PLACE(recurrent, 1)) : vec_splat(1);
        vec_store(PLACE(h, 0),
                  vec_fma(reset, vec_load(PLACE(recurrent, candidate)), vec_load(PLACE(z, candidate))));
    }
    activate_sums(job, job->h, padded, &job->settings->options.candidate);
    if (kind == LSTMEXT_RNN) return;
    EACH_VECTOR(padded) {
        const vec update = vec_load(PLACE(recurrent, 0));
        vec_store(PLACE(h, 0),
                  vec_fma(update, vec_load(PLACE(previous_h, 0)), (1 - update) * vec_load(PLACE(h, 0))));
    }
}

#undef PLACE
