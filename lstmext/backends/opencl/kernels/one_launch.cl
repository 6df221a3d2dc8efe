/* A whole run of steps in one launch, with a work-group for each row and direction.
 *
 * A unit has SPLITS work-items, which each take CHUNKS_EACH chunks of four values of h. The weights of the
 * first HELD chunks stay in registers, and the others come through the cache at every step. */
#define CHUNKS DIVIDE_UP(OUTPUTS, 4)

INLINE void load_chunk(real4 *four, __global const real4 *weights, int chunk, int unit) {
    UNROLLED for (int k = 0; k < 4; k++) {
        four[k] = chunk < CHUNKS ? weights[(4 * chunk + k) * RECURRENT_STRIDE + unit] : (real4)0;
    }
}

INLINE real project(__global const real4 *weights, __local const real *unprojected, int output) {
    __global const real *column = (__global const real *)(weights + PROJECTION_AT) + output;
    real sum = ((__global const real *)(weights + PROJECTION_BIAS_AT))[output];
    for (int unit = 0; unit < HIDDEN; unit++) sum += unprojected[unit] * column[unit * 4 * PROJECTION_STRIDE];
    return sum;
}

/* h0 and c0 may be null, or h and c themselves. */
KERNEL whole_run(RUN_ARGUMENTS, VIEW(h0), VIEW(c0), VIEW(h), VIEW(c)) {
    __local real4 h_chunks[SPLITS * CHUNKS_EACH], partial[GROUP], scratch[NORM_SCRATCH];
    __local real unprojected[PROJECTED ? HIDDEN : 1];
    __local real *latest_h = (__local real *)h_chunks;
    const int id = get_local_id(0), unit = id % HIDDEN, split = id / HIDDEN;
    const int direction = get_group_id(0) / batch;
    const long row = get_group_id(0) % batch, length = length_of(lengths, row, steps);
    const bool owns_unit = id < HIDDEN;
    weights += direction * CELL_STRIDE;

    real4 held[4 * HELD];
    UNROLLED for (int at = 0; at < HELD; at++) load_chunk(held + 4 * at, weights, split + at * SPLITS, unit);
    for (int at = id; at < 4 * SPLITS * CHUNKS_EACH; at += GROUP)
        latest_h[at] = h0 && at < OUTPUTS ? VECTOR(h0, direction, row)[at] : 0;
    real cell_state = c0 && owns_unit ? VECTOR(c0, direction, row)[unit] : 0;

    /* Only the visits from `begin` to `end` fall inside this row. */
    const long begin = max(first_visit, is_backward(direction) ? steps - length : 0);
    const long end = min(first_visit + visits, is_backward(direction) ? steps : length);
    long next = ((direction * visits + begin - first_visit) * batch + row) * HIDDEN + unit;
    real4 ahead = owns_unit && begin < end ? z[next] : (real4)0;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (long visit = begin; visit < end; visit++) {
        const long time = time_of(direction, visit, steps);
        const bool visible = IS_VISIBLE(time, row);
        real4 sum = input_sums(ahead);
        next += batch * HIDDEN;
        if (owns_unit && visit + 1 < end) ahead = z[next]; /* it has a whole step to arrive */
        UNROLLED for (int at = 0; at < HELD; at++) {
            sum = add_chunk(sum, h_chunks[split + at * SPLITS], held + 4 * at);
        }
#pragma unroll 2
        for (int at = HELD; at < CHUNKS_EACH; at++) {
            real4 four[4];
            load_chunk(four, weights, split + at * SPLITS, unit);
            sum = add_chunk(sum, h_chunks[split + at * SPLITS], four);
        }
        partial[id] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);

        if (owns_unit)
            for (int other = 1; other < SPLITS; other++) sum += partial[other * HIDDEN + unit];
        real value = owns_unit && !(KIND == LSTM || KIND == RNN) ? latest_h[unit] : 0, next_c = cell_state;
        finish_units(&sum, &next_c, &value, id, weights, scratch);
        if (visible) cell_state = next_c;
        const long place = Y_PLACE(time, row);
#if PROJECTED
        if (owns_unit) unprojected[unit] = value;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = id; at < OUTPUTS; at += GROUP) {
            if (visible) latest_h[at] = finish_output(project(weights, unprojected, at), sum, latest_h[at]);
            if (Y) Y[place + at] = latest_h[at];
        }
#else
        if (owns_unit && visible) latest_h[unit] = value;
        if (owns_unit && Y) Y[place + unit] = latest_h[unit];
#endif
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    for (int at = id; at < WIDTH(h); at += GROUP)
        VECTOR(h, direction, row)[at] = at < OUTPUTS ? latest_h[at] : 0;
    for (int at = id; at < WIDTH(c); at += GROUP)
        VECTOR(c, direction, row)[at] = at < HIDDEN ? cell_state : 0;
}
