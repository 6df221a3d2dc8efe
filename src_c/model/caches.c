#define _DEFAULT_SOURCE
#include "model/caches.h"

#include <unistd.h>

enum {
    SMALLEST_L1 = 32 << 10, /* of the CPUs that have kernels, for a system that does not say */
    SMALLEST_L2 = 512 << 10,
};

lstmext_caches lstmext_find_caches(void) {
    lstmext_caches found = {SMALLEST_L1, SMALLEST_L2};
#ifdef _SC_LEVEL2_CACHE_SIZE
    const long l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE), l2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l1 > 0 && l2 > 0) found = (lstmext_caches){(size_t)l1, (size_t)l2};
#endif
    return found;
}
