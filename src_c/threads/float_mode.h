/* A thread's floating-point mode during a call: round to nearest, no traps, and denormals flushed to
 * zero, because a decaying state would otherwise slow some CPUs many times over. */
#ifndef LSTMEXT_FLOAT_MODE_H
#define LSTMEXT_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned lstmext_float_mode;

static inline void lstmext_restore_float_mode(lstmext_float_mode mode) { _mm_setcsr(mode); }

static inline lstmext_float_mode lstmext_enter_float_mode(bool flush) {
    enum { MASK_TRAPS = 0x1f80, FLUSH_RESULTS = 0x8000, FLUSH_OPERANDS = 0x0040 };
    lstmext_float_mode callers = _mm_getcsr();
    _mm_setcsr(flush ? MASK_TRAPS | FLUSH_RESULTS | FLUSH_OPERANDS : MASK_TRAPS);
    return callers;
}

#elif defined(__aarch64__)
typedef uint64_t lstmext_float_mode;

static inline void lstmext_restore_float_mode(lstmext_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

static inline lstmext_float_mode lstmext_enter_float_mode(bool flush) {
    enum { FLUSH_TO_ZERO = 1 << 24 };
    lstmext_float_mode callers;
    __asm__ volatile("mrs %0, fpcr" : "=r"(callers));
    lstmext_restore_float_mode(flush ? FLUSH_TO_ZERO : 0);
    return callers;
}

#else /* Standard C has no way to flush. */
#include <fenv.h>

typedef fenv_t lstmext_float_mode;

static inline void lstmext_restore_float_mode(lstmext_float_mode mode) { fesetenv(&mode); }

static inline lstmext_float_mode lstmext_enter_float_mode(bool flush) {
    lstmext_float_mode callers;
    (void)flush;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}
#endif

#endif
