/* Any CPU: whatever the compiler makes of vectors without special instructions. */
#define PORTABLE
#define VEC_BYTES 16
#define ACCUMULATORS 12
#include "vec.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_at_least(vec x, vec low) { return VEC_WHERE(x < low, low, x); }
INLINE vec vec_at_most(vec x, vec high) { return VEC_WHERE(x > high, high, x); }

INLINE vec vec_sqrt(vec x) {
    UNROLL (lane, LANES) x[lane] = (real)__builtin_sqrt(x[lane]);
    return x;
}
