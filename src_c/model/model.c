/* Builds a model from a program, and notes the room that its calls will need. */
#include <math.h>
#include <stdlib.h>

#include "model/pack.h"

enum { BLOCKS_PER_OP = 2, MOST_ROUNDED_GROUPS = 66 };

lstmext_model *lstmext_model_new(const lstmext_kernels *kernels, const lstmext_integer_kernels *integers,
                                 const lstmext_blas *blas, lstmext_outline outline, const void *memory) {
    lstmext_model *model = calloc(1, sizeof *model);
    if (!model) return NULL;
    model->kernels = kernels;
    model->integers = integers;
    model->caches = lstmext_find_caches();
    if (blas) model->blas = *blas;
    model->count = (lstmext_outline){.stages = outline.stages,
                                     .run_slots = outline.run_slots,
                                     .between_slots = outline.between_slots,
                                     .memory = outline.memory};
    /* Each gets one spare, because an allocation of nothing may give NULL. */
    const bool allocated =
        (model->clocks = calloc(outline.clocks + 1, sizeof *model->clocks)) &&
        (model->constants = calloc(outline.constants + 1, sizeof *model->constants)) &&
        (model->outputs = calloc(outline.outputs + 1, sizeof *model->outputs)) &&
        (model->passes = calloc(outline.passes + 1, sizeof *model->passes)) &&
        (model->ops = calloc(outline.ops + 1, sizeof *model->ops)) &&
        (model->run_slots = calloc(outline.run_slots + 1, sizeof *model->run_slots)) &&
        (model->between_slots = calloc(outline.between_slots + 1, sizeof *model->between_slots)) &&
        (model->blocks =
             calloc(outline.ops * BLOCKS_PER_OP + outline.constants + 1, sizeof *model->blocks)) &&
        (model->memory = lstmext_keep_bytes(model, memory, outline.memory * kernels->element_size));
    if (allocated) return model;
    lstmext_model_free(model);
    return NULL;
}

void lstmext_model_free(lstmext_model *model) {
    if (!model) return;
    for (size_t at = 0; at < model->block_count; at++) lstmext_free_lines(model->blocks[at]);
    void *const tables[] = {model->clocks, model->constants, model->outputs,       model->passes,
                            model->ops,    model->run_slots, model->between_slots, model->blocks};
    for (size_t at = 0; at < sizeof tables / sizeof *tables; at++) free(tables[at]);
    free(model);
}

void lstmext_add_clock(lstmext_model *model, lstmext_clock clock) {
    model->clocks[model->count.clocks++] = clock;
}

lstmext_status lstmext_add_constant(lstmext_model *model, const void *values, size_t rows, size_t width) {
    const void *kept =
        rows > 1 ? values : lstmext_keep_bytes(model, values, width * model->kernels->element_size);
    model->constants[model->count.constants++] = (lstmext_constant){kept, width};
    return kept ? LSTMEXT_OK : LSTMEXT_NO_MEMORY;
}

void lstmext_add_output(lstmext_model *model, size_t width, size_t clock, size_t filled_clock) {
    model->outputs[model->count.outputs++] = (lstmext_outlet){width, clock, filled_clock};
}

void lstmext_add_pass(lstmext_model *model, size_t phase, size_t clock, bool backward,
                      ptrdiff_t steps_for_y) {
    model->passes[model->count.passes++] = (lstmext_pass){.ops = model->ops + model->count.ops,
                                                          .phase = phase,
                                                          .clock = clock,
                                                          .steps_for_y = steps_for_y,
                                                          .backward = backward};
}

/* `spill` is how far past the part's end its writer may go, beyond the panel that the end is in. */
static void make_room(lstmext_model *model, lstmext_part part, size_t spill, size_t clock, bool for_state) {
    if (!part.width || (part.role != LSTMEXT_RUN && part.role != LSTMEXT_BETWEEN)) return;
    lstmext_slot *slot = &(part.role == LSTMEXT_RUN ? model->run_slots : model->between_slots)[part.number];
    const size_t width = larger(slot->widths[1], part.column + part.width + spill);
    if (part.role == LSTMEXT_RUN && clock != VECTOR_CLOCK) model->run_width += width - slot->widths[1];
    slot->clock = clock;
    slot->widths[1] = width;
    if (for_state) slot->widths[0] = larger(slot->widths[0], part.column + part.width + spill);
}

