/* A tile's sums for narrow weights. They are exact, and are scaled only when they are whole. */

typedef ints sum_vec;
typedef const int32_t *tile_start;

typedef struct {
    lstmext_rows start, out, input;
    const float *scales;
} tile_end;

INLINE size_t most_sums(size_t per_word) { return per_word == 4 ? INT8_SUMS : INT16_SUMS; }

INLINE tile_start start_of_tile(const lstmext_product *job, size_t row, size_t column) {
    return (void)row, job->terms[0].matrix->first_sums + job->first_column + column;
}

INLINE sum_vec first_sum(tile_start start, size_t row, size_t column, size_t per_word) {
    return (void)row, per_word == 4 && INT8_OFFSET ? ints_load(start + column) : (ints){0};
}

INLINE sum_vec add_products(sum_vec sum, const real *input, const real *weights, size_t per_word) {
    return per_word == 4 ? ints_dot4(sum, input, weights) : ints_dot2(sum, input, weights);
}

INLINE tile_end end_of_tile(const lstmext_product *job, size_t row, size_t column) {
    return (tile_end){corner_of(job->start, row, column), corner_of(job->out, row, column),
                      corner_of(job->terms[0].input, row, 0),
                      job->terms[0].matrix->scales + job->first_column + column};
}

/* A column's scale is at most one and a row's is finite, so a sum of zero stays zero. */
INLINE void store_sum(tile_end end, size_t row, size_t column, sum_vec sum) {
    const vec scaled = __builtin_convertvector(sum, vec) * vec_load(end.scales + column);
    vec_store(row_of(end.out, row) + column,
              vec_fma(scaled, vec_splat(*row_of(end.input, row)), vec_load(row_of(end.start, row) + column)));
}
