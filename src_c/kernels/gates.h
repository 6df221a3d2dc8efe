/* From the gates' sums to the new c and h. z has the column order drawn in model/pack.c. */

/* The last group of units may be narrow. Its spare lanes compute garbage that nothing reads. */
INLINE size_t group_width(size_t units, size_t first) {
    return units - first < LANES ? units - first : LANES;
}

enum { PANELS_AT_ONCE = 3, GROUPS_AT_ONCE = 6 };

/* A place in a sweep over rows that are `width` wide. */
typedef struct {
    size_t row, column;
} cursor;

INLINE cursor advance(cursor *at, size_t step, size_t width) {
    const cursor before = *at;
    at->column += step;
    if (at->column >= width) *at = (cursor){at->row + 1, 0};
    return before;
}

INLINE void exponentiate_panels(const lstmext_gates *job, cursor *next, const size_t count) {
    real *panels[PANELS_AT_ONCE];
    vec x[PANELS_AT_ONCE * PANEL_VECTORS];
    UNROLL (at, count) {
        const cursor place = advance(next, PANEL, 4 * job->units);
        panels[at] = row_of(job->z, place.row) + place.column;
    }
    UNROLL (v, count * PANEL_VECTORS) x[v] = vec_load(panels[v / PANEL_VECTORS] + v % PANEL_VECTORS * LANES);
    tanh_numerators(x, count * PANEL_VECTORS);
    UNROLL (v, count * PANEL_VECTORS) vec_store(panels[v / PANEL_VECTORS] + v % PANEL_VECTORS * LANES, x[v]);
}

INLINE void update_groups(const lstmext_gates *job, cursor *next, const size_t count) {
    real *h[GROUPS_AT_ONCE];
    vec cell[GROUPS_AT_ONCE], output[GROUPS_AT_ONCE];
    UNROLL (at, count) {
        const cursor place = advance(next, LANES, job->units);
        const size_t width = group_width(job->units, place.column);
        const real *z = row_of(job->z, place.row) + 4 * place.column;
        real *c = row_of(job->c, place.row) + place.column;
        vec input = vec_load(z) + 2, forget = vec_load(z + width) + 2, candidate = vec_load(z + 2 * width);
        cell[at] = vec_load(c) / forget + candidate / (input * (candidate + 2));
        vec_store(c, cell[at]);
        output[at] = vec_load(z + 3 * width) + 2;
        h[at] = row_of(job->h, place.row) + place.column;
    }
    tanh_numerators(cell, count);
    UNROLL (at, count) vec_store(h[at], cell[at] / (output[at] * (cell[at] + 2)));
}

/* Sigmoid gates, tanh twice and no other option. The sigmoids' weights are packed times -1/2, which is exact.
 * One function then serves every column: sigmoid(z) = 1 / (n + 2), with n the tanh numerator of -z / 2. */
static void KERNEL(plain_gates)(const lstmext_gates *gates) {
    const lstmext_gates job = *gates;
    cursor next = {0, 0};
    size_t left = job.rows * ((4 * job.units + PANEL - 1) / PANEL);
    for (; left >= PANELS_AT_ONCE; left -= PANELS_AT_ONCE) exponentiate_panels(&job, &next, PANELS_AT_ONCE);
    UNROLL (count, PANELS_AT_ONCE)
        if (count && count == left) exponentiate_panels(&job, &next, count);

    next = (cursor){0, 0};
    left = job.rows * ((job.units + LANES - 1) / LANES);
    for (; left >= GROUPS_AT_ONCE; left -= GROUPS_AT_ONCE) update_groups(&job, &next, GROUPS_AT_ONCE);
    UNROLL (count, GROUPS_AT_ONCE)
        if (count && count == left) update_groups(&job, &next, count);
}

static const double NORM_EPSILON = 1e-8; /* as in TFLite */

/* One gate of one row, through its peephole, norm, clip and activation, into its row of scratch. */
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

/* Every option. With layer norm, the range must be all of the units. */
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
            vec cell = vec_fma(f, vec_load(c + unit), i * vec_load(candidate + unit));
            cell = vec_clamp(cell, -clip, clip);
            vec_store(c + unit, cell);
            vec_store(h + unit, cell);
        }
        activate_row(h, units, &options->output);
        const real *output = finish_gate(job, row, gates - 1);
        for (size_t unit = 0; unit < units; unit += LANES)
            vec_store(h + unit, vec_load(h + unit) * vec_load(output + unit));
    }
}