static void make_room_for(lstmext_model *model, const lstmext_op_spec *spec, size_t clock) {
    lstmext_part target = spec->target;
    if (spec->primitive == LSTMEXT_READ) target.width += (spec->taps.size - 1) * spec->pitch;
    const size_t own_clock = spec->primitive == LSTMEXT_ATTEND ? spec->clock
                             : spec->one_step                  ? VECTOR_CLOCK
                                                               : clock;
    const bool spills = spec->groups > 1 && target.role == LSTMEXT_RUN;
    make_room(model, target, spills ? lstmext_panel_width(model) : 0, own_clock, spec->for_state);
    for (size_t at = 0; at < 2; at++) make_room(model, spec->final[at], 0, VECTOR_CLOCK, spec->for_state);
}

static void reserve_memory(lstmext_model *model, lstmext_op *op, size_t pieces, size_t width) {
    op->memory_at = model->memory_room;
    model->memory_room += pieces * round_up(width, model->kernels->lanes);
}

static void count_weights(lstmext_model *model, lstmext_pass *pass, size_t weights, size_t uses) {
    pass->own_weights += weights;
    pass->weights += uses * weights;
    model->has_positions |= uses > 1;
    if (pass->clock == VECTOR_CLOCK) return;
    model->weights += uses * weights;
    if (pass->weights <= model->heaviest) return;
    model->heaviest = pass->weights;
    model->main_clock = pass->clock;
}

static size_t size_of(lstmext_dense dense) { return lstmext_work_of(&dense); }

static void make_room_to_round(lstmext_model *model, lstmext_dense dense, size_t groups) {
    if (!dense.matrix.type) return;
    const size_t words = LSTMEXT_ROW_INTEGERS + round_up(dense.matrix.depth, 4 * model->kernels->lanes);
    model->widest_rounded = larger(model->widest_rounded, words * (dense.matrix.type->per_word / 2));
    model->rounded_groups = larger(model->rounded_groups, smaller(groups, MOST_ROUNDED_GROUPS));
}

static bool has_plain_gates(const lstmext_cell_options *options, const lstmext_arrays *arrays) {
    return !arrays->peepholes && !arrays->norm_weights && options->coupling == LSTMEXT_UNCOUPLED &&
           isinf(options->gate_clip) && isinf(options->cell_clip) &&
           options->gate.function == LSTMEXT_SIGMOID && options->candidate.function == LSTMEXT_TANH &&
           options->output.function == LSTMEXT_TANH;
}

static bool build_cell(lstmext_model *model, lstmext_pass *pass, lstmext_op *op,
                       const lstmext_arrays *arrays) {
    const lstmext_op_spec *spec = &op->spec;
    const lstmext_kernels *kernels = model->kernels;
    const bool lstm = spec->cell.kind == LSTMEXT_LSTM;
    lstmext_cell *cell = &op->cell;
    cell->index = spec->inner;
    cell->projected = spec->projected;
    cell->inputs = spec->source.width;
    if (spec->projected && !spec->other.width && pass->op_count > 1)
        op[-1].for_cell = op[-1].plain && lstmext_is_same_part(op[-1].spec.target, spec->source);
    cell->plain = lstm && has_plain_gates(&spec->cell, arrays);
    cell->settings = (lstmext_gate_settings){.hidden = spec->size,
                                             .padded = round_up(spec->size, kernels->lanes),
                                             .gates = spec->cell.kind == LSTMEXT_RNN                     ? 1
                                                      : lstm && spec->cell.coupling == LSTMEXT_UNCOUPLED ? 4
                                                                                                         : 3,
                                             .options = spec->cell};
    if (!lstmext_pack_cell(model, cell, spec, arrays)) return false;
    const lstmext_integer_type *integers = cell->recurrent.matrix.type;
    cell->gates = !lstm          ? kernels->simple_gates
                  : !cell->plain ? kernels->general_gates
                  : integers     ? integers->plain_gates
                                 : kernels->plain_gates;

    const size_t columns = cell->input.matrix.columns;
    make_room_to_round(model, cell->input, 1);
    make_room_to_round(model, cell->recurrent, 1);
    make_room_to_round(model, cell->second, 1);
    model->cell_count++;
    model->widest_h = larger(model->widest_h, spec->target.width);
    model->widest_c = larger(model->widest_c, spec->size);
    model->widest_z = larger(model->widest_z, columns);
    if (!lstm || cell->recurrent.matrix.in_triangles)
        model->widest_apart_z = larger(model->widest_apart_z, columns);
    if (spec->other.width) model->widest_masked_x = larger(model->widest_masked_x, spec->source.width);
    model->largest_cell = larger(model->largest_cell, size_of(cell->recurrent));
    count_weights(model, pass, size_of(cell->input) + size_of(cell->recurrent) + size_of(cell->second), 1);
    if (pass->cells++) return true;
    model->cell_passes++;
    for (const lstmext_pass *other = pass; other > model->passes && (--other)->phase == pass->phase;) {
        model->paired[0] |= other->cells && other->steps_for_y < 0 && pass->steps_for_y < 0;
        model->paired[1] |= other->cells > 0;
    }
    return true;
}

