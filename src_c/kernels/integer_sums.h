/* A tile's sums for quantised weights. They are exact, and are scaled only once they are complete. */

#ifdef PAIRWISE
enum { IS_PAIRWISE = true };
#else
enum { IS_PAIRWISE = false };
#endif

typedef ints sum_vec;

typedef struct {
    const int32_t *by_column;
    lstmext_rows input;
} tile_start;

typedef struct {
    lstmext_rows start, out, input;
    const float *scales;
} tile_end;

INLINE size_t most_sums(size_t per_word) { return per_word == 4 ? INT8_SUMS : INT16_SUMS; }

INLINE size_t words_at_once(size_t per_word) { return IS_PAIRWISE && per_word == 2 ? 2 : 1; }

INLINE tile_start start_of_tile(const lstmext_product *job, size_t row, size_t column) {
    return (tile_start){job->terms[0].matrix->first_sums + job->first_column + column,
                        corner_of(job->terms[0].input, row, LSTMEXT_ROW_FIRST_SUM)};
}

INLINE sum_vec first_sum(tile_start start, size_t row, size_t column, size_t per_word) {
    if (words_at_once(per_word) == 2)
        return ints_add(ints_load(start.by_column + column), ints_splat(row_of(start.input, row)));
    if (IS_PAIRWISE) return ints_splat(row_of(start.input, row));
    return per_word == 4 && INT8_OFFSET != 0 ? ints_load(start.by_column + column) : (ints){0};
}

INLINE sum_vec add_products(sum_vec sum, const real *input, const real *weights, size_t per_word) {
    return per_word == 4 ? ints_dot4(sum, input, weights) : ints_dot2(sum, input, weights);
}

/* A word of inputs that spilling.h has set aside, and where its weights are in a panel. */
typedef struct __attribute__((may_alias)) {
    int32_t inputs;
    uint32_t place;
} spill;

/* Returns where a row's spills begin, in words from the start of its integers. */
INLINE size_t spills_start(size_t words) { return (words + LANES - 1) / LANES * LANES; }

#ifdef PAIRWISE
/* Runs `statement` for each spill `one` of the row whose integers these are. */
#define EACH_SPILL(integers, words, statement)                                                               \
    for (const spill *                                                                                       \
             one = (const spill *)((integers) + spills_start(words)),                                        \
            *last = one + ((const any_word *)(integers))[LSTMEXT_ROW_SPILLS - LSTMEXT_ROW_INTEGERS];         \
         one < last; one++) {                                                                                \
        statement;                                                                                           \
    }
#endif

INLINE tile_end end_of_tile(const lstmext_product *job, size_t row, size_t column) {
    return (tile_end){corner_of(job->start, row, column), corner_of(job->out, row, column),
                      corner_of(job->terms[0].input, row, LSTMEXT_ROW_SCALE),
                      job->terms[0].matrix->scales + job->first_column + column};
}

/* A column's scale is at most one and a row's is finite, so a sum of zero stays zero. */
INLINE void store_sum(tile_end end, size_t row, size_t column, sum_vec sum) {
    const vec scaled = __builtin_convertvector(sum, vec) * vec_load(end.scales + column);
    vec_store(row_of(end.out, row) + column,
              vec_fma(scaled, vec_splat(*row_of(end.input, row)), vec_load(row_of(end.start, row) + column)));
}
