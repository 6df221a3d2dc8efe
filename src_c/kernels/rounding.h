/* Rounds a product's inputs to integers, with a scale for each row.
 *
 * Nothing here is fused, and what is gathered across lanes is exact, so every instruction set gets the same
 * integers. */
#include <float.h>

enum {
    LONGEST_VECTOR = 46340, /* as in lstmext/ir/quantised.py */
    COARSE_LEVELS = 511,    /* whose square, for each of 4096 inputs, adds up to less than 2^31 */
    HIGHEST_PEAK = 5,       /* times its RMS, beyond which an int8 row gets remainders */
    REMAINDER_LEVELS = 126, /* to one int8 step, so that no two remainders add up to a spill */
};

/* Adding this leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23f
/* A row's largest magnitude counts as at least this, so that dividing by it gives a finite factor. */
#define FAINTEST 0x1p-110f

typedef int8_t int8_vec __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef int16_t int16_vec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

typedef struct {
    const real *values, *scales;
    size_t last;  /* where the last vector starts */
    ints in_last; /* which of its lanes are inputs */
} input_row;

/* Runs `statement` with each vector `x` of the scaled inputs, which starts `at`. */
#define EACH_INPUT(row, statement)                                                                           \
    do {                                                                                                     \
        size_t at = 0;                                                                                       \
        for (; at < row.last; at += LANES) {                                                                 \
            const vec x = vec_load(row.values + at) * vec_load(row.scales + at);                             \
            statement;                                                                                       \
        }                                                                                                    \
        const vec x = (vec)(ints_load(row.values + at) & row.in_last) * vec_load(row.scales + at);           \
        statement;                                                                                           \
    } while (0)

/* As integers, magnitudes keep their order, with infinity above them and NaN above that. */
INLINE float largest_magnitude(input_row row) {
    ints largest = (ints)vec_splat(FAINTEST);
    EACH_INPUT(row, largest = ints_larger(largest, (ints)x & INT32_MAX));
    UNROLL (round, (size_t)__builtin_ctz(LANES))
        largest = ints_larger(largest, lanes_swapped(largest, round));
    return ((vec)largest)[0];
}

/* Returns the square of a row's length, after a coarse rounding whose squares add up exactly. */
INLINE float coarse_square(input_row row, float inverse) {
    vec_bits squares = {0};
    EACH_INPUT(row, {
        const vec_bits coarse =
            (vec_bits)(x * (COARSE_LEVELS / 4.0f * inverse) + ROUNDER) - (vec_bits)vec_splat(ROUNDER);
        squares += coarse * coarse;
    });
    return (float)total_of_lanes(squares);
}

/* Returns the integers that some rows' largest magnitudes may become, if none is to be longer than
 * LONGEST_VECTOR. `slack` is the most that a rounding moves a row. */
INLINE vec int16_levels(vec squares, float slack) {
    return vec_at_most(COARSE_LEVELS * (LONGEST_VECTOR - slack) / (vec_sqrt(squares) + slack),
                       vec_splat(INT16_LEVELS));
}

/* Bytes take two steps, because GCC would do a single one lane by lane. */
INLINE void store_low_bits(void *row, size_t at, ints x, const size_t per_word) {
    const int16_vec halves = __builtin_convertvector(x, int16_vec);
    if (per_word == 4)
        *(int8_vec *)((int8_t *)row + at) = __builtin_convertvector(halves, int8_vec);
    else
        *(int16_vec *)((int16_t *)row + at) = halves;
}

/* In every four lanes, the first two get the products x0 x2 and x1 x3 that Winograd's sums leave over. */
INLINE vec_bits crossed_inputs(ints rounded) {
#ifdef PAIRWISE
    const ints low_halves = (ints)((vec_lane_numbers() & 2) == 0) & 0xffff;
    return (vec_bits)ints_pairwise(rounded & low_halves, lanes_swapped(rounded, 1));
#else
    return (void)rounded, (vec_bits){0};
#endif
}

