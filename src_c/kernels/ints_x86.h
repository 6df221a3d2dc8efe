/* Integers on x86, at either width, with VNNI or without. */
#include "ints.h"

#define CALL(name, ...) ((ints)PASTE(X86_PREFIX, name, )(__VA_ARGS__))

INLINE ints ints_larger(ints a, ints b) { return CALL(max_epi32, (x86_ints)a, (x86_ints)b); }

#ifdef VNNI
enum { INT8_SUMS = ACCUMULATORS, INT16_SUMS = ACCUMULATORS, INT8_OFFSET = 128 };

INSTRUCTION ints ints_dot4(ints sum, const void *input, const void *weights) {
    return (ints)VNNI(dpbusd)((x86_ints)sum, (x86_ints)ints_splat(input), (x86_ints)ints_load(weights));
}

INSTRUCTION ints ints_dot2(ints sum, const void *input, const void *weights) {
    return (ints)VNNI(dpwssd)((x86_ints)sum, (x86_ints)ints_splat(input), (x86_ints)ints_load(weights));
}
#else
#define PAIRWISE
enum { INT8_SUMS = ACCUMULATORS * 5 / 6, INT16_SUMS = ACCUMULATORS * 2 / 3, INT8_OFFSET = 0 };

/* Multiplies the two int16 in each lane of a by those of b, and adds the products. */
INLINE ints ints_pairwise(ints a, ints b) { return CALL(madd_epi16, (x86_ints)a, (x86_ints)b); }

/* Does the same for each two bytes, of which a's are unsigned. It saturates at the range of an int16. */
INLINE ints ints_bytewise(ints a, ints b) { return CALL(maddubs_epi16, (x86_ints)a, (x86_ints)b); }

INLINE ints ints_each(int32_t value) { return value + (ints){0}; }

/* The weights are stored plus 128, and spilling.h sees to it that no pair saturates. */
INSTRUCTION ints ints_dot4(ints sum, const void *input, const void *weights) {
    const ints pairs = ints_bytewise(ints_load(weights), ints_splat(input));
    return ints_add(sum, ints_pairwise(pairs, ints_each(0x00010001)));
}

/* This uses Winograd's inner product, since there are fewer multipliers than adders. For neighbouring words a
 * and b, (x_a + w_b)(x_b + w_a) has both of their products, and also x_a x_b and w_a w_b. Those are known
 * beforehand, and the sums start without them. */
INSTRUCTION ints ints_dot2(ints sum, const real *input, const real *weights) {
    const ints first = CALL(add_epi16, (x86_ints)ints_splat(input), (x86_ints)ints_load(weights + PANEL));
    const ints second = CALL(add_epi16, (x86_ints)ints_splat(input + 1), (x86_ints)ints_load(weights));
    return ints_add(sum, ints_pairwise(first, second));
}

/* Returns the first or the second two stored int8 weights of each lane, as int16. */
INLINE ints ints_widened(ints stored, const uint32_t half) {
    const vec_bits bytes = (vec_bits)stored ^ 0x80808080;
    const vec_bits to_high_bytes = 0x01000000 + (vec_lane_numbers() % 4 * 4 + 2 * half) * 0x01000100;
    return CALL(srai_epi16, (x86_ints)CALL(shuffle_epi8, (x86_ints)bytes, (x86_ints)to_high_bytes), 8);
}
#endif
