/* Runs a generated model called `model` on sequences from standard input, and writes y, h and c for each.
 *
 * A sequence is three int32s (its steps, whether a state follows, and the steps in a call), the state, and x.
 * Every buffer has its exact size and starts as NaN, so that a stray access or a missed element shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void *poisoned(size_t bytes) { return bytes ? memset(malloc(bytes), 0xff, bytes) : NULL; }

static void read_exactly(void *to, size_t bytes) {
    if (bytes && fread(to, bytes, 1, stdin) != 1) exit(2);
}

int main(void) {
    int32_t head[3];
    for (size_t row = 0; fread(head, sizeof head, 1, stdin) == 1; row++) {
        const size_t steps = (size_t)head[0], chunk = (size_t)head[2];
        const size_t x_bytes = steps * MODEL_INPUTS * sizeof(INPUT);
        const size_t y_bytes = (POOLED ? 1 : steps) * MODEL_OUTPUTS * sizeof(float);
        model_session *session = (model_session *)poisoned(sizeof *session);
        INPUT *x = (INPUT *)poisoned(x_bytes);
        float *y = (float *)poisoned(y_bytes);
#ifdef MODEL_STORED_ROWS
        if (model_reset_to_row(session, MODEL_STORED_ROWS) != MODEL_BAD_ROW) return 3;
        model_reset_to_row(session, row);
#else
        model_reset(session);
#endif
        if (head[1]) read_exactly(session->h, sizeof session->h);
        if (head[1]) read_exactly(session->c, sizeof session->c);
        read_exactly(x, x_bytes);

        int status = steps ? 0 : model_run(session, x, 0, y);
        for (size_t done = 0; done < steps && !status; done += chunk) {
            const size_t count = steps - done < chunk ? steps - done : chunk;
            float *to = y + (POOLED ? 0 : done * MODEL_OUTPUTS);
#ifndef MODEL_MAX_STEPS
            if (count == 1)
                status = model_step(session, x + done * MODEL_INPUTS, to);
            else
#endif
                status = model_run(session, x + done * MODEL_INPUTS, count, to);
        }
        const float code = (float)status;
        fwrite(&code, sizeof code, 1, stdout);
        if (y_bytes) fwrite(y, y_bytes, 1, stdout);
        fwrite(session->h, sizeof session->h, 1, stdout);
        fwrite(session->c, sizeof session->c, 1, stdout);
        free(session);
        free(x);
        free(y);
    }
    return 0;
}
