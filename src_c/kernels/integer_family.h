/* The one text of the integer kernels. A source file defines KERNEL(name), then includes its instruction
 * set's header and this file. */
#include "integer_sums.h"

#include "multiply.h"

#include "rounding.h"

static void KERNEL(multiply_int8)(const lstmext_product *job) { multiply_in_tiles(job, 4); }

static void KERNEL(multiply_int16)(const lstmext_product *job) { multiply_in_tiles(job, 2); }

static void KERNEL(round_int8)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix) {
    round_rows(in, out, rows, matrix, 4);
}

static void KERNEL(round_int16)(lstmext_rows in, lstmext_rows out, size_t rows,
                                const lstmext_matrix *matrix) {
    round_rows(in, out, rows, matrix, 2);
}

const lstmext_integer_kernels KERNEL(integers) = {
    .int8 = {4, INT8_OFFSET, KERNEL(round_int8), KERNEL(multiply_int8)},
    .int16 = {2, 0, KERNEL(round_int16), KERNEL(multiply_int16)},
};

#ifdef END_OF_TARGET
END_OF_TARGET
#endif
