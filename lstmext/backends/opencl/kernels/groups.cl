/* Kernels with a work-group for each group of `size` features. */

#define FIND_GROUP                                                                                           \
    const long groups = WIDTH(out) / size, place = get_group_id(0) / groups;                                 \
    const long step = place / batch, row = place % batch, first = get_group_id(0) % groups * size;           \
    __global const real *x = VECTOR(in, step, row) + first;                                                  \
    __global real *y = VECTOR(out, step, row) + first

#define EACH_FEATURE for (int at = get_local_id(0); at < size; at += GROUP)

/* Sums over the work-group. No barrier follows the reading, so each use needs a scratch of its own. */
INLINE real total_of(real part, __local real *scratch) {
    scratch[get_local_id(0)] = part;
    barrier(CLK_LOCAL_MEM_FENCE);
    real total = 0;
    for (int other = 0; other < GROUP; other++) total += scratch[other];
    return total;
}

KERNEL softmax(const long batch, const long size, VIEW(out), VIEW(in), const long logarithm) {
    __local real tops[GROUP], sums[GROUP];
    FIND_GROUP;
    real top = -INFINITY, sum = 0;
    EACH_FEATURE top = fmax(top, x[at]);
    tops[get_local_id(0)] = top;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < GROUP; other++) top = fmax(top, tops[other]);

    EACH_FEATURE sum += exp(x[at] - top);
    const real total = total_of(sum, sums);
    EACH_FEATURE y[at] = logarithm ? x[at] - top - log(total) : exp(x[at] - top) / total;
}

/* Applies layer norm. In `weights`, the bias follows the scales. */
KERNEL standardize(const long batch, const long size, VIEW(out), VIEW(in), __global const real *weights,
                   const real epsilon) {
    __local real sums[GROUP], squares[GROUP];
    FIND_GROUP;
    real sum = 0, square = 0;
    EACH_FEATURE sum += x[at];
    const real mean = total_of(sum, sums) / size;
    EACH_FEATURE square += (x[at] - mean) * (x[at] - mean);
    const real scale = rsqrt(total_of(square, squares) / size + epsilon);
    EACH_FEATURE y[at] = (x[at] - mean) * scale * weights[at] + weights[size + at];
}
