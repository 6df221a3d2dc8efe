/* All that the engine asks of the operating system. */
#ifndef LSTMEXT_SYSTEM_H
#define LSTMEXT_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

/* The bytes of one core's data caches. */
typedef struct {
    size_t l1, l2;
} lstmext_caches;

lstmext_caches lstmext_find_caches(void);

/* Returns memory that starts on a cache line, or NULL. Only lstmext_free_lines may free it. */
void *lstmext_allocate_lines(size_t bytes);
void lstmext_free_lines(void *memory);

double lstmext_wall_seconds(void);

/* Returns how long this thread has had a core. Only differences have a meaning. */
double lstmext_thread_seconds(void);

uintptr_t lstmext_thread_id(void);
void lstmext_yield_core(void);

#endif
