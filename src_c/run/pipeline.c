/* Shares a pass's layers among threads. In each round, every stage takes the run that the stage before it
 * took in the round before, so threads meet once a run rather than once a step. A run keeps one lane's slots
 * from stage to stage, and so nothing is copied, however many values cross. */
#include "run/sweep.h"

typedef struct {
    lstmext_sweep sweeps[MOST_STAGES];
    bool finished[MOST_STAGES];
    size_t round;
} pipeline;

static void advance_stage(void *context, size_t stage, size_t stages) {
    pipeline *line = context;
    if (line->round < stage || line->finished[stage]) return;
    line->sweeps[stage].slots = line->sweeps[(line->round - stage) % stages].lane->slots;
    line->finished[stage] = !lstmext_advance(&line->sweeps[stage]);
}

/* Returns the cell that has `before` other cells before it in the pass. */
static const lstmext_op *find_cell(const lstmext_op *op, size_t before) {
    while (op->spec.primitive != LSTMEXT_RECUR || before-- > 0) op++;
    return op;
}

void lstmext_sweep_in_stages(lstmext_sweep sweep, size_t stages) {
    pipeline line = {.round = 0};
    for (size_t stage = 0; stage < stages; stage++) {
        lstmext_sweep *part = &line.sweeps[stage];
        *part = sweep;
        part->lane += stage;
        if (stage > 0) part->ops = line.sweeps[stage - 1].end;
        if (stage + 1 < stages) part->end = find_cell(sweep.ops, sweep.pass->cells * (stage + 1) / stages);
    }
    for (; !line.finished[stages - 1] && !lstmext_should_stop(sweep.lane->team); line.round++)
        lstmext_share(sweep.lane->team, stages, advance_stage, &line);
}
