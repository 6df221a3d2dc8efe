/* How many steps a clock has in a call. */
#ifndef LSTMEXT_STEPS_H
#define LSTMEXT_STEPS_H

#include "model/model.h"

/* Returns a clock's steps for all of x, padding included. No row has more. */
static inline size_t lstmext_all_steps(const lstmext_model *model, const lstmext_call *call, size_t clock) {
    const lstmext_clock *rule = &model->clocks[clock];
    return lstmext_steps_on(rule, rule->input < 0 ? 0 : call->x[rule->input].steps);
}

/* Returns the lengths that the clock follows, or NULL if all rows are alike. */
static inline const int64_t *lstmext_lengths_of(const lstmext_model *model, const lstmext_call *call,
                                                size_t clock) {
    const lstmext_clock *rule = &model->clocks[clock];
    return rule->input < 0 || rule->padded ? NULL : call->x[rule->input].lengths;
}

static inline size_t lstmext_length(const lstmext_model *model, const lstmext_call *call, size_t clock,
                                    size_t row) {
    const int64_t *lengths = lstmext_lengths_of(model, call, clock);
    return lengths ? lstmext_steps_on(&model->clocks[clock], (size_t)lengths[row])
                   : lstmext_all_steps(model, call, clock);
}

/* Returns a clock's steps in all rows together. */
static inline size_t lstmext_row_steps(const lstmext_model *model, const lstmext_call *call, size_t clock) {
    if (!lstmext_lengths_of(model, call, clock)) return call->batch * lstmext_all_steps(model, call, clock);
    size_t steps = 0;
    for (size_t row = 0; row < call->batch; row++) steps += lstmext_length(model, call, clock, row);
    return steps;
}

#endif