/* Returns the sum of the integers' squares, for int8. */
INLINE uint32_t store_integers(real *words, input_row row, float factor, float rounder, const size_t per_word,
                               const size_t stored_per_word) {
    vec_bits crossing = {0}, squares = {0};
    EACH_INPUT(row, {
        const vec rounded = x * factor + rounder;
        store_low_bits(words + LSTMEXT_ROW_INTEGERS, at, (ints)rounded, stored_per_word);
        crossing -= crossed_inputs((ints)rounded);
        squares += (vec_bits) __builtin_convertvector((rounded - rounder) * (rounded - rounder), ints);
    });
    if (words_at_once(stored_per_word) == 2)
        *(any_word *)(words + LSTMEXT_ROW_FIRST_SUM) = (int32_t)total_of_lanes(crossing);
    return per_word == 4 ? total_of_lanes(squares) : 0;
}

/* One peak leaves the rest of a row few levels, as in a spectrum. What rounding took from such a row is
 * rounded again, into the second half of its room, and multiplied too. Any other row has a scale of zero
 * there. */
INLINE lstmext_rows remainders_of(lstmext_rows rounded) { return corner_of(rounded, 0, rounded.stride / 2); }

static void store_remainders(real *words, input_row row, float factor, const lstmext_matrix *matrix) {
    EACH_INPUT(row, {
        const vec remainder = x * factor - ((x * factor + ROUNDER) - ROUNDER);
        store_low_bits(words + LSTMEXT_ROW_INTEGERS, at,
                       (ints)(remainder * (float)REMAINDER_LEVELS + (ROUNDER + (float)INT8_OFFSET)), 4);
    });
#ifdef PAIRWISE
    spill_large_pairs(words, matrix->words);
#else
    (void)matrix;
#endif
}

/* `per_word` sets how finely they are rounded, and `stored_per_word` how they are kept. */
INLINE void round_rows(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix,
                       const size_t per_word, const size_t stored_per_word) {
    const size_t last = (matrix->depth - 1) / LANES * LANES;
    const ints in_last = (ints)vec_lane_numbers() < (int32_t)(matrix->depth - last);
    const float gain = matrix->gain, slack = per_word == 2 ? __builtin_sqrtf((float)matrix->depth) / 2 : 0;
    const float rounder = ROUNDER + (float)(per_word == 4 ? INT8_OFFSET : 0);
    /* A row's stages each wait for the one before, so a few rows take each in turn. */
    for (size_t first = 0; first < rows; first += LANES) {
        const size_t count = rows - first < LANES ? rows - first : LANES;
        float largest[LANES] = {0}, inverses[LANES], squares[LANES] = {0}, factors[LANES];
#define EACH_ROW(statement)                                                                                  \
    for (size_t index = 0; index < count; index++) {                                                         \
        const input_row row = {row_of(in, first + index), matrix->input_scales, last, in_last};              \
        statement;                                                                                           \
    }
        EACH_ROW(largest[index] = largest_magnitude(row));
        /* This inverts a quarter, because the inverse of the largest floats would be flushed to zero. */
        vec_store(inverses, (real)4 / vec_load(largest));
        if (per_word == 2) EACH_ROW(squares[index] = coarse_square(row, inverses[index]));
        const vec levels = per_word == 4 ? vec_splat(INT8_MAX) : int16_levels(vec_load(squares), slack);
        vec_store(factors, levels / 4 * vec_load(inverses));
        EACH_ROW({
            real *words = row_of(out, first + index);
            const float factor = factors[index];
            const float step = gain / factor;
            words[LSTMEXT_ROW_SCALE] = !(largest[index] <= FLT_MAX) ? __builtin_nanf("")
                                       : step < FLT_MAX             ? step
                                                                    : FLT_MAX;
            const uint64_t square = store_integers(words, row, factor, rounder, per_word, stored_per_word);
            if (per_word == 2) continue;
            real *second = row_of(remainders_of(out), first + index);
            second[LSTMEXT_ROW_SCALE] = second[LSTMEXT_ROW_SPILLS] = 0;
            if (!square || !(largest[index] <= FLT_MAX) ||
                square * HIGHEST_PEAK * HIGHEST_PEAK >= matrix->depth * (uint64_t)(INT8_MAX * INT8_MAX))
                continue;
            second[LSTMEXT_ROW_SCALE] = words[LSTMEXT_ROW_SCALE] / REMAINDER_LEVELS;
            store_remainders(second, row, factor, matrix);
        });
    }
}
