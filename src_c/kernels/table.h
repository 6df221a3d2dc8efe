/* What the driver asks of a kernel family. The driver owns time and threads; kernels own arithmetic. */
#ifndef LSTMEXT_KERNEL_TABLE_H
#define LSTMEXT_KERNEL_TABLE_H

#include "../lstmext.h"

enum { LSTMEXT_PANEL_VECTORS = 2 };

/* Rows of a matrix. Those in scratch memory may be read and written up to their stride. */
typedef struct {
    void *data;
    size_t stride;
} lstmext_rows;

/* Weights in the layout drawn in pack.c. */
typedef struct {
    void *panels;
    size_t depth, columns, panel_stride;
} lstmext_matrix;

typedef struct {
    lstmext_rows input; /* (rows, depth) */
    const lstmext_matrix *matrix;
} lstmext_term;

/* out = start + the terms' products, over whole panels. Every element is summed in one order: start,
 * then each term by rising depth. That is why batch, chunking and threads never change a bit. */
typedef struct {
    size_t rows, first_column, columns;
    lstmext_rows start, out; /* both begin at first_column; a bias is a start of stride 0 */
    size_t term_count;
    lstmext_term terms[2];
} lstmext_product;

/* Each vector is (gates, padded): one zero-padded row per gate. */
typedef struct {
    size_t hidden, padded, gates;
    const void *peepholes;                /* or NULL */
    const void *norm_weights, *norm_bias; /* or NULL */
    lstmext_cell_options options;
} lstmext_gate_settings;

/* Turns the sums z into the new c and h, for a range of units that starts at a whole vector. */
typedef struct {
    const lstmext_gate_settings *settings;
    size_t rows, first_unit, units;
    lstmext_rows z, c, h; /* all begin at first_unit */
    void *scratch;        /* (4, padded), used only at these units */
} lstmext_gates;

struct lstmext_kernels {
    size_t element_size, lanes;
    size_t tile_rows; /* of the tallest tile */
    void (*multiply)(const lstmext_product *product);
    void (*plain_gates)(const lstmext_gates *gates);
    void (*general_gates)(const lstmext_gates *gates);
    void (*activate)(lstmext_rows values, size_t rows, size_t width, const lstmext_activation *how);
    /* Combines the two halves of each (2 * width) input row. */
    void (*merge)(lstmext_rows in, lstmext_rows out, size_t rows, size_t width, lstmext_merge mode);
};

#endif
