/* Integers on any CPU. */
#include "ints.h"

enum { INT8_SUMS = 4, INT16_SUMS = 4, INT8_OFFSET = 0 };

INLINE ints ints_larger(ints a, ints b) { return (ints)VEC_WHERE(a > b, (vec)a, (vec)b); }

INLINE ints field_of(ints words, unsigned field, unsigned bits) {
    return (ints)((vec_bits)words << field * bits) >> (32 - bits);
}

INLINE ints add_fields(ints sum, ints input, ints weights, const unsigned bits) {
    const size_t fields = 32 / bits;
    UNROLL (field, fields)
        sum += field_of(input, (unsigned)field, bits) * field_of(weights, (unsigned)field, bits);
    return sum;
}

INLINE ints ints_dot4(ints sum, const void *input, const void *weights) {
    return add_fields(sum, ints_splat(input), ints_load(weights), 8);
}

INLINE ints ints_dot2(ints sum, const void *input, const void *weights) {
    return add_fields(sum, ints_splat(input), ints_load(weights), 16);
}
