/* The packed layout.
 *
 * Columns. An LSTM's units are taken a vector at a time, with the gates of each group side by side, so
 * that a range of columns holds everything its units need. The last group is only as wide as it must
 * be, or as lstmext_plain_width says. With 8 lanes and H = 20:
 *
 *     i0-7 f0-7 g0-7 o0-7 | i8-15 f8-15 g8-15 o8-15 | i16-19 f16-19 g16-19 o16-19
 *
 * A GRU's gates are not interleaved: each is a block, padded to whole vectors.
 *
 * Panels. The columns are cut into panels of two vectors, zero-padded at the end. Each panel is a
 * contiguous (depth, panel width) matrix, which a product reads front to back. For BLAS there is a
 * single panel, which makes an ordinary row-major matrix.
 */
#include "model/pack.h"

#include <string.h>

#include "model/machine.h"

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
    char *block = lstmext_allocate(measured->bytes);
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
    bool apart; /* the gates stay in blocks */
} row_order;

static size_t column_of(size_t row, row_order order, size_t lanes) {
    size_t gate = row / order.units, unit = row % order.units, first = unit - unit % lanes;
    if (order.apart) return gate * round_up(order.units, lanes) + unit;
    const size_t left = order.units - first;
    const size_t width = order.plain ? lstmext_plain_width(left, lanes) : smaller(lanes, left);
    return first * order.gates + gate * width + unit - first;
}

