/* Attention, with a work-item for each head of each query. No score is stored: the keys come in blocks, and
 * the sums so far are scaled down whenever a block raises the largest score. `mask` and `additive` may be
 * null. */
#define BLOCK 16

INLINE real score_of(__global const real *query, __global const real *key, __global const real *additive,
                     long size) {
    real score = 0;
    if (additive)
        for (long at = 0; at < size; at++) score += additive[at] * tanh(query[at] + key[at]);
    else
        for (long at = 0; at < size; at++) score += query[at] * key[at];
    return score;
}

KERNEL attend(const long4 sizes, VIEW(out), VIEW(queries), VIEW(keys), VIEW(values), VIEW(mask),
              __global const long *key_lengths, __global const real *additive, const long causal) {
    const long steps = sizes.x, batch = sizes.y, heads = sizes.z, key_steps = sizes.w;
    /* Neighbours take steps of one head, so they read the same keys. */
    const long step = get_global_id(0) % steps, place = get_global_id(0) / steps;
    const long head = place % heads, row = place / heads;
    if (row >= batch) return;
    const long size = WIDTH(keys) / heads, width = WIDTH(values) / heads;
    const long length = length_of(key_lengths, row, key_steps), end = causal ? min(length, step + 1) : length;
    __global const real *query = VECTOR(queries, step, row) + head * size;
    __global real *result = VECTOR(out, step, row) + head * width;
    for (long at = 0; at < width; at++) result[at] = 0;

    real top = -INFINITY, total = 0;
    for (long time = 0; time < end;) {
        real weights[BLOCK], highest = top, sum = 0;
        long places[BLOCK];
        int count = 0;
        for (; time < end && count < BLOCK; time++) {
            if (mask && *VECTOR(mask, time, row) == 0) continue;
            weights[count] = score_of(query, VECTOR(keys, time, row) + head * size,
                                      additive ? additive + head * size : additive, size);
            highest = fmax(highest, weights[count]);
            places[count++] = PLACE(values, time, row) + head * width;
        }
        const real fade = highest == top ? 1 : exp(top - highest);
        for (int key = 0; key < count; key++) sum += weights[key] = exp(weights[key] - highest);
        total = total * fade + sum;
        top = highest;
        for (long at = 0; at < width; at++) {
            sum = 0;
            for (int key = 0; key < count; key++) sum += weights[key] * values[places[key] + at];
            result[at] = result[at] * fade + sum;
        }
    }
    for (long at = 0; at < width && total != 0; at++) result[at] /= total;
}
