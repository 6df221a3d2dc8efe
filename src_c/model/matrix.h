/* Packs one matrix, in the layout drawn in matrix.c. */
#ifndef LSTMEXT_MATRIX_H
#define LSTMEXT_MATRIX_H

#include "model/model.h"

/* Hands out pieces of one zeroed block. With no block yet it only measures. */
typedef struct {
    const lstmext_model *model;
    char *block;
    size_t bytes;
} lstmext_packer;

static inline void *lstmext_take(lstmext_packer *from, size_t elements) {
    void *piece = from->block ? from->block + from->bytes : NULL;
    from->bytes += round_up(elements * from->model->kernels->element_size, CACHE_LINE);
    return piece;
}

/* The rows of the weights as they come: `gates` blocks of `units`. */
typedef struct {
    size_t gates, units;
    bool plain; /* they are for the plain gate kernel, which wants its sigmoids' sums times -1/2 */
    bool apart; /* the gates stay in blocks */
} lstmext_row_order;

/* Weights with no values are zeros. */
lstmext_matrix lstmext_pack_matrix(lstmext_packer *into, lstmext_weights weights, lstmext_row_order order,
                                   size_t depth);

lstmext_tiny_cell lstmext_pack_tiny(lstmext_packer *into, size_t inputs, size_t hidden,
                                    const lstmext_arrays *arrays);

#endif
