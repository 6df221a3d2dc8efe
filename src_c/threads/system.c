#define _DEFAULT_SOURCE
#include "include/system.h"

#include <stdlib.h>

#include "include/sizes.h"

/* These are the smallest of the CPUs that have kernels, for a system that does not say. */
static const lstmext_caches SMALLEST_CACHES = {32 << 10, 512 << 10};

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

lstmext_caches lstmext_find_caches(void) {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(NULL, &bytes);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = malloc(bytes);
    const size_t count = parts && GetLogicalProcessorInformation(parts, &bytes) ? bytes / sizeof *parts : 0;
    lstmext_caches found = {0, 0};
    for (size_t at = count; at-- > 0;) { /* The first core's come last, and so count. */
        const CACHE_DESCRIPTOR cache = parts[at].Cache;
        if (parts[at].Relationship != RelationCache || cache.Type == CacheInstruction) continue;
        if (cache.Level == 1) found.l1 = cache.Size;
        if (cache.Level == 2) found.l2 = cache.Size;
    }
    free(parts);
    return found.l1 && found.l2 ? found : SMALLEST_CACHES;
}

void *lstmext_allocate_lines(size_t bytes) { return _aligned_malloc(larger(bytes, 1), CACHE_LINE); }

void lstmext_free_lines(void *memory) { _aligned_free(memory); }

double lstmext_wall_seconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

/* Windows counts a thread's time in ticks of 16 ms, which is longer than most calls. With the wall's clock
 * instead, a thread is seen to lack a core only if it starts late. */
double lstmext_thread_seconds(void) { return lstmext_wall_seconds(); }

uintptr_t lstmext_thread_id(void) { return GetCurrentThreadId(); }

void lstmext_yield_core(void) { SwitchToThread(); }

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>

lstmext_caches lstmext_find_caches(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    const long l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE), l2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l1 > 0 && l2 > 0) return (lstmext_caches){(size_t)l1, (size_t)l2};
#endif
    return SMALLEST_CACHES;
}

void *lstmext_allocate_lines(size_t bytes) { return aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE)); }

void lstmext_free_lines(void *memory) { free(memory); }

static double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double lstmext_wall_seconds(void) { return seconds_on(CLOCK_MONOTONIC); }

double lstmext_thread_seconds(void) { return seconds_on(CLOCK_THREAD_CPUTIME_ID); }

uintptr_t lstmext_thread_id(void) { return (uintptr_t)pthread_self(); }

void lstmext_yield_core(void) { sched_yield(); }
#endif
