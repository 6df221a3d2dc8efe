/* Runs a generated model called `model` on rows from standard input. calls.h says how its functions are
 * called. Code that loads its weights takes their file as the argument.
 *
 * A row is three int32s (its calls, whether a state follows, and whether y is x), the state, and the calls. A
 * call is each input's steps and length, as int32s, and its data. It writes its status and each output, after
 * its size; a row ends with h and c. Every buffer has its exact size and starts as NaN, so that a stray
 * access or a missed element shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "model.h"

#include "calls.h"

static void *poisoned(size_t bytes) { return bytes ? memset(malloc(bytes), 0xff, bytes) : NULL; }

static void read_exactly(void *to, size_t bytes) {
    if (bytes && fread(to, bytes, 1, stdin) != 1) exit(2);
}

static size_t read_count(void) {
    int32_t count;
    read_exactly(&count, sizeof count);
    return (size_t)count;
}

static void write_count(size_t count) {
    const int32_t narrow = (int32_t)count;
    fwrite(&narrow, sizeof narrow, 1, stdout);
}

static void take_call(model_session *session, size_t in_place) {
    const size_t widths[INPUT_COUNT] = INPUT_WIDTHS;
    size_t steps[INPUT_COUNT], lengths[INPUT_COUNT];
    void *x[INPUT_COUNT];
    float *y[OUTPUT_COUNT];
    int single = 1, padded = 0;
    for (size_t at = 0; at < INPUT_COUNT; at++) {
        steps[at] = read_count();
        lengths[at] = read_count();
        x[at] = poisoned(4 * steps[at] * widths[at]);
        read_exactly(x[at], 4 * steps[at] * widths[at]);
        single &= steps[at] == 1;
        padded |= lengths[at] != steps[at];
    }
    const size_t sizes[OUTPUT_COUNT] = OUTPUT_SIZES;
    if (in_place && sizes[0] > steps[0] * widths[0]) x[0] = realloc(x[0], 4 * sizes[0]);
    for (size_t at = 0; at < OUTPUT_COUNT; at++) y[at] = (float *)(in_place ? x[0] : poisoned(4 * sizes[at]));

    const int status = padded ? RUN_PADDED : single ? STEP : RUN;
    write_count((size_t)status);
    for (size_t at = 0; at < OUTPUT_COUNT; at++) {
        write_count(sizes[at]);
        if (sizes[at]) fwrite(y[at], 4, sizes[at], stdout);
        if (!in_place) free(y[at]);
    }
    for (size_t at = 0; at < INPUT_COUNT; at++) free(x[at]);
}

#ifdef MODEL_FILE_BYTES
static model_weights weights;
#define STARTED session, &weights

static void load_weights(const char *path) {
    static char bytes[MODEL_FILE_BYTES];
    FILE *file = fopen(path, "rb");
    const int status = model_load(&weights, bytes, fread(bytes, 1, sizeof bytes, file));
    fclose(file);
    if (status) exit(status);
}
#else
#define STARTED session
#define load_weights(path) (void)(path)
#endif

int main(int count, char **arguments) {
#ifdef _WIN32
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
    load_weights(arguments[count - 1]);
    int32_t head[3];
    for (size_t row = 0; fread(head, sizeof head, 1, stdin) == 1; row++) {
        model_session *session = (model_session *)poisoned(sizeof *session);
#ifdef MODEL_STORED_ROWS
        if (model_reset_to_row(STARTED, MODEL_STORED_ROWS) != MODEL_BAD_ROW) return 3;
        model_reset_to_row(STARTED, row % MODEL_STORED_ROWS);
#else
        model_reset(STARTED);
#endif
        if (head[1]) read_exactly(session->h, sizeof session->h);
        if (head[1]) read_exactly(session->c, sizeof session->c);
        for (int32_t call = 0; call < head[0]; call++) take_call(session, (size_t)head[2]);
        fwrite(session->h, sizeof session->h, 1, stdout);
        fwrite(session->c, sizeof session->c, 1, stdout);
        free(session);
    }
    return 0;
}
