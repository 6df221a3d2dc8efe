/* Copies weights into memory that the model owns, in the order that products read them. */
#ifndef LSTMEXT_PACK_H
#define LSTMEXT_PACK_H

#include "model.h"

enum { BLOCKS_PER_STAGE = 2 };

/* Each takes one block of memory, and returns false when there is none. */
bool lstmext_pack_embedding(lstmext_model *model, const void *table, size_t tokens);
bool lstmext_pack_dense(lstmext_model *model, lstmext_dense *dense, const void *weights, const void *bias,
                        size_t inputs, size_t outputs);
bool lstmext_pack_cell(lstmext_model *model, lstmext_cell *cell, const lstmext_cell_spec *spec,
                       size_t inputs);

#endif
