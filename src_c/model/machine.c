#define _DEFAULT_SOURCE
#include "model/machine.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "include/sizes.h"

enum {
    SMALLEST_L1 = 32 << 10, /* of the CPUs that have kernels, for a system that does not say */
    SMALLEST_L2 = 512 << 10,
    HUGE_PAGE = 2 << 20,
};

lstmext_caches lstmext_find_caches(void) {
    lstmext_caches found = {SMALLEST_L1, SMALLEST_L2};
#ifdef _SC_LEVEL2_CACHE_SIZE
    const long l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE), l2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l1 > 0 && l2 > 0) found = (lstmext_caches){(size_t)l1, (size_t)l2};
#endif
    return found;
}

/* Small pages lie anywhere, so weights that should fit L2 collide there, and larger ones miss the TLB. */
void *lstmext_allocate(size_t bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE / 4) {
        const size_t whole = round_up(bytes, HUGE_PAGE);
        void *memory = aligned_alloc(HUGE_PAGE, whole);
        if (memory) madvise(memory, whole, MADV_HUGEPAGE);
        return memory;
    }
#endif
    return aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));
}
