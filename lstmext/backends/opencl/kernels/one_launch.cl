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
    return clip(sum, PROJECTION_CLIP);
}

/* h0 and c0 may be null, or h and c themselves. y may be null. */
KERNEL whole_run(const long first_visit, const long visits, const long steps, const long batch,
                 __global const real4 *weights, __global const real4 *z, __global const long *lengths,
                 VIEW(h0), VIEW(c0), VIEW(h), VIEW(c), VIEW(y)) {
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
    real cell = c0 && owns_unit ? VECTOR(c0, direction, row)[unit] : 0;

    /* The visits of this run that fall inside the row. */
    const long begin = max(first_visit, is_backward(direction) ? steps - length : 0);
    const long end = min(first_visit + visits, is_backward(direction) ? steps : length);
    long next = ((direction * visits + begin - first_visit) * batch + row) * HIDDEN + unit;
    real4 ahead = owns_unit && begin < end ? z[next] : (real4)0;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (long visit = begin; visit < end; visit++) {
        real4 sum = ahead;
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
        real value = 0;
        finish_units(&sum, &cell, &value, id, weights, scratch);
        const long time = output_time(time_of(direction, visit, steps), length);
        const long place = PLACE(y, time, row) + direction * OUTPUTS;
#if PROJECTED
        if (owns_unit) unprojected[unit] = value;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = id; at < OUTPUTS; at += GROUP) {
            latest_h[at] = project(weights, unprojected, at);
            if (y) y[place + at] = latest_h[at];
        }
#else
        if (owns_unit) latest_h[unit] = value;
        if (owns_unit && y) y[place + unit] = value;
#endif
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    for (int at = id; at < WIDTH(h); at += GROUP)
        VECTOR(h, direction, row)[at] = at < OUTPUTS ? latest_h[at] : 0;
    for (int at = id; at < WIDTH(c); at += GROUP) VECTOR(c, direction, row)[at] = at < HIDDEN ? cell : 0;
}
