/* The one text of the integer kernels. A source file defines KERNEL(name), then includes its instruction
 * set's header and this file. */
#include "exponential.h"

#include "plain_gates.h"

#include "integer_sums.h"

#include "multiply.h"

#ifdef PAIRWISE
#include "spilling.h"
#endif
#include "rounding.h"

static void KERNEL(multiply_int16)(const lstmext_product *job) { multiply_in_tiles(job, 2); }

static void KERNEL(round_int16)(lstmext_rows in, lstmext_rows out, size_t rows,
                                const lstmext_matrix *matrix) {
    round_rows(in, out, rows, matrix, 2, 2);
}

static void multiply_bytes(const lstmext_product *job) { multiply_in_tiles(job, 4); }

#ifdef PAIRWISE
#include "widening.h"

static void multiply_rounded(const lstmext_product *job) {
    if (((const any_word *)job->terms[0].input.data)[LSTMEXT_ROW_SPILLS] == WIDENED)
        multiply_widened(job);
    else
        multiply_bytes(job);
}

/* Rounds the rows to int8, spills their large pairs, and returns the number of spills. */
static size_t round_and_spill(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix) {
    size_t spills = 0;
    round_rows(in, out, rows, matrix, 4, 4);
    for (size_t row = 0; row < rows; row++) spills += spill_large_pairs(row_of(out, row), matrix->words);
    return spills;
}

static void KERNEL(round_int8)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix) {
    const size_t tried = rows < WIDENING_ROWS ? rows : WIDENING_ROWS / 2;
    const size_t spills = round_and_spill(in, out, tried, matrix);
    if (tried == rows) return;
    if (!repays_widening(matrix, rows, spills, tried)) {
        round_and_spill(corner_of(in, tried, 0), corner_of(out, tried, 0), rows - tried, matrix);
        return;
    }
    round_rows(in, out, rows, matrix, 4, 2);
    ((any_word *)out.data)[LSTMEXT_ROW_SPILLS] = WIDENED;
}
#else
#define multiply_rounded multiply_bytes

static void KERNEL(round_int8)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix) {
    round_rows(in, out, rows, matrix, 4, 4);
}
#endif

/* Rows with remainders share the weights if they are close. Those between them add a product times zero. */
static void KERNEL(multiply_int8)(const lstmext_product *job) {
    enum { CLOSE = 3 };
    multiply_rounded(job);
    const lstmext_rows remainders = remainders_of(job->terms[0].input);
    for (size_t first = 0, end; first < job->rows; first = end) {
        end = first + 1;
        if (row_of(remainders, first)[LSTMEXT_ROW_SCALE] == 0) continue;
        for (size_t row = end; row < job->rows && row < end + CLOSE; row++)
            if (row_of(remainders, row)[LSTMEXT_ROW_SCALE] != 0) end = row + 1;
        lstmext_product rest = *job;
        rest.rows = end - first;
        rest.start = rest.out = corner_of(job->out, first, 0);
        rest.terms[0].input = corner_of(remainders, first, 0);
        multiply_bytes(&rest);
    }
}

static void KERNEL(gates_int16)(const lstmext_gates *job) { finish_plain_gates(job, INT16_TERMS); }

static void KERNEL(gates_int8)(const lstmext_gates *job) { finish_plain_gates(job, INT8_TERMS); }

const lstmext_integer_kernels KERNEL(integers) = {
    .int8 = {4, INT8_OFFSET, IS_PAIRWISE, KERNEL(round_int8), KERNEL(multiply_int8), KERNEL(gates_int8)},
    .int16 = {2, 0, IS_PAIRWISE, KERNEL(round_int16), KERNEL(multiply_int16), KERNEL(gates_int16)},
};

#ifdef END_OF_TARGET
END_OF_TARGET
#endif
