/* Shares a forward model's layers among threads. In each round, every stage takes the run that the stage
 * before it took in the round before, so threads meet once a run rather than once a step. */
#include "sweep.h"

typedef struct {
    lstmext_sweep sweeps[MOST_STAGES];
    bool finished[MOST_STAGES];
    size_t round;
} pipeline;

static void advance_stage(void *context, size_t stage, size_t stages) {
    (void)stages;
    pipeline *line = context;
    if (line->round >= stage && !line->finished[stage])
        line->finished[stage] = !lstmext_advance(&line->sweeps[stage]);
}

/* The place of the pass's cell with this number. */
static size_t find_cell(lstmext_pass pass, size_t number) {
    size_t at = 0;
    while (pass.ops[at].kind != OP_CELL || pass.ops[at].cell.index != number) at++;
    return at;
}

void lstmext_sweep_in_stages(lstmext_sweep sweep, size_t stages) {
    const size_t cells = sweep.lane->model->cell_count;
    pipeline line = {.round = 0};
    for (size_t stage = 0, first = 0; stage < stages; stage++) {
        const bool last = stage + 1 == stages;
        const size_t end = last ? sweep.pass.op_count : find_cell(sweep.pass, cells * (stage + 1) / stages);
        lstmext_sweep *part = &line.sweeps[stage];
        *part = sweep;
        part->lane += stage;
        part->pass = (lstmext_pass){.ops = sweep.pass.ops + first, .op_count = end - first};
        if (stage > 0) {
            part->from = line.sweeps[stage - 1].to;
            part->input_width = sweep.pass.ops[first - 1].width;
        }
        if (!last) {
            part->to = (lstmext_port){part->lane->ring, false, part->lane->plan->ring_steps - 1};
            part->keep = LSTMEXT_KEEP_ALL;
            part->reverse_output = false;
        }
        first = end;
    }
    for (; !line.finished[stages - 1] && !lstmext_should_stop(sweep.lane->team); line.round++)
        lstmext_share(sweep.lane->team, stages, advance_stage, &line);
}
