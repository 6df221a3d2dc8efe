/* Copies weights into memory that the model owns, in the order that products read them. */
#ifndef LSTMEXT_PACK_H
#define LSTMEXT_PACK_H

#include "model/model.h"

/* Each takes one block of memory, and returns NULL or false when there is none. */
void *lstmext_keep_bytes(lstmext_model *model, const void *values, size_t bytes); /* with a spare vector */
bool lstmext_pack_dense(lstmext_model *model, lstmext_dense *dense, const lstmext_op_spec *spec,
                        const lstmext_arrays *arrays);
bool lstmext_pack_cell(lstmext_model *model, lstmext_cell *cell, const lstmext_op_spec *spec,
                       const lstmext_arrays *arrays);

#endif
