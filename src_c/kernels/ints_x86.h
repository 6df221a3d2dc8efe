/* Integers on x86, at either width, with VNNI or without. */
#include "ints.h"

#define CALL(name, ...) ((ints)PASTE(X86_PREFIX, name, )(__VA_ARGS__))

INLINE ints ints_larger(ints a, ints b) { return CALL(max_epi32, (x86_ints)a, (x86_ints)b); }

#ifdef VNNI
enum { INT8_SUMS = ACCUMULATORS, INT16_SUMS = ACCUMULATORS, INT8_OFFSET = 128 };

INLINE ints ints_dot4(ints sum, const void *input, const void *weights) {
    return (ints)VNNI(dpbusd)((x86_ints)sum, (x86_ints)ints_splat(input), (x86_ints)ints_load(weights));
}

INLINE ints ints_dot2(ints sum, const void *input, const void *weights) {
    return (ints)VNNI(dpwssd)((x86_ints)sum, (x86_ints)ints_splat(input), (x86_ints)ints_load(weights));
}
#else
enum { INT8_SUMS = ACCUMULATORS * 2 / 3, INT16_SUMS = ACCUMULATORS, INT8_OFFSET = 0 };

/* One operand has to be unsigned. With an offset, a pair of products could saturate, so the sign moves over.
 */
INLINE ints ints_dot4(ints sum, const void *input, const void *weights) {
    const x86_ints given = (x86_ints)ints_splat(input), loaded = (x86_ints)ints_load(weights);
    const ints pairs = CALL(maddubs_epi16, (x86_ints)CALL(abs_epi8, given), TIMES_SIGN(loaded, given));
    return sum + CALL(madd_epi16, (x86_ints)pairs, (x86_ints)CALL(set1_epi16, 1));
}

INLINE ints ints_dot2(ints sum, const void *input, const void *weights) {
    return sum + CALL(madd_epi16, (x86_ints)ints_splat(input), (x86_ints)ints_load(weights));
}
#endif