static bool build_product(lstmext_model *model, lstmext_pass *pass, lstmext_op *op,
                          const lstmext_arrays *arrays) {
    const lstmext_op_spec *spec = &op->spec;
    if (!lstmext_pack_dense(model, &op->dense, spec, arrays)) return false;
    make_room_to_round(model, op->dense, spec->groups);
    if (spec->fourier.size)
        model->kernel_panels = larger(model->kernel_panels, spec->fourier.size + 2 * model->kernels->lanes);
    count_weights(model, pass, size_of(op->dense), spec->groups);
    if (!op->indices) return true;
    model->widest_window = larger(model->widest_window, spec->size);
    model->widest_sums = larger(model->widest_sums, op->dense.matrix.columns);
    return true;
}

/* Returns false if there is no memory for the copy. There may be no values. */
static bool keep(lstmext_model *model, const void **kept, const void *values, size_t count) {
    return !values || (*kept = lstmext_keep_bytes(model, values, count * model->kernels->element_size));
}

static bool build_op(lstmext_model *model, lstmext_pass *pass, lstmext_op *op, const lstmext_arrays *arrays) {
    const lstmext_op_spec *spec = &op->spec;
    const lstmext_taps *taps = &spec->taps;
    const size_t width = spec->source.width;
    if (spec->index_count &&
        !(op->indices = lstmext_keep_bytes(model, arrays->indices, spec->index_count * sizeof *op->indices)))
        return false;
    switch (spec->primitive) {
    case LSTMEXT_READ:
        op->plain = spec->clock == pass->clock && taps->size == 1 && taps->stride == 1 && !taps->offset &&
                    taps->anchor == LSTMEXT_START && !spec->hop;
        return true;
    case LSTMEXT_PRODUCT: return build_product(model, pass, op, arrays);
    case LSTMEXT_CHANNELWISE:
        count_weights(model, pass, spec->size * spec->inner, spec->groups);
        return keep(model, &op->weights, arrays->weights.values, (1 + spec->size) * spec->inner);
    case LSTMEXT_ATTEND:
        model->attends = true;
        model->kernel_panels = larger(model->kernel_panels, spec->size + spec->inner);
        return keep(model, &op->weights, arrays->weights.values, width);
    case LSTMEXT_NORMALIZE:
        return keep(model, &op->weights, arrays->weights.values, spec->size) &&
               keep(model, &op->bias, arrays->bias, spec->size);
    case LSTMEXT_RECALL: reserve_memory(model, op, 1, lstmext_history_of(op) * width); return true;
    case LSTMEXT_ACCUMULATE:
        reserve_memory(model, op, spec->operation == LSTMEXT_ADD ? 2 : 1, width);
        return true;
    case LSTMEXT_RECUR: return build_cell(model, pass, op, arrays);
    case LSTMEXT_WRITE:
    case LSTMEXT_COPY:
    case LSTMEXT_GATHER:
    case LSTMEXT_LOOK_UP:
    case LSTMEXT_APPLY:
    case LSTMEXT_COMBINE:
    case LSTMEXT_REDUCE:
    case LSTMEXT_SOFTMAX: break;
    }
    return true;
}

lstmext_status lstmext_add_op(lstmext_model *model, const lstmext_op_spec *spec,
                              const lstmext_arrays *arrays) {
    lstmext_pass *pass = &model->passes[model->count.passes - 1];
    lstmext_op *op = &model->ops[model->count.ops++];
    op->spec = *spec;
    pass->op_count++;
    pass->width += spec->target.width * (spec->primitive == LSTMEXT_READ ? spec->taps.size : 1);
    pass->for_state |= spec->for_state;
    make_room_for(model, spec, pass->clock);
    return build_op(model, pass, op, arrays) ? LSTMEXT_OK : LSTMEXT_NO_MEMORY;
}
