/* Integers on NEON, with its dot products or without. */
#include "ints.h"

enum { INT16_SUMS = 20, INT8_OFFSET = 0 };

INLINE ints ints_larger(ints a, ints b) { return vmaxq_s32(a, b); }

#ifdef DOT_PRODUCTS
enum { INT8_SUMS = ACCUMULATORS };

/* This is in assembly because older compilers declare the intrinsic only if the whole build may use it. */
INLINE ints ints_dot4(ints sum, const void *input, const void *weights) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sum)
            : "w"(ints_load(weights)), "w"(ints_splat(input)));
    return sum;
}
#else
enum { INT8_SUMS = 20 };

INLINE ints ints_dot4(ints sum, const void *input, const void *weights) {
    const int8x16_t given = (int8x16_t)ints_splat(input), loaded = (int8x16_t)ints_load(weights);
    const int16x8_t low = vmull_s8(vget_low_s8(given), vget_low_s8(loaded));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(given, loaded)));
}
#endif

/* The shuffle that parts each lane's two weights is shared by all of a tile's rows. */
INLINE ints ints_dot2(ints sum, const void *input, const void *weights) {
    const uint8x16_t parting = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const int16x8_t parted = (int16x8_t)vqtbl1q_u8((uint8x16_t)ints_load(weights), parting);
    const int16x8_t given = (int16x8_t)ints_splat(input);
    return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(parted), given, 0), parted, given, 1);
}
