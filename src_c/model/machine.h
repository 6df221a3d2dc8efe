/* What the operating system says of the machine's memory, and gives of it. */
#ifndef LSTMEXT_MACHINE_H
#define LSTMEXT_MACHINE_H

#include <stddef.h>

/* The bytes of one core's data caches. */
typedef struct {
    size_t l1, l2;
} lstmext_caches;

lstmext_caches lstmext_find_caches(void);

/* Memory that starts on a cache line, for free() to release. NULL when there is none. */
void *lstmext_allocate(size_t bytes);

#endif
