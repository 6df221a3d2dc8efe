/* Vectors of `real`, on the vector extensions of GCC and Clang.
 *
 * An instruction set's header defines VEC_BYTES and ACCUMULATORS, includes this file, and supplies:
 *   vec_fma(a, b, c)        a * b + c
 *   vec_at_least(x, low)    NaN in x stays NaN
 *   vec_at_most(x, high)    likewise
 *   vec_sqrt(x)
 * The build turns contraction off, so these are the only fused operations and every tile rounds alike.
 */
#include "table.h"

#if REAL_BITS == 32
typedef float real;
typedef uint32_t real_bits;
#else
typedef double real;
typedef uint64_t real_bits;
#endif

/* LSTMEXT_COMPACT is for sanitizers and emulation, which take minutes to compile a copy for each size. */
#ifdef LSTMEXT_COMPACT
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif

/* UNROLL is for a loop whose count is a constant, of at most 32, once it is inlined. */
#if defined(LSTMEXT_COMPACT)
#define UNROLLED
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define UNROLL(index, count) UNROLLED for (size_t index = 0; index < (count); index++)

enum {
    LANES = VEC_BYTES / sizeof(real),
    PANEL_VECTORS = LSTMEXT_PANEL_VECTORS,
    PANEL = PANEL_VECTORS * LANES
};

typedef real vec __attribute__((vector_size(VEC_BYTES)));
typedef real_bits vec_bits __attribute__((vector_size(VEC_BYTES)));
typedef vec unaligned_vec __attribute__((aligned(sizeof(real)), may_alias));

INLINE vec vec_load(const real *from) { return *(const unaligned_vec *)from; }

INLINE void vec_store(real *to, vec value) { *(unaligned_vec *)to = value; }

/* Subtracting +0 is exact for every value, -0 too, so this compiles to a bare broadcast. */
INLINE vec vec_splat(real value) { return value - (vec){0}; }

#define VEC_WHERE(comparison, yes, no) vec_select((vec_bits)(comparison), yes, no)

INLINE vec vec_select(vec_bits mask, vec yes, vec no) {
    return (vec)((mask & (vec_bits)yes) | (~mask & (vec_bits)no));
}

/* Lane n of the result is lane from[n] of a followed by b. The numbers should be constants. */
INLINE vec vec_shuffle(vec a, vec b, vec_bits from) {
#if defined(__clang__)
    vec shuffled = a;
    UNROLL (lane, LANES) shuffled[lane] = from[lane] < LANES ? a[from[lane]] : b[from[lane] - LANES];
    return shuffled;
#else
    return __builtin_shuffle(a, b, from);
#endif
}

INLINE vec_bits vec_lane_numbers(void) {
    vec_bits numbers = {0};
    UNROLL (lane, LANES) numbers[lane] = (real_bits)lane;
    return numbers;
}

/* Returns the first `count` lanes of x, and zeros in the others. */
INLINE vec vec_first(vec x, size_t count) {
    static const real lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (count >= LANES) return x;
    return VEC_WHERE(vec_load(lane_numbers) < vec_splat((real)count), x, vec_splat(0));
}

INLINE real vec_total(vec x) {
    real total = 0;
    for (size_t lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

INLINE real *row_of(lstmext_rows rows, size_t row) { return (real *)rows.data + row * rows.stride; }

INLINE lstmext_rows corner_of(lstmext_rows rows, size_t row, size_t column) {
    return (lstmext_rows){row_of(rows, row) + column, rows.stride};
}
