/* NEON, which every AArch64 CPU has: 32 registers of 16 bytes. */
#include <arm_neon.h>

#ifndef __clang__
/* GCC would load all of a tile's inputs first, and run out of registers. Naming any option may reset the
 * others. */
#pragma GCC optimize("no-schedule-insns", "fp-contract=off")
#endif

#define VEC_BYTES 16
#define ACCUMULATORS 24
#include "vec.h"

#if REAL_BITS == 32
#define INTRINSIC(name) name##_f32
#else
#define INTRINSIC(name) name##_f64
#endif

INLINE vec vec_fma(vec a, vec b, vec c) { return INTRINSIC(vfmaq)(c, a, b); }
INLINE vec vec_sqrt(vec x) { return INTRINSIC(vsqrtq)(x); }

/* Unlike their "nm" forms, these return NaN when either operand is NaN. */
INLINE vec vec_at_least(vec x, vec low) { return INTRINSIC(vmaxq)(x, low); }
INLINE vec vec_at_most(vec x, vec high) { return INTRINSIC(vminq)(x, high); }
