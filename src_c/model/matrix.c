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
 *
 * Quantised weights keep that shape, with two or four neighbours in depth sharing the room of one float.
 */
#include "model/matrix.h"

#include <math.h>
#include <string.h>

static size_t column_of(size_t row, lstmext_row_order order, size_t lanes) {
    size_t gate = row / order.units, unit = row % order.units, first = unit - unit % lanes;
    if (order.apart) return gate * round_up(order.units, lanes) + unit;
    const size_t left = order.units - first;
    const size_t width = order.plain ? lstmext_plain_width(left, lanes) : smaller(lanes, left);
    return first * order.gates + gate * width + unit - first;
}

static float scale_of(size_t row, lstmext_row_order order) {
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

static void copy_words(char *to, size_t to_stride, const char *from, size_t bytes) {
    const size_t word = sizeof(float);
    for (; bytes >= word; bytes -= word, from += word, to += to_stride * word) memcpy(to, from, word);
    memcpy(to, from, bytes);
}

static int32_t integer_at(const void *values, size_t at, size_t bytes) {
    return bytes == 1 ? ((const int8_t *)values)[at] : ((const int16_t *)values)[at];
}

/* Returns minus what the kernels add to a column's sum beyond its products. It may wrap, as that sum does. */
static int32_t first_sum_of(const lstmext_matrix *matrix, const void *values, size_t bytes) {
    const int32_t offset = matrix->type->input_offset;
    uint32_t sum = 0;
    for (size_t at = 0; offset && at < matrix->depth; at++)
        sum -= (uint32_t)(offset * integer_at(values, at, 1));
    for (size_t at = 2; matrix->type->pairwise && at < matrix->depth; at += at % 2 ? 3 : 1)
        sum -= (uint32_t)(integer_at(values, at - 2, bytes) * integer_at(values, at, bytes));
    return (int32_t)sum;
}

/* The gain is a power of two, so that dividing the scales by it is exact. */
static float gain_of(const float *scales, size_t count) {
    float largest = 0;
    for (size_t at = 0; at < count; at++) largest = fmaxf(largest, scales[at]);
    int exponent;
    frexpf(largest, &exponent);
    return ldexpf(1, exponent < 127 ? exponent : 127);
}

static void pack_scales(lstmext_packer *into, lstmext_matrix *matrix, lstmext_weights weights,
                        lstmext_row_order order) {
    const size_t rows = order.gates * order.units, lanes = into->model->kernels->lanes;
    float *input_scales = lstmext_take(into, round_up(matrix->depth, lanes));
    float *scales = lstmext_take(into, matrix->columns);
    int32_t *first_sums = lstmext_take(into, matrix->columns);
    if (!into->block) return;
    matrix->input_scales = memcpy(input_scales, weights.input_scales, matrix->depth * sizeof(float));
    matrix->scales = scales;
    matrix->first_sums = first_sums;
    matrix->gain = gain_of(weights.scales, rows);
    const size_t bytes = weights.integer_bytes;
    for (size_t row = 0; row < rows; row++) {
        const size_t column = column_of(row, order, lanes);
        scales[column] = weights.scales[row] / matrix->gain * scale_of(row, order);
        first_sums[column] =
            first_sum_of(matrix, (const char *)weights.values + row * matrix->depth * bytes, bytes);
    }
}

lstmext_matrix lstmext_pack_matrix(lstmext_packer *into, lstmext_weights weights, lstmext_row_order order,
                                   size_t depth) {
    const lstmext_model *model = into->model;
    const size_t rows = order.gates * order.units, size = model->kernels->element_size;
    const size_t used = order.apart ? order.gates * round_up(order.units, model->kernels->lanes) : rows;
    lstmext_matrix matrix = {
        .depth = depth, .words = depth, .columns = round_up(used, lstmext_panel_width(model))};
    const size_t lanes = model->kernels->lanes, whole = order.units / lanes * lanes;
    const size_t filled = order.plain && whole < order.units
                              ? 4 * (whole + lstmext_plain_width(order.units - whole, lanes))
                              : used;
    matrix.ends_early = filled + lanes <= matrix.columns;
    if (weights.integer_bytes) {
        matrix.type = weights.integer_bytes == 1 ? &model->integers->int8 : &model->integers->int16;
        matrix.words = round_up(depth, 4) / matrix.type->per_word;
        pack_scales(into, &matrix, weights, order);
    }
    const size_t width = model->blas.gemm ? matrix.columns : lstmext_panel_width(model);
    /* Panels are an odd number of lines apart, so that those read together use different cache sets. */
    matrix.panel_stride = (model->blas.gemm ? depth : matrix.words | 1) * width;
    matrix.panels = lstmext_take(into, matrix.columns / width * matrix.panel_stride);
    const size_t row_bytes = depth * (matrix.type ? weights.integer_bytes : size);
    for (size_t row = 0; matrix.panels && weights.values && row < rows; row++) {
        const size_t column = column_of(row, order, model->kernels->lanes);
        void *to =
            lstmext_offset(model, matrix.panels, column / width * matrix.panel_stride + column % width);
        const char *from = (const char *)weights.values + row * row_bytes;
        if (matrix.type)
            copy_words(to, width, from, row_bytes);
        else
            copy_spread(to, width, from, depth, size, scale_of(row, order));
    }
    if (matrix.panels && weights.integer_bytes == 1 && matrix.type->pairwise)
        for (size_t at = 0; at < matrix.columns / width * matrix.panel_stride; at++)
            ((uint32_t *)matrix.panels)[at] ^= 0x80808080;
    return matrix;
}

/* Puts one of a tiny cell's arrays in both of its layouts, from row `first` of their depth. */
static void spread_tiny(const lstmext_model *model, const lstmext_tiny_cell *tiny, size_t columns,
                        const void *weights, size_t first, size_t depth) {
    const size_t size = model->kernels->element_size, tile = 4 * LSTMEXT_UNITS_ACROSS;
    const lstmext_row_order order = {.gates = 4, .units = tiny->hidden, .plain = true};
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

lstmext_tiny_cell lstmext_pack_tiny(lstmext_packer *into, size_t inputs, size_t hidden,
                                    const lstmext_arrays *arrays) {
    const size_t lanes = into->model->kernels->lanes, last = (hidden - 1) / lanes * lanes;
    const size_t columns = 4 * (last + lstmext_plain_width(hidden - last, lanes)),
                 depth = 1 + inputs + hidden;
    lstmext_tiny_cell tiny = {
        .inputs = inputs, .hidden = hidden, .by_depth = lstmext_take(into, depth * columns)};
    tiny.by_unit = lstmext_take(into, depth * 4 * round_up(hidden, LSTMEXT_UNITS_ACROSS));
    if (!into->block) return tiny;
    spread_tiny(into->model, &tiny, columns, arrays->bias, 0, 1);
    spread_tiny(into->model, &tiny, columns, arrays->weights.values, 1, inputs);
    spread_tiny(into->model, &tiny, columns, arrays->recurrent_weights.values, 1 + inputs, hidden);
    return tiny;
}
