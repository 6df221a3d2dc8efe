/* Softmax, or its LOGARITHM, with a work-group for each vector. */
KERNEL softmax(const long batch, VIEW(out), VIEW(in)) {
    __local real tops[GROUP], sums[GROUP];
    const int id = get_local_id(0), width = WIDTH(out);
    const long step = get_group_id(0) / batch, row = get_group_id(0) % batch;
    __global const real *x = VECTOR(in, step, row);

    real top = -INFINITY;
    for (int at = id; at < width; at += GROUP) top = fmax(top, x[at]);
    tops[id] = top;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < GROUP; other++) top = fmax(top, tops[other]);

    real sum = 0, total = 0;
    for (int at = id; at < width; at += GROUP) sum += exp(x[at] - top);
    sums[id] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < GROUP; other++) total += sums[other];

    for (int at = id; at < width; at += GROUP)
        VECTOR(out, step, row)[at] = LOGARITHM ? x[at] - top - log(total) : exp(x[at] - top) / total;
}
