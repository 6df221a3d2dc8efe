/* Builds a model: each stage becomes operations, which join the current phase or start a new one. */
#include <math.h>
#include <stdlib.h>

#include "pack.h"

enum { OPS_PER_STAGE = 3, PHASES_PER_STAGE = 2 }; /* two cells, then their merge */

lstmext_model *lstmext_model_new(const lstmext_kernels *kernels, const lstmext_blas *blas, size_t input_size,
                                 size_t stage_count) {
    lstmext_model *model = calloc(1, sizeof *model);
    if (!model) return NULL;
    model->kernels = kernels;
    if (blas) model->blas = *blas;
    model->input_size = model->width = model->widest_row = input_size;
    model->ops = calloc(stage_count * OPS_PER_STAGE, sizeof *model->ops);
    model->phases = calloc(stage_count * PHASES_PER_STAGE, sizeof *model->phases);
    model->blocks = calloc(stage_count * BLOCKS_PER_STAGE, sizeof *model->blocks);
    if (model->ops && model->phases && model->blocks) return model;
    lstmext_model_free(model);
    return NULL;
}

void lstmext_model_free(lstmext_model *model) {
    if (!model) return;
    for (size_t at = 0; at < model->block_count; at++) free(model->blocks[at]);
    free(model->blocks);
    free(model->phases);
    free(model->ops);
    free(model);
}

/* The phase that the next forward operation belongs to. */
static lstmext_phase *open_phase(lstmext_model *model) {
    if (!model->phase_open)
        model->phases[model->phase_count++] = (lstmext_phase){
            .passes[0].ops = model->ops + model->op_count, .pass_count = 1, .input_width = model->width};
    model->phase_open = true;
    return &model->phases[model->phase_count - 1];
}

static void append_op(lstmext_model *model, lstmext_phase *phase, lstmext_op op) {
    lstmext_pass *pass = &phase->passes[phase->pass_count - 1];
    pass->op_count++;
    model->width = phase->width = pass->column + op.width;
    model->widest_row = larger(model->widest_row, model->width);
    op.stage = model->stage_count - 1;
    model->ops[model->op_count++] = op;
}

lstmext_status lstmext_add_embedding(lstmext_model *model, const void *table, size_t tokens) {
    model->stage_count++;
    return lstmext_pack_embedding(model, table, tokens) ? LSTMEXT_OK : LSTMEXT_NO_MEMORY;
}

lstmext_status lstmext_add_dense(lstmext_model *model, const void *weights, const void *bias,
                                 size_t outputs) {
    model->stage_count++;
    lstmext_op op = {.kind = OP_DENSE, .width = outputs};
    if (!lstmext_pack_dense(model, &op.dense, weights, bias, model->width, outputs)) return LSTMEXT_NO_MEMORY;
    model->weights += model->width * outputs;
    append_op(model, open_phase(model), op);
    return LSTMEXT_OK;
}

void lstmext_add_activation(lstmext_model *model, lstmext_activation activation) {
    model->stage_count++;
    append_op(model, open_phase(model),
              (lstmext_op){.kind = OP_ACTIVATION, .width = model->width, .activation = activation});
}

/* Phases after the top one treat each step alone, so pooling moves ahead of them. */
void lstmext_add_pooling(lstmext_model *model, lstmext_keep keep) {
    model->pooling_stage = model->stage_count++;
    model->phases[model->top_phase].keep = keep;
    if (model->top_phase == model->phase_count - 1) model->phase_open = false;
}

static bool has_plain_gates(const lstmext_cell_spec *spec) {
    const lstmext_cell_options *options = &spec->options;
    return !spec->peepholes && !spec->norm_weights && options->coupling == LSTMEXT_UNCOUPLED &&
           isinf(options->gate_clip) && isinf(options->cell_clip) &&
           options->gate.function == LSTMEXT_SIGMOID && options->candidate.function == LSTMEXT_TANH &&
           options->output.function == LSTMEXT_TANH;
}

static bool append_cell(lstmext_model *model, lstmext_phase *phase, const lstmext_cell_spec *spec,
                        size_t inputs) {
    lstmext_cell cell = {.index = model->cell_count++};
    cell.gates = has_plain_gates(spec) ? model->kernels->plain_gates : model->kernels->general_gates;
    if (!lstmext_pack_cell(model, &cell, spec, inputs)) return false;
    append_op(model, phase, (lstmext_op){.kind = OP_CELL, .width = spec->output, .cell = cell});

    const size_t columns = cell.recurrent.columns;
    model->widest_h = larger(model->widest_h, spec->output);
    model->widest_c = larger(model->widest_c, spec->hidden);
    model->widest_z = larger(model->widest_z, columns);
    model->largest_cell = larger(model->largest_cell, columns * spec->output);
    model->weights += columns * (inputs + spec->output);
    model->weights += cell.projection.matrix.columns * spec->hidden;
    return true;
}

lstmext_status lstmext_add_recurrent(lstmext_model *model, const lstmext_cell_spec *cells, size_t count,
                                     lstmext_merge merge, bool reverse_output) {
    model->stage_count++;
    const size_t inputs = model->width;
    const bool forward = count == 1 && !cells[0].backward;
    if (!forward) model->phase_open = false;
    lstmext_phase *phase = open_phase(model);
    model->top_phase = model->phase_count - 1;
    model->phase_open = forward && !reverse_output;
    phase->reverse_output = reverse_output;

    for (size_t at = 0; at < count; at++) {
        if (at > 0) {
            phase->passes[phase->pass_count++] =
                (lstmext_pass){.ops = model->ops + model->op_count, .column = phase->width};
            model->paired = true;
        }
        phase->passes[at].backward = cells[at].backward;
        if (!append_cell(model, phase, &cells[at], inputs)) return LSTMEXT_NO_MEMORY;
    }
    model->widest_body_row = model->widest_row;
    if (count == 2 && merge != LSTMEXT_CONCAT)
        append_op(model, open_phase(model),
                  (lstmext_op){.kind = OP_MERGE, .width = cells[0].output, .merge = merge});
    return LSTMEXT_OK;
}
