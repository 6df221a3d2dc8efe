#include "model/pack.h"

#include <string.h>

#include "model/matrix.h"

/* Allocates, zeroed, what `measured` has counted, and rewinds it. */
static bool allocate(lstmext_model *model, lstmext_packer *measured) {
    char *block = lstmext_allocate_lines(measured->bytes);
    if (!block) return false;
    memset(block, 0, measured->bytes);
    model->blocks[model->block_count++] = block;
    *measured = (lstmext_packer){model, block, 0};
    return true;
}

static lstmext_dense pack_dense(lstmext_packer *into, lstmext_weights weights, const void *bias,
                                lstmext_row_order order, size_t depth) {
    lstmext_matrix matrix = lstmext_pack_matrix(into, weights, order, depth);
    return (lstmext_dense){.matrix = matrix,
                           .bias =
                               lstmext_pack_matrix(into, (lstmext_weights){.values = bias}, order, 1).panels};
}

/* Packs one padded row per gate. The gate `absent`, if there is one, has no block in `values`. */
static const void *pack_gate_vectors(lstmext_packer *into, const void *values,
                                     const lstmext_gate_settings *cell, size_t absent) {
    const lstmext_model *model = into->model;
    void *rows = values ? lstmext_take(into, cell->gates * cell->padded) : NULL;
    for (size_t gate = 0; rows && gate < cell->gates; gate++)
        if (gate != absent)
            memcpy(lstmext_offset(model, rows, gate * cell->padded),
                   lstmext_offset(model, values, (gate - (gate > absent)) * cell->hidden),
                   cell->hidden * model->kernels->element_size);
    return rows;
}

static lstmext_row_order one_block(size_t rows) { return (lstmext_row_order){.gates = 1, .units = rows}; }

/* Triangles would cost a smaller cell more on many rows than they gain on one. A quantised cell can't use
 * them, because it needs all of h to find its scale. */
static bool goes_in_triangles(const lstmext_model *model, const lstmext_cell *cell) {
    const size_t fewest_units = 2 * LSTMEXT_BLOCK_UNITS + !lstmext_has_wide_vectors(model);
    return cell->plain && !cell->second.matrix.columns && !model->blas.gemm && !cell->recurrent.matrix.type &&
           cell->settings.hidden >= fewest_units;
}

static void pack_lstm(lstmext_packer *into, lstmext_cell *cell, const lstmext_op_spec *spec,
                      const lstmext_arrays *arrays) {
    lstmext_gate_settings *settings = &cell->settings;
    const lstmext_row_order order = {settings->gates, settings->hidden, cell->plain, false};
    const size_t outputs = spec->target.width;
    const void *norm_bias = arrays->norm_weights ? arrays->bias : NULL;
    cell->input = pack_dense(into, arrays->weights, norm_bias ? NULL : arrays->bias, order,
                             cell->projected ? 0 : cell->inputs);
    cell->recurrent.matrix = lstmext_pack_matrix(into, arrays->recurrent_weights, order, outputs);
    if (arrays->projection.values)
        cell->second =
            pack_dense(into, arrays->projection, arrays->projection_bias, one_block(outputs), order.units);
    cell->recurrent.matrix.in_triangles = goes_in_triangles(into->model, cell);
    if (order.plain && !cell->projected && !arrays->projection.values && !cell->input.matrix.type &&
        !cell->recurrent.matrix.type && !cell->recurrent.matrix.in_triangles && !into->model->blas.gemm &&
        order.units <= into->model->kernels->tiny_units && spec->source.width <= LSTMEXT_MOST_TINY_INPUTS)
        cell->tiny = lstmext_pack_tiny(into, spec->source.width, order.units, arrays);
    settings->peepholes = pack_gate_vectors(into, arrays->peepholes, settings, order.gates - 2);
    settings->norm_weights = pack_gate_vectors(into, arrays->norm_weights, settings, order.gates);
    settings->norm_bias = pack_gate_vectors(into, norm_bias, settings, order.gates);
}

static lstmext_weights rows_from(const lstmext_model *model, lstmext_weights weights, size_t first,
                                 size_t depth) {
    const size_t size = weights.integer_bytes ? weights.integer_bytes : model->kernels->element_size;
    weights.values = (const char *)weights.values + first * depth * size;
    if (weights.scales) weights.scales += first;
    return weights;
}

static void pack_simple_cell(lstmext_packer *into, lstmext_cell *cell, const lstmext_op_spec *spec,
                             const lstmext_arrays *arrays) {
    const lstmext_model *model = into->model;
    const size_t hidden = cell->settings.hidden;
    lstmext_row_order order = {.gates = cell->settings.gates, .units = hidden, .apart = true};
    cell->input = pack_dense(into, arrays->weights, arrays->bias, order, cell->projected ? 0 : cell->inputs);
    if (spec->cell.kind == LSTMEXT_GRU_RESET_BEFORE) {
        const lstmext_weights candidate =
            rows_from(model, arrays->recurrent_weights, --order.gates * hidden, hidden);
        cell->second = pack_dense(into, candidate, NULL, one_block(hidden), hidden);
    }
    cell->recurrent = pack_dense(into, arrays->recurrent_weights, NULL, order, hidden);
    if (arrays->reset_bias && cell->recurrent.bias)
        memcpy(lstmext_offset(model, cell->recurrent.bias, 2 * cell->settings.padded), arrays->reset_bias,
               hidden * model->kernels->element_size);
}

bool lstmext_pack_cell(lstmext_model *model, lstmext_cell *cell, const lstmext_op_spec *spec,
                       const lstmext_arrays *arrays) {
    lstmext_packer into = {model, NULL, 0};
    for (bool measuring = true;; measuring = false) {
        (spec->cell.kind == LSTMEXT_LSTM ? pack_lstm : pack_simple_cell)(&into, cell, spec, arrays);
        if (!measuring) return true;
        if (!allocate(model, &into)) return false;
    }
}

static lstmext_dense pack_product(lstmext_packer *into, const lstmext_op_spec *spec,
                                  const lstmext_arrays *arrays) {
    const lstmext_row_order order = one_block(spec->inner);
    if (!spec->fourier.size) return pack_dense(into, arrays->weights, arrays->bias, order, spec->size);
    lstmext_dense dense = pack_dense(into, (lstmext_weights){0}, arrays->bias, order, 0);
    const size_t count = 2 * spec->fourier.size + spec->size;
    void *roots = lstmext_take(into, count + into->model->kernels->lanes);
    if (roots) memcpy(roots, arrays->weights.values, count * into->model->kernels->element_size);
    dense.transform = (lstmext_transform){spec->fourier, spec->size, roots, dense.bias};
    return dense;
}

bool lstmext_pack_dense(lstmext_model *model, lstmext_dense *dense, const lstmext_op_spec *spec,
                        const lstmext_arrays *arrays) {
    lstmext_packer into = {model, NULL, 0};
    pack_product(&into, spec, arrays);
    if (!allocate(model, &into)) return false;
    *dense = pack_product(&into, spec, arrays);
    return true;
}

void *lstmext_keep_bytes(lstmext_model *model, const void *values, size_t bytes) {
    lstmext_packer into = {model, NULL, round_up(bytes, CACHE_LINE) + CACHE_LINE};
    if (!allocate(model, &into)) return NULL;
    return bytes ? memcpy(into.block, values, bytes) : into.block;
}
