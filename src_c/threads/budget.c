#include "threads/budget.h"

#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "include/sizes.h"
#include "include/system.h"

enum { MOST_SLOW_CALLS = 4 };

static atomic_size_t budget = 1, in_use;
static atomic_size_t slow_calls; /* counts recent ones: each quick call takes one off */
static atomic_bool is_polite;
static _Atomic double crowded_until;

bool lstmext_has_openmp(void) {
#ifdef _OPENMP
    return true;
#else
    return false;
#endif
}

size_t lstmext_core_count(void) {
#ifdef _OPENMP
    return (size_t)omp_get_num_procs();
#else
    return 1;
#endif
}

void lstmext_set_thread_budget(size_t threads, bool polite) {
    is_polite = polite;
    budget = lstmext_has_openmp() ? smaller(threads, MOST_THREADS) : 1;
}

size_t lstmext_claim_threads(size_t wanted) {
    size_t used = in_use, granted;
    do {
        size_t limit = budget;
        granted = larger(1, smaller(wanted, limit - smaller(used, limit)));
    } while (!atomic_compare_exchange_weak(&in_use, &used, used + granted));
    return granted;
}

void lstmext_return_threads(size_t claimed) { in_use -= claimed; }

/* One slow call proves nothing: a core that has slept can take milliseconds to wake. Holding back for many
 * times the loss bounds what trying again can cost. */
void lstmext_report_running(double wall_seconds, double least_thread_seconds) {
    const double time_slice = 0.001, patience = 16, longest_pause = 0.5;
    const double lost = wall_seconds - least_thread_seconds, pause = patience * lost;
    const bool slow = lost > time_slice && lost > wall_seconds / 3;
    const size_t before = slow_calls;
    slow_calls = slow ? smaller(before + 1, MOST_SLOW_CALLS) : before - (before > 0);
    if (slow && before)
        crowded_until = lstmext_wall_seconds() + (pause < longest_pause ? pause : longest_pause);
}

bool lstmext_cores_are_crowded(void) { return is_polite && lstmext_wall_seconds() < crowded_until; }
