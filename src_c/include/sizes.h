#ifndef LSTMEXT_SIZES_H
#define LSTMEXT_SIZES_H

#include <stddef.h>

enum { CACHE_LINE = 64 };

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t divide_up(size_t count, size_t size) { return (count + size - 1) / size; }
static inline size_t round_up(size_t count, size_t size) { return divide_up(count, size) * size; }

#endif