static float scale_of(size_t row, row_order order) {
    return order.plain && row / order.units != 2 ? -0.5f : 1;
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
    const size_t used = order.apart ? order.gates * round_up(order.units, model->kernels->lanes) : rows;
    const size_t columns = round_up(used, lstmext_panel_width(model));
    const size_t width = model->blas.gemm ? columns : lstmext_panel_width(model);
    /* An odd number of lines apart, panels that are read together use different cache sets. */
    const size_t panel_stride = (model->blas.gemm ? depth : depth | 1) * width;
    void *panels = take(into, columns / width * panel_stride);
    for (size_t row = 0; panels && weights && row < rows; row++) {
        size_t column = column_of(row, order, model->kernels->lanes);
        copy_spread(lstmext_offset(model, panels, column / width * panel_stride + column % width), width,
                    lstmext_offset(model, weights, row * depth), depth, model->kernels->element_size,
                    scale_of(row, order));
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

static row_order one_block(size_t rows) { return (row_order){.gates = 1, .units = rows}; }

/* Puts one of a tiny cell's arrays in both of its layouts, from row `first` of their depth. */
static void spread_tiny(const lstmext_model *model, const lstmext_tiny_cell *tiny, size_t columns,
                        const void *weights, size_t first, size_t depth) {
    const size_t size = model->kernels->element_size, tile = 4 * LSTMEXT_UNITS_ACROSS;
    const row_order order = {.gates = 4, .units = tiny->hidden, .plain = true};
    for (size_t row = 0; weights && row < 4 * tiny->hidden; row++) {
        const void *from = lstmext_offset(model, weights, row * depth);
        const size_t column = column_of(row, order, model->kernels->lanes);
        const size_t place = row % tiny->hidden * 4 + row / tiny->hidden;
        const size_t tile_row = place / tile * (1 + tiny->inputs + tiny->hidden) + first;
        copy_spread(lstmext_offset(model, tiny->by_depth, first * columns + column), columns, from, depth,
                    size, scale_of(row, order));
        copy_spread(lstmext_offset(model, tiny->by_unit, tile_row * tile + place % tile), tile, from, depth,
                    size, scale_of(row, order));
    }
}

static lstmext_tiny_cell pack_tiny(packer *into, size_t inputs, size_t hidden, const lstmext_arrays *arrays) {
    const size_t lanes = into->model->kernels->lanes, last = (hidden - 1) / lanes * lanes;
    const size_t columns = 4 * (last + lstmext_plain_width(hidden - last, lanes)),
                 depth = 1 + inputs + hidden;
    lstmext_tiny_cell tiny = {.inputs = inputs, .hidden = hidden, .by_depth = take(into, depth * columns)};
    tiny.by_unit = take(into, depth * 4 * round_up(hidden, LSTMEXT_UNITS_ACROSS));
    if (!into->block) return tiny;
    spread_tiny(into->model, &tiny, columns, arrays->bias, 0, 1);
    spread_tiny(into->model, &tiny, columns, arrays->weights, 1, inputs);
    spread_tiny(into->model, &tiny, columns, arrays->recurrent_weights, 1 + inputs, hidden);
    return tiny;
}

static void pack_lstm(packer *into, lstmext_cell *cell, const lstmext_op_spec *spec,
                      const lstmext_arrays *arrays) {
    lstmext_gate_settings *settings = &cell->settings;
    const row_order order = {settings->gates, settings->hidden,
                             cell->gates == into->model->kernels->plain_gates, false};
    const size_t outputs = spec->target.width;
    const void *norm_bias = arrays->norm_weights ? arrays->bias : NULL;
    cell->input =
        pack_dense(into, arrays->weights, norm_bias ? NULL : arrays->bias, order, spec->source.width);
    cell->recurrent.matrix = pack_matrix(into, arrays->recurrent_weights, order, outputs);
    if (arrays->projection)
        cell->second =
            pack_dense(into, arrays->projection, arrays->projection_bias, one_block(outputs), order.units);
    if (order.plain && !arrays->projection && !into->model->blas.gemm &&
        order.units <= into->model->kernels->tiny_units && spec->source.width <= LSTMEXT_MOST_TINY_INPUTS)
        cell->tiny = pack_tiny(into, spec->source.width, order.units, arrays);
    settings->peepholes = pack_gate_vectors(into, arrays->peepholes, settings, order.gates - 2);
    settings->norm_weights = pack_gate_vectors(into, arrays->norm_weights, settings, order.gates);
    settings->norm_bias = pack_gate_vectors(into, norm_bias, settings, order.gates);
}

static void pack_simple_cell(packer *into, lstmext_cell *cell, const lstmext_op_spec *spec,
                             const lstmext_arrays *arrays) {
    const lstmext_model *model = into->model;
    const size_t hidden = cell->settings.hidden;
    row_order order = {.gates = cell->settings.gates, .units = hidden, .apart = true};
    cell->input = pack_dense(into, arrays->weights, arrays->bias, order, spec->source.width);
    if (spec->cell.kind == LSTMEXT_GRU_RESET_BEFORE) {
        const void *candidate =
            lstmext_offset(model, arrays->recurrent_weights, --order.gates * hidden * hidden);
        cell->second = pack_dense(into, candidate, NULL, one_block(hidden), hidden);
    }
    cell->recurrent = pack_dense(into, arrays->recurrent_weights, NULL, order, hidden);
    if (arrays->reset_bias && cell->recurrent.bias)
        memcpy(lstmext_offset(model, cell->recurrent.bias, 2 * cell->settings.padded), arrays->reset_bias,
               hidden * model->kernels->element_size);
}

bool lstmext_pack_cell(lstmext_model *model, lstmext_cell *cell, const lstmext_op_spec *spec,
                       const lstmext_arrays *arrays) {
    packer into = {model, NULL, 0};
    for (bool measuring = true;; measuring = false) {
        (spec->cell.kind == LSTMEXT_LSTM ? pack_lstm : pack_simple_cell)(&into, cell, spec, arrays);
        if (!measuring) return true;
        if (!allocate(model, &into)) return false;
    }
}

bool lstmext_pack_dense(lstmext_model *model, lstmext_dense *dense, const void *weights, const void *bias,
                        size_t inputs, size_t outputs) {
    packer into = {model, NULL, 0};
    pack_dense(&into, weights, bias, one_block(outputs), inputs);
    if (!allocate(model, &into)) return false;
    *dense = pack_dense(&into, weights, bias, one_block(outputs), inputs);
    return true;
}

void *lstmext_keep_bytes(lstmext_model *model, const void *values, size_t bytes) {
    packer into = {model, NULL, round_up(bytes, CACHE_LINE) + CACHE_LINE};
    if (!allocate(model, &into)) return NULL;
    return bytes ? memcpy(into.block, values, bytes) : into.block;
}
