/* Turns an LSTM's sums into its new c and h, with any options. model/matrix.c draws the columns of z.
 */

/* The last group of units may be narrow. Its spare lanes compute garbage that nothing reads. */
INLINE size_t group_width(size_t units, size_t first) {
    return units - first < LANES ? units - first : LANES;
}

/* The last group goes value by value, since it may be narrow. */
static void KERNEL(order_sums)(const lstmext_gate_settings *cell, bool plain, const void *sums, void *z) {
    const size_t units = cell->hidden, gates = cell->gates, whole = units / LANES * LANES,
                 left = units - whole;
    const bool apart = cell->options.kind != LSTMEXT_LSTM;
    const size_t next_group = apart ? LANES : gates * LANES,
                 width = plain ? lstmext_plain_width(left, LANES) : left;
    for (size_t gate = 0; gate < gates; gate++) {
        const real *from = (const real *)sums + gate * units, scale = (real)(plain && gate != 2 ? -0.5 : 1);
        real *to = (real *)z + gate * (apart ? cell->padded : LANES);
        for (size_t unit = 0; unit < whole; unit += LANES, to += next_group)
            vec_store(to, vec_load(from + unit) * scale);
        to -= apart ? 0 : gate * (LANES - width);
        for (size_t unit = 0; unit < left; unit++) to[unit] = from[whole + unit] * scale;
    }
}

static const double NORM_EPSILON = 1e-8; /* as in TFLite */

/* Takes one gate of one row, through its peephole, norm, clip and activation, into its row of scratch. */
static const real *finish_gate(const lstmext_gates *job, size_t row, size_t gate) {
    const lstmext_gate_settings *cell = job->settings;
    const size_t units = job->units, start = gate * cell->padded + job->first_unit;
    const bool candidate = gate == cell->gates - 2;
    const real *z = row_of(job->z, row), *c = row_of(job->c, row);
    const real *peephole = cell->peepholes && !candidate ? (const real *)cell->peepholes + start : 0;
    real *out = (real *)job->scratch + start;

    for (size_t unit = 0; unit < units; unit += LANES) {
        vec sum = vec_load(z + cell->gates * unit + gate * group_width(units, unit));
        if (peephole) sum = vec_fma(vec_load(peephole + unit), vec_load(c + unit), sum);
        vec_store(out + unit, sum);
    }
    if (cell->norm_weights)
        normalize_row(out, out, units, (const real *)cell->norm_weights + start,
                      (const real *)cell->norm_bias + start, NORM_EPSILON);
    const double clip = cell->options.gate_clip;
    if (!__builtin_isinf(clip)) activate_row(out, units, &(lstmext_activation){LSTMEXT_CLAMP, -clip, clip});
    activate_row(out, units, candidate ? &cell->options.candidate : &cell->options.gate);
    return out;
}

/* With layer norm, the range must be all of the units. */
static void KERNEL(general_gates)(const lstmext_gates *job) {
    const lstmext_cell_options *options = &job->settings->options;
    const lstmext_coupling coupling = options->coupling;
    const size_t units = job->units, gates = job->settings->gates;
    const real clip = (real)options->cell_clip;
    for (size_t row = 0; row < job->rows; row++) {
        real *c = row_of(job->c, row), *h = row_of(job->h, row);
        const real *input = finish_gate(job, row, 0);
        const real *forget = coupling == LSTMEXT_UNCOUPLED ? finish_gate(job, row, 1) : input;
        const real *candidate = finish_gate(job, row, gates - 2);
        for (size_t unit = 0; unit < units; unit += LANES) {
            vec i = vec_load(input + unit), f = vec_load(forget + unit);
            if (coupling == LSTMEXT_DERIVE_INPUT) i = 1 - f;
            if (coupling == LSTMEXT_DERIVE_FORGET) f = 1 - i;
            vec new_c = vec_fma(f, vec_load(c + unit), i * vec_load(candidate + unit));
            new_c = vec_clamp(new_c, -clip, clip);
            vec_store(c + unit, new_c);
            vec_store(h + unit, new_c);
        }
        activate_row(h, units, &options->output);
        const real *output = finish_gate(job, row, gates - 1);
        for (size_t unit = 0; unit < units; unit += LANES)
            vec_store(h + unit, vec_load(h + unit) * vec_load(output + unit));
    }
}
