/* What the operating system says of the CPU's caches. */
#ifndef LSTMEXT_CACHES_H
#define LSTMEXT_CACHES_H

#include <stddef.h>

/* The bytes of one core's data caches. */
typedef struct {
    size_t l1, l2;
} lstmext_caches;

lstmext_caches lstmext_find_caches(void);

#endif
