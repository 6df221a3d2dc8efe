/* Moves rows into the lanes of vectors, and back. */

/* Each round swaps the two off-diagonal blocks of every square of a size. */
INLINE void transpose(vec *square) {
    const vec_bits lanes = vec_lane_numbers();
    UNROLL (round, (size_t)__builtin_ctz(LANES)) {
        const real_bits size = LANES / 2 >> round;
        const vec_bits from = lanes + ((vec_bits)((lanes & size) != 0) & (LANES - size));
        UNROLL (at, LANES)
            if (!(at & size)) {
                const vec a = square[at], b = square[at + size];
                square[at] = vec_shuffle(a, b, from);
                square[at + size] = vec_shuffle(a, b, from + size);
            }
    }
}

/* This and collect_rows move LANES by LANES values at a time. The vectors lie `apart`. Lanes past the last
 * row repeat that row. */
static void spread_rows(vec *to, size_t apart, const real *from, ptrdiff_t stride, size_t rows,
                        size_t width) {
    for (size_t column = 0; column < width; column += LANES) {
        vec square[LANES];
        const real *row = from + column;
        UNROLL (at, LANES) {
            square[at] = vec_load(row);
            row += at + 1 < rows && at + 1 < LANES ? stride : 0;
        }
        transpose(square);
        UNROLL (at, LANES) to[(column + at) * apart] = square[at];
    }
}

static void collect_rows(real *to, ptrdiff_t stride, const vec *from, size_t apart, size_t rows,
                         size_t width) {
    for (size_t column = 0; column < width; column += LANES) {
        vec square[LANES];
        UNROLL (at, LANES) square[at] = from[(column + at) * apart];
        transpose(square);
        UNROLL (at, LANES)
            if (at < rows) vec_store(to + (ptrdiff_t)at * stride + column, square[at]);
    }
}
