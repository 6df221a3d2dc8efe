/* The threads that a process's calls share, and whether other programs leave them the cores to run on. */
#ifndef LSTMEXT_BUDGET_H
#define LSTMEXT_BUDGET_H

#include "include/lstmext.h"

enum { MOST_THREADS = 256 };

/* Reserves between one and `wanted` threads, the caller's included. */
size_t lstmext_claim_threads(size_t wanted);
void lstmext_return_threads(size_t claimed);

/* Reports how long a team took, and the least time for which any of its threads had a core. */
void lstmext_report_running(double wall_seconds, double least_thread_seconds);

/* Returns whether a team was lately held up by a thread that had no core. */
bool lstmext_cores_are_crowded(void);

#endif
