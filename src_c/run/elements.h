/* Copies and fills elements, whichever their type is. */
#ifndef LSTMEXT_ELEMENTS_H
#define LSTMEXT_ELEMENTS_H

#include <string.h>

#include "model/model.h"

/* For the short vectors of a small model, calling memcpy would cost more than the copy. */
static inline void lstmext_copy_vector(char *to, const char *from, size_t bytes) {
    enum { WORD = sizeof(float), PIECE = 16, LONG = 256 };
    if (bytes >= LONG) {
        memcpy(to, from, bytes);
    } else if (bytes >= PIECE) {
        for (size_t at = 0; at + PIECE < bytes; at += PIECE) memcpy(to + at, from + at, PIECE);
        memcpy(to + bytes - PIECE, from + bytes - PIECE, PIECE);
    } else {
        for (size_t at = 0; at < PIECE - WORD; at += WORD)
            if (at < bytes) memcpy(to + at, from + at, WORD);
    }
}

static inline void lstmext_copy_rows(const lstmext_model *model, lstmext_rows to, lstmext_rows from,
                                     size_t rows, size_t width) {
    const size_t size = model->kernels->element_size;
    for (size_t row = 0; row < rows; row++)
        lstmext_copy_vector((char *)to.data + row * to.stride * size,
                            (char *)from.data + row * from.stride * size, width * size);
}

static inline double lstmext_number_at(const lstmext_model *model, const void *element) {
    return model->kernels->element_size == sizeof(float) ? *(const float *)element : *(const double *)element;
}

static inline void lstmext_fill(const lstmext_model *model, void *to, size_t count, double value) {
    if (model->kernels->element_size == sizeof(float))
        for (size_t at = 0; at < count; at++) ((float *)to)[at] = (float)value;
    else
        for (size_t at = 0; at < count; at++) ((double *)to)[at] = value;
}

#endif
