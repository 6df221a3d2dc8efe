/* Turns the gates' sums into the new c and h. A unit's gates are one real4: input, forget, candidate, output;
 * or for a GRU update, reset, candidate, and the recurrent part of the candidate.
 * packing.py draws the weights, and defines the places in them and the cell's options. */

/* A cell visits the steps in its own order. z is (direction, visit in this run, row, unit). */
INLINE bool is_backward(int direction) { return BACKWARD >> direction & 1; }

INLINE long time_of(int direction, long visit, long steps) {
    return is_backward(direction) ? steps - 1 - visit : visit;
}

/* The arguments that both paths' kernels begin with. The lengths, the mask and either y may be null. */
#define RUN_ARGUMENTS                                                                                        \
    const long first_visit, const long visits, const long steps, const long batch,                           \
        __global const real4 *weights, __global real4 *z, __global const long *lengths, VIEW(mask),          \
        VIEW(first_y), VIEW(second_y)

#define IS_VISIBLE(time, row) (!mask || *VECTOR(mask, time, row) != 0)
#define Y (DIRECTIONS > 1 && direction ? second_y : first_y)
#define Y_PLACE(time, row)                                                                                   \
    (DIRECTIONS > 1 && direction ? PLACE(second_y, time, row) : PLACE(first_y, time, row))

INLINE real clip(real x, real limit) { return isinf(limit) ? x : between(x, -limit, limit); }

INLINE real gate(real sum) { return activate(clip(sum, GATE_CLIP), GATE_ACTIVATION); }

INLINE real candidate(real sum) { return activate(clip(sum, GATE_CLIP), CANDIDATE_ACTIVATION); }

/* An infinite input would leave NaN in a place whose weights are zeros. */
INLINE real4 input_sums(real4 z) { return KIND == GRU ? (real4)(z.xyz, 0) : z; }

INLINE real blend(real4 z, real recurrent, real h) {
    const real update = gate(z.x);
    return update * h + (1 - update) * candidate(z.z + recurrent);
}

/* Returns the new h from the second product's sum. */
INLINE real finish_output(real sum, real4 z, real h) {
    return KIND == GRU_RESET_BEFORE ? blend(z, sum, h) : clip(sum, PROJECTION_CLIP);
}

#define EACH_UNIT for (int at = 0, unit = first_unit; at < UNITS_EACH && unit < HIDDEN; at++, unit += GROUP)

#define GATHERERS (GROUP < 16 ? GROUP : 16)
#define NORM_SCRATCH (LAYER_NORM ? GROUP + GATHERERS : 1)

#if LAYER_NORM
/* Each barrier also ends the reading of the part of scratch that is written next. */
INLINE real4 group_sum(real4 value, __local real4 *scratch) {
    const int id = get_local_id(0);
    scratch[id] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id < GATHERERS) {
        for (int other = id + GATHERERS; other < GROUP; other += GATHERERS) value += scratch[other];
        scratch[GROUP + id] = value;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    real4 total = 0;
    for (int other = 0; other < GATHERERS; other++) total += scratch[GROUP + other];
    return total;
}
#endif

/* Layer norm takes the mean and then the variance, and uses TFLite's epsilon, to match TFLite. */
INLINE void normalize_units(real4 *z, int first_unit, __global const real4 *weights, __local real4 *scratch) {
#if LAYER_NORM
    real4 sum = 0, squares = 0;
    EACH_UNIT sum += z[at];
    const real4 mean = group_sum(sum, scratch) / (real)HIDDEN;
    EACH_UNIT squares += (z[at] - mean) * (z[at] - mean);
    const real4 scale = rsqrt(group_sum(squares, scratch) / (real)HIDDEN + NORM_EPSILON);
    EACH_UNIT z[at] = (z[at] - mean) * scale * weights[NORM_WEIGHTS_AT + unit] + weights[LATE_BIAS_AT + unit];
#endif
}

/* Finishes the units first_unit, first_unit + GROUP and so on. With layer norm, the whole work-group must
 * call this, and have one row's units between them. A GRU is given its h. If PROJECTED, h gets what the
 * second product takes. */
INLINE void finish_units(real4 *z, real *c, real *h, int first_unit, __global const real4 *weights,
                         __local real4 *scratch) {
#if KIND == RNN
    *h = candidate(z->z);
#elif KIND == GRU
    *h =
        blend(*z, gate(z->y) * (z->w + (first_unit < HIDDEN ? weights[LATE_BIAS_AT + first_unit].w : 0)), *h);
#elif KIND == GRU_RESET_BEFORE
    *h *= gate(z->y);
#else
    real output_sums[UNITS_EACH];
    EACH_UNIT {
        output_sums[at] = z[at].w;
        if (PEEPHOLES) z[at].xy += weights[PEEPHOLES_AT + unit].xy * c[at];
    }
    normalize_units(z, first_unit, weights, scratch);
    EACH_UNIT {
        const real input = DERIVE_INPUT ? 1 - gate(z[at].y) : gate(z[at].x);
        const real forget = DERIVE_FORGET ? 1 - input : gate(z[at].y);
        c[at] = clip(forget * c[at] + input * candidate(z[at].z), CELL_CLIP);
    }
#if PEEPHOLES
    EACH_UNIT z[at].w = output_sums[at] + weights[PEEPHOLES_AT + unit].w * c[at];
    normalize_units(z, first_unit, weights, scratch);
#endif
    EACH_UNIT h[at] = gate(z[at].w) * activate(c[at], OUTPUT_ACTIVATION);
#endif
}
