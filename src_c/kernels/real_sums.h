/* A tile's sums for weights of the element type. */

typedef vec sum_vec;
typedef lstmext_rows tile_start, tile_end;

INLINE size_t most_sums(size_t per_word) { return (void)per_word, ACCUMULATORS; }

INLINE size_t words_at_once(size_t per_word) { return (void)per_word, 1; }

INLINE tile_start start_of_tile(const lstmext_product *job, size_t row, size_t column) {
    return corner_of(job->start, row, column);
}

INLINE sum_vec first_sum(tile_start start, size_t row, size_t column, size_t per_word) {
    return (void)per_word, vec_load(row_of(start, row) + column);
}

INLINE sum_vec add_products(sum_vec sum, const real *input, const real *weights, size_t per_word) {
    return (void)per_word, vec_fma(vec_splat(*input), vec_load(weights), sum);
}

INLINE tile_end end_of_tile(const lstmext_product *job, size_t row, size_t column) {
    return corner_of(job->out, row, column);
}

INLINE void store_sum(tile_end out, size_t row, size_t column, sum_vec sum) {
    vec_store(row_of(out, row) + column, sum);
}
