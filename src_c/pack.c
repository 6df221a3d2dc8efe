/* The packed layout.
 *
 * Columns. A cell's units are taken a vector at a time, with the gates of each group side by side, so
 * that a range of columns holds everything its units need. The last group is only as wide as it must
 * be. With 8 lanes and H = 20:
 *
 *     i0-7 f0-7 g0-7 o0-7 | i8-15 f8-15 g8-15 o8-15 | i16-19 f16-19 g16-19 o16-19
 *
 * Panels. The columns are cut into panels of two vectors, zero-padded at the end. Each panel is a
 * contiguous (depth, panel width) matrix, which a product reads front to back. For BLAS there is a
 * single panel, which makes an ordinary row-major matrix.
 */
#include "pack.h"

#include <stdlib.h>
#include <string.h>

/* Hands out pieces of one block. With no block yet it only measures. */
typedef struct {
    const lstmext_model *model;
    char *block;
    size_t bytes;
} packer;

static void *take(packer *from, size_t elements) {
    void *piece = from->block ? from->block + from->bytes : NULL;
    from->bytes += round_up(elements * from->model->kernels->element_size, CACHE_LINE);
    return piece;
}

/* Allocates, zeroed, what `measured` has counted, and rewinds it. */
static bool allocate(lstmext_model *model, packer *measured) {
    char *block = aligned_alloc(CACHE_LINE, measured->bytes);
    if (!block) return false;
    memset(block, 0, measured->bytes);
    model->blocks[model->block_count++] = block;
    *measured = (packer){model, block, 0};
    return true;
}

/* The rows of the weights as they come: `gates` blocks of `units`. */
typedef struct {
    size_t gates, units;
    bool plain; /* they are for the plain gate kernel, which wants its sigmoids' sums times -1/2 */
} row_order;

static size_t column_of(size_t row, row_order order, size_t lanes) {
    size_t gate = row / order.units, unit = row % order.units, first = unit - unit % lanes;
    return first * order.gates + gate * smaller(lanes, order.units - first) + unit - first;
}

static void copy_spread(void *to, size_t to_stride, const void *from, size_t count, size_t size,
                        float scale) {
    for (size_t at = 0; at < count; at++) {
        if (size == sizeof(float))
            ((float *)to)[at * to_stride] = scale * ((const float *)from)[at];
        else
            ((double *)to)[at * to_stride] = scale * ((const double *)from)[at];
    }
}

static lstmext_matrix pack_matrix(packer *into, const void *weights, row_order order, size_t depth) {
    const lstmext_model *model = into->model;
    const size_t rows = order.gates * order.units;
    const size_t columns = round_up(rows, lstmext_panel_width(model));
    const size_t width = model->blas.gemm ? columns : lstmext_panel_width(model);
    /* An odd number of lines apart, panels that are read together use different cache sets. */
    const size_t panel_stride = (model->blas.gemm ? depth : depth | 1) * width;
    void *panels = take(into, columns / width * panel_stride);
    for (size_t row = 0; panels && weights && row < rows; row++) {
        size_t column = column_of(row, order, model->kernels->lanes);
        copy_spread(lstmext_offset(model, panels, column / width * panel_stride + column % width), width,
                    lstmext_offset(model, weights, row * depth), depth, model->kernels->element_size,
                    order.plain && row / order.units != 2 ? -0.5f : 1);
    }
    return (lstmext_matrix){panels, depth, columns, panel_stride};
}

static lstmext_dense pack_dense(packer *into, const void *weights, const void *bias, row_order order,
                                size_t depth) {
    lstmext_matrix matrix = pack_matrix(into, weights, order, depth);
    return (lstmext_dense){matrix, pack_matrix(into, bias, order, 1).panels};
}

/* One padded row per gate. The gate `absent`, if there is one, has no block in `values`. */
static const void *pack_gate_vectors(packer *into, const void *values, const lstmext_gate_settings *cell,
                                     size_t absent) {
    const lstmext_model *model = into->model;
    void *rows = values ? take(into, cell->gates * cell->padded) : NULL;
    for (size_t gate = 0; rows && gate < cell->gates; gate++)
        if (gate != absent)
            memcpy(lstmext_offset(model, rows, gate * cell->padded),
                   lstmext_offset(model, values, (gate - (gate > absent)) * cell->hidden),
                   cell->hidden * model->kernels->element_size);
    return rows;
}

static void pack_cell(packer *into, lstmext_cell *cell, const lstmext_cell_spec *spec, size_t inputs) {
    const row_order order = {spec->options.coupling == LSTMEXT_UNCOUPLED ? 4 : 3, spec->hidden,
                             cell->gates == into->model->kernels->plain_gates};
    const void *norm_bias = spec->norm_weights ? spec->bias : NULL;
    cell->input = pack_dense(into, spec->input_weights, norm_bias ? NULL : spec->bias, order, inputs);
    cell->recurrent = pack_matrix(into, spec->recurrent_weights, order, spec->output);
    if (spec->projection)
        cell->projection = pack_dense(into, spec->projection, spec->projection_bias,
                                      (row_order){1, spec->output, false}, spec->hidden);

    lstmext_gate_settings *settings = &cell->settings;
    *settings = (lstmext_gate_settings){.hidden = spec->hidden,
                                        .padded = round_up(spec->hidden, into->model->kernels->lanes),
                                        .gates = order.gates,
                                        .options = spec->options};
    settings->peepholes = pack_gate_vectors(into, spec->peepholes, settings, order.gates - 2);
    settings->norm_weights = pack_gate_vectors(into, spec->norm_weights, settings, order.gates);
    settings->norm_bias = pack_gate_vectors(into, norm_bias, settings, order.gates);
}

bool lstmext_pack_cell(lstmext_model *model, lstmext_cell *cell, const lstmext_cell_spec *spec,
                       size_t inputs) {
    packer into = {model, NULL, 0};
    pack_cell(&into, cell, spec, inputs);
    if (!allocate(model, &into)) return false;
    pack_cell(&into, cell, spec, inputs);
    return true;
}

bool lstmext_pack_dense(lstmext_model *model, lstmext_dense *dense, const void *weights, const void *bias,
                        size_t inputs, size_t outputs) {
    packer into = {model, NULL, 0};
    pack_dense(&into, weights, bias, (row_order){1, outputs, false}, inputs);
    if (!allocate(model, &into)) return false;
    *dense = pack_dense(&into, weights, bias, (row_order){1, outputs, false}, inputs);
    return true;
}

bool lstmext_pack_embedding(lstmext_model *model, const void *table, size_t tokens) {
    const size_t elements = tokens * model->input_size;
    packer into = {model, NULL, 0};
    take(&into, elements);
    if (!allocate(model, &into)) return false;
    model->embedding = memcpy(into.block, table, elements * model->kernels->element_size);
    return true;
}
