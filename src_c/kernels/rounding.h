/* Rounds a product's inputs to integers, with a scale for each row.
 *
 * Nothing here is fused, and what is gathered across lanes is exact, so every instruction set gets the same
 * integers. */
#include <float.h>

enum {
    LONGEST_VECTOR = 46340, /* as in lstmext/ir/narrow.py */
    COARSE_LEVELS = 511,    /* whose square, for each of 4096 inputs, adds up to less than 2^31 */
};

/* Adding this leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23f
/* The least that a row's largest magnitude is taken to be, so that 32767 over it is finite. */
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

INLINE ints lanes_swapped(ints x, size_t round) {
    return (ints)vec_shuffle((vec)x, (vec)x, vec_lane_numbers() ^ (1u << round));
}

/* As integers, magnitudes keep their order, with infinity above them and NaN above that. */
INLINE float largest_magnitude(input_row row) {
    ints largest = (ints)vec_splat(FAINTEST);
    EACH_INPUT(row, largest = ints_larger(largest, (ints)x & INT32_MAX));
    UNROLL (round, (size_t)__builtin_ctz(LANES))
        largest = ints_larger(largest, lanes_swapped(largest, round));
    return ((vec)largest)[0];
}

/* The integer that the largest magnitude may become, if the row is to be no longer than LONGEST_VECTOR. The
 * length is that of a coarser rounding, whose squares add up exactly. `slack` is the most that a rounding
 * moves it. */
INLINE float int16_levels(input_row row, float inverse, float slack) {
    vec_bits squares = {0};
    EACH_INPUT(row, {
        const vec_bits coarse =
            (vec_bits)(x * (COARSE_LEVELS / 4.0f * inverse) + ROUNDER) - (vec_bits)vec_splat(ROUNDER);
        squares += coarse * coarse;
    });
    UNROLL (round, (size_t)__builtin_ctz(LANES)) squares += (vec_bits)lanes_swapped((ints)squares, round);
    const float levels =
        COARSE_LEVELS * (LONGEST_VECTOR - slack) / (__builtin_sqrtf((float)squares[0]) + slack);
    return levels < INT16_MAX ? levels : INT16_MAX;
}

/* Bytes take two steps, because GCC would do a single one lane by lane. */
INLINE void store_low_bits(void *row, size_t at, ints x, const size_t per_word) {
    const int16_vec halves = __builtin_convertvector(x, int16_vec);
    if (per_word == 4)
        *(int8_vec *)((int8_t *)row + at) = __builtin_convertvector(halves, int8_vec);
    else
        *(int16_vec *)((int16_t *)row + at) = halves;
}

INLINE void round_rows(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix,
                       const size_t per_word) {
    const size_t last = (matrix->depth - 1) / LANES * LANES;
    const ints in_last = (ints)vec_lane_numbers() < (int32_t)(matrix->depth - last);
    const float gain = matrix->gain, slack = per_word == 2 ? __builtin_sqrtf((float)matrix->depth) / 2 : 0;
    for (size_t index = 0; index < rows; index++) {
        const input_row row = {row_of(in, index), matrix->input_scales, last, in_last};
        real *scale = row_of(out, index);
        /* Of a quarter, because the inverse of the largest floats would be flushed to zero. */
        const float largest = largest_magnitude(row), inverse = 4 / largest;
        const float levels = per_word == 4 ? INT8_MAX : int16_levels(row, inverse, slack);
        const float factor = levels / 4 * inverse;
        const float rounder = ROUNDER + (float)(per_word == 4 ? INT8_OFFSET : 0);
        EACH_INPUT(row, store_low_bits(scale + 1, at, (ints)(x * factor + rounder), per_word));
        const float step = gain / factor;
        *scale = !(largest <= FLT_MAX) ? __builtin_nanf("") : step < FLT_MAX ? step : FLT_MAX;
    }
}
