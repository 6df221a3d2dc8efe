/* Vectors of int32, beside those of float32.
 *
 * An integer instruction set's header includes its float one and this file, and supplies:
 *   INT8_SUMS, INT16_SUMS            how many a tile can keep in registers
 *   INT8_OFFSET                      what ints_dot4 wants added to its inputs
 *   ints_dot4(sum, input, weights)   adds to each lane the products of its four int8 weights and the inputs
 *   ints_dot2(sum, input, weights)   likewise for two int16, or for two words of them if it defines PAIRWISE
 *   ints_larger(a, b)
 * Sums wrap and never saturate. No int8 operand is -128, and int16 operands are within INT16_LEVELS.
 */
typedef int32_t ints __attribute__((vector_size(VEC_BYTES)));
typedef int32_t any_word __attribute__((may_alias));

enum { INT16_LEVELS = 16383 }; /* so that an input and a weight can be added */

INLINE ints ints_add(ints a, ints b) { return (ints)((vec_bits)a + (vec_bits)b); }

INLINE ints ints_load(const void *from) { return (ints)vec_load(from); }

INLINE ints ints_splat(const void *word) { return *(const any_word *)word + (ints){0}; }

INLINE ints lanes_swapped(ints x, size_t round) {
    return (ints)vec_shuffle((vec)x, (vec)x, vec_lane_numbers() ^ (1u << round));
}

INLINE uint32_t total_of_lanes(vec_bits x) {
    UNROLL (round, (size_t)__builtin_ctz(LANES)) x += (vec_bits)lanes_swapped((ints)x, round);
    return x[0];
}
