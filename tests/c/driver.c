/* Runs the engine without Python, so that it can be built for another CPU or with sanitizers.
 *
 * Usage: driver FAMILY. Standard input is a stream of doubles that test_builds.py writes: models, each with
 * its calls. Each call's y, h and c go to standard output. Every array is allocated at its exact size.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lstmext.h"

enum { EMBEDDING, DENSE, ACTIVATION, RECURRENT, POOLING };

static size_t element_size;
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

/* Filled with NaN. */
static void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    require(memory && held_count < sizeof held / sizeof *held, "out of memory");
    return held[held_count++] = memset(memory, 0xff, bytes);
}

/* A count, which is zero for an absent array, and then the values. */
static void *array(bool integers) {
    const size_t count = whole();
    void *values = count ? allocate(count * (integers ? sizeof(int64_t) : element_size)) : NULL;
    for (size_t at = 0; at < count; at++) {
        if (integers)
            ((int64_t *)values)[at] = (int64_t)number();
        else if (element_size == sizeof(float))
            ((float *)values)[at] = (float)number();
        else
            ((double *)values)[at] = number();
    }
    return values;
}

static lstmext_activation read_activation(void) {
    lstmext_activation activation = {.function = (lstmext_function)whole()};
    activation.alpha = number();
    activation.beta = number();
    return activation;
}

static lstmext_cell_spec read_cell(void) {
    lstmext_cell_spec cell = {.hidden = whole()};
    cell.output = whole();
    cell.backward = whole();
    cell.options.coupling = (lstmext_coupling)whole();
    const void **arrays[] = {&cell.input_weights,  &cell.recurrent_weights, &cell.bias,
                             &cell.peepholes,      &cell.norm_weights,      &cell.projection,
                             &cell.projection_bias};
    for (size_t at = 0; at < sizeof arrays / sizeof *arrays; at++) *arrays[at] = array(false);
    cell.options.gate_clip = number();
    cell.options.cell_clip = number();
    cell.options.projection_clip = number();
    cell.options.gate = read_activation();
    cell.options.candidate = read_activation();
    cell.options.output = read_activation();
    return cell;
}

static lstmext_status read_stage(lstmext_model *model) {
    const size_t kind = whole(), size = whole();
    if (kind == EMBEDDING) return lstmext_add_embedding(model, array(false), size);
    if (kind == DENSE) {
        const void *weights = array(false);
        return lstmext_add_dense(model, weights, array(false), size);
    }
    if (kind == RECURRENT) {
        lstmext_cell_spec cells[2];
        for (size_t at = 0; at < size; at++) cells[at] = read_cell();
        const lstmext_merge merge = (lstmext_merge)whole();
        return lstmext_add_recurrent(model, cells, size, merge, whole());
    }
    if (kind == ACTIVATION) lstmext_add_activation(model, read_activation());
    if (kind == POOLING) lstmext_add_pooling(model, (lstmext_keep)size);
    return LSTMEXT_OK;
}

/* x and y are time-major. The workspace is fresh, so that a sanitizer sees where it ends. */
static void run_call(const lstmext_model *model, bool tokens, size_t inputs, size_t outputs) {
    lstmext_call call = {.steps = whole()};
    call.batch = whole();
    call.threads = whole();
    const ptrdiff_t batch = (ptrdiff_t)call.batch, width = tokens ? 1 : (ptrdiff_t)inputs;
    call.x = (lstmext_sequence){array(tokens), batch * width, width};
    call.lengths = array(true);
    call.h0 = array(false);
    call.c0 = array(false);

    void *results[3];
    size_t bytes[3];
    for (size_t at = 0; at < 3; at++) results[at] = allocate(bytes[at] = whole() * element_size);
    call.y = (lstmext_sequence){results[0], batch * (ptrdiff_t)outputs, (ptrdiff_t)outputs};
    call.h = results[1];
    call.c = results[2];
    lstmext_workspace workspace = {0};
    require(lstmext_run(model, &call, &workspace) == LSTMEXT_OK, "the call failed");
    lstmext_workspace_release(&workspace);
    for (size_t at = 0; at < 3; at++)
        require(fwrite(results[at], 1, bytes[at], stdout) == bytes[at], "can't write");
}

int main(int count, char **arguments) {
    size_t family = 0;
    require(count == 2, "name a family");
    while (lstmext_family_name(family) && strcmp(lstmext_family_name(family), arguments[1])) family++;
    require(lstmext_family_name(family), "this CPU does not run that family");
    lstmext_set_thread_budget(8, false);

    while ((element_size = whole())) {
        const size_t tokens = whole(), inputs = whole(), outputs = whole(), stages = whole();
        const lstmext_kernels *kernels = lstmext_family_kernels(family, element_size == sizeof(double));
        lstmext_model *model = lstmext_model_new(kernels, NULL, inputs, stages);
        require(model, "out of memory");
        for (size_t at = 0; at < stages; at++) require(read_stage(model) == LSTMEXT_OK, "out of memory");
        for (size_t calls = whole(); calls > 0; calls--) run_call(model, tokens, inputs, outputs);
        lstmext_model_free(model);
        while (held_count) free(held[--held_count]);
    }
    return 0;
}
