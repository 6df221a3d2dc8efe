/* Runs the engine without Python, so that it can be built for another CPU or with sanitizers.
 *
 * Usage: driver FAMILY INTEGERS CALLERS. Standard input is a stream of doubles that engine_builds.py writes:
 * models, each with its calls. So many callers make each call at once, and must agree. Its y, h and c go to
 * standard output, and how it used its threads to standard error. Every array is allocated at its exact size.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "include/lstmext.h"

enum { MOST_PORTS = 64, MOST_CALLERS = 2, REALS = 0, INT64S = sizeof(int64_t) };

static size_t element_size, caller_count;
static void *held[4096]; /* freed after each model */
static size_t held_count;

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "driver: %s\n", what);
    exit(1);
}

static double number(void) {
    double value;
    require(fread(&value, sizeof value, 1, stdin) == 1, "the input ends early");
    return value;
}

static size_t whole(void) { return (size_t)number(); }

static ptrdiff_t integer(void) { return (ptrdiff_t)number(); }

/* Filled with NaN. */
static void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    require(memory && held_count < sizeof held / sizeof *held, "out of memory");
    return held[held_count++] = memset(memory, 0xff, bytes);
}

/* A count, which is zero for an absent array, and then the values. With no `integer_bytes` they are reals. */
static void *array(size_t integer_bytes) {
    const size_t count = whole();
    void *values = count ? allocate(count * (integer_bytes ? integer_bytes : element_size)) : NULL;
    for (size_t at = 0; at < count; at++) {
        if (integer_bytes == sizeof(int64_t))
            ((int64_t *)values)[at] = (int64_t)number();
        else if (integer_bytes == sizeof(int16_t))
            ((int16_t *)values)[at] = (int16_t)number();
        else if (integer_bytes == sizeof(int8_t))
            ((int8_t *)values)[at] = (int8_t)number();
        else if (element_size == sizeof(float))
            ((float *)values)[at] = (float)number();
        else
            ((double *)values)[at] = number();
    }
    return values;
}

static lstmext_weights read_weights(void) {
    lstmext_weights weights = {.integer_bytes = whole()};
    weights.values = array(weights.integer_bytes);
    weights.scales = array(REALS);
    weights.input_scales = array(REALS);
    return weights;
}

static lstmext_activation read_activation(void) {
    lstmext_activation activation = {.function = (lstmext_function)whole()};
    activation.alpha = number();
    activation.beta = number();
    return activation;
}

static lstmext_part read_part(void) {
    lstmext_part part = {.role = (lstmext_role)whole()};
    part.number = whole();
    part.column = whole();
    part.width = whole();
    return part;
}

static lstmext_taps read_taps(void) {
    lstmext_taps taps = {.size = whole()};
    taps.stride = integer();
    taps.dilation = integer();
    taps.offset = integer();
    taps.anchor = (lstmext_anchor)whole();
    taps.fill = number();
    taps.mode = (lstmext_pad_mode)whole();
    return taps;
}

static lstmext_cell_options read_cell(void) {
    lstmext_cell_options cell = {.kind = (lstmext_cell_kind)whole()};
    cell.coupling = (lstmext_coupling)whole();
    cell.gate = read_activation();
    cell.candidate = read_activation();
    cell.output = read_activation();
    cell.gate_clip = number();
    cell.cell_clip = number();
    cell.projection_clip = number();
    return cell;
}

static lstmext_status read_op(lstmext_model *model) {
    lstmext_op_spec op = {.primitive = (lstmext_primitive)whole()};
    op.stage = whole();
    op.for_state = whole();
    op.source = read_part();
    op.target = read_part();
    op.other = read_part();
    op.groups = whole();
    op.size = whole();
    op.inner = whole();
    op.index_count = whole();
    op.operation = (lstmext_operation)whole();
    op.activation = read_activation();
    op.logarithm = whole();
    op.argmax = whole();
    op.epsilon = number();
    op.taps = read_taps();
    op.clock = whole();
    op.pitch = whole();
    op.hop = whole();
    op.one_step = whole();
    op.step = integer();
    op.keys = read_part();
    op.values = read_part();
    op.key_clock = whole();
    op.causal = whole();
    op.memory = whole();
    for (size_t at = 0; at < 4; at++) (at < 2 ? op.initial : op.final)[at % 2] = read_part();
    op.cell = read_cell();
    op.projected = whole();
    op.fourier.size = whole();
    op.fourier.cosines = whole();
    op.fourier.sines = (int)integer();

    lstmext_arrays arrays;
    arrays.weights = read_weights();
    arrays.recurrent_weights = read_weights();
    arrays.projection = read_weights();
    const void **reals[] = {&arrays.bias, &arrays.reset_bias, &arrays.peepholes, &arrays.norm_weights,
                            &arrays.projection_bias};
    for (size_t at = 0; at < sizeof reals / sizeof *reals; at++) *reals[at] = array(REALS);
    arrays.indices = array(INT64S);
    return lstmext_add_op(model, &op, &arrays);
}

static lstmext_model *read_model(const lstmext_kernels *kernels, const lstmext_integer_kernels *integers,
                                 lstmext_outline *count) {
    size_t *const counts[] = {&count->clocks,    &count->constants,     &count->outputs,
                              &count->passes,    &count->ops,           &count->stages,
                              &count->run_slots, &count->between_slots, &count->memory};
    for (size_t at = 0; at < sizeof counts / sizeof *counts; at++) *counts[at] = whole();
    lstmext_model *model = lstmext_model_new(kernels, integers, NULL, *count, array(REALS));
    require(model, "out of memory");
    for (size_t at = 0; at < count->clocks; at++) {
        lstmext_clock clock = {.input = integer()};
        clock.offset = integer();
        clock.stride = integer();
        clock.least = integer();
        clock.most = integer();
        clock.padded = whole();
        lstmext_add_clock(model, clock);
    }
    for (size_t at = 0; at < count->constants; at++) {
        const size_t rows = whole(), width = whole();
        require(lstmext_add_constant(model, array(REALS), rows, width) == LSTMEXT_OK, "out of memory");
    }
    for (size_t at = 0; at < count->outputs; at++) {
        const size_t width = whole(), clock = whole();
        lstmext_add_output(model, width, clock, whole());
    }
    for (size_t at = 0; at < count->passes; at++) {
        const size_t phase = whole(), clock = whole();
        const bool backward = whole();
        lstmext_add_pass(model, phase, clock, backward, integer());
        for (size_t ops = whole(); ops > 0; ops--) require(read_op(model) == LSTMEXT_OK, "out of memory");
    }
    return model;
}

/* Time-major, and with no data yet. */
static lstmext_sequence read_strides(size_t batch) {
    const bool timed = whole();
    const ptrdiff_t width = integer();
    return (lstmext_sequence){NULL, timed ? (ptrdiff_t)batch * width : 0, width};
}

typedef struct {
    const lstmext_model *model;
    lstmext_call call;
    lstmext_sequence y[MOST_PORTS];
    void *results[MOST_PORTS + 2]; /* each y, then h and c */
    lstmext_workspace workspace;   /* fresh, so that a sanitizer sees where it ends */
    pthread_t thread;
} caller;

static void *make_call(void *context) {
    caller *one = context;
    require(lstmext_run(one->model, &one->call, &one->workspace) == LSTMEXT_OK, "the call failed");
    const lstmext_sharing used = one->workspace.latest;
    fprintf(stderr, "sharing %d %zu %d\n", (int)used.split, used.threads, used.assisted);
    lstmext_workspace_release(&one->workspace);
    return NULL;
}

static void run_call(const lstmext_model *model, lstmext_outline count) {
    lstmext_input x[MOST_PORTS];
    lstmext_sequence y[MOST_PORTS];
    lstmext_call call = {.batch = whole(), .x = x};
    call.threads = whole();
    for (size_t at = 0, inputs = whole(); at < inputs; at++) {
        const bool tokens = whole();
        x[at].values = read_strides(call.batch);
        x[at].steps = whole();
        x[at].values.data = array(tokens ? INT64S : REALS);
        if (!x[at].values.data) x[at].values.data = allocate(0);
        x[at].lengths = array(INT64S);
    }
    call.h0 = array(REALS);
    call.c0 = array(REALS);
    size_t bytes[MOST_PORTS + 2];
    for (size_t at = 0; at < count.outputs + 2; at++) {
        if (at < count.outputs) y[at] = read_strides(call.batch);
        bytes[at] = whole() * element_size;
    }

    caller callers[MOST_CALLERS];
    for (caller *one = callers; one < callers + caller_count; one++) {
        *one = (caller){.model = model, .call = call};
        for (size_t at = 0; at < count.outputs + 2; at++) one->results[at] = allocate(bytes[at]);
        for (size_t at = 0; at < count.outputs; at++) {
            one->y[at] = y[at];
            one->y[at].data = one->results[at];
        }
        one->call.y = one->y;
        one->call.h = one->results[count.outputs];
        one->call.c = one->results[count.outputs + 1];
        one->call.memory = allocate(call.batch * count.memory * element_size);
        if (one > callers) require(!pthread_create(&one->thread, NULL, make_call, one), "no thread");
    }
    make_call(callers);
    for (caller *one = callers + 1; one < callers + caller_count; one++) {
        pthread_join(one->thread, NULL);
        for (size_t at = 0; at < count.outputs + 2; at++)
            require(!memcmp(one->results[at], callers->results[at], bytes[at]), "the callers disagree");
    }
    for (size_t at = 0; at < count.outputs + 2; at++)
        require(fwrite(callers->results[at], 1, bytes[at], stdout) == bytes[at], "can't write");
}

int main(int count, char **arguments) {
    size_t family = 0, set = 0;
    require(count == 4, "name a family, its integer kernels and the number of callers");
    caller_count = (size_t)atoi(arguments[3]);
    require(caller_count >= 1 && caller_count <= MOST_CALLERS, "too many callers, or none");
    while (lstmext_family_name(family) && strcmp(lstmext_family_name(family), arguments[1])) family++;
    require(lstmext_family_name(family), "this CPU does not run that family");
    while (lstmext_integers_name(family, set) && strcmp(lstmext_integers_name(family, set), arguments[2]))
        set++;
    require(lstmext_integers(family, set), "this CPU does not run those integer kernels");
    lstmext_set_thread_budget(8, false);

    while ((element_size = whole())) {
        lstmext_outline outline;
        lstmext_model *model = read_model(lstmext_family_kernels(family, element_size == sizeof(double)),
                                          lstmext_integers(family, set), &outline);
        for (size_t calls = whole(); calls > 0; calls--) run_call(model, outline);
        lstmext_model_free(model);
        while (held_count) free(held[--held_count]);
    }
    return 0;
}
