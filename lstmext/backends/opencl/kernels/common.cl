/* What every kernel begins with. The host defines REAL_BITS; GROUP, the work-items in a work-group; and the
 * names of functions, operations, anchors, modes of padding and kinds of cell.
 *
 * Ranges have one dimension, because drivers limit the others. Work-groups never wait for each other. */
#if REAL_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
typedef double4 real4;
#define REAL(number) number
#else
typedef float real;
typedef float4 real4;
#define REAL(number) number##f
#endif

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")
#define DIVIDE_UP(count, size) (((count) + (size) - 1) / (size))

/* The two arguments that a View becomes: a buffer, maybe null, and its offset, strides and width. */
#define VIEW(name) __global real *name, const long4 name##_layout
#define PLACE(name, step, row) (name##_layout.x + (step) * name##_layout.y + (row) * name##_layout.z)
#define VECTOR(name, step, row) (name + PLACE(name, step, row))
#define WIDTH(name) name##_layout.w

INLINE long length_of(__global const long *lengths, long row, long steps) {
    return lengths ? lengths[row] : steps;
}

/* Adds four rows of weights, scaled by the four inputs. */
INLINE real4 add_chunk(real4 sum, real4 inputs, const real4 *weights) {
    sum += inputs.x * weights[0];
    sum += inputs.y * weights[1];
    sum += inputs.z * weights[2];
    return sum + inputs.w * weights[3];
}

/* Unlike clamp, fmin and fmax, this keeps NaN. */
INLINE real between(real x, real low, real high) { return x < low ? low : x > high ? high : x; }

/* In a cell, `function` is a constant, and the switch is compiled away. */
INLINE real activate(real x, const int function, real alpha, real beta) {
    switch (function) {
    case IDENTITY: return x;
    case SIGMOID: return 1 / (1 + exp(-x));
    case TANH: return tanh(x);
    case RELU: return x < 0 ? 0 : x;
    case LEAKY_RELU: return x < 0 ? alpha * x : x;
    case THRESHOLDED_RELU: return x <= alpha ? 0 : x;
    case ELU: return x < 0 ? alpha * expm1(x) : x;
    case SOFTSIGN: return x / (1 + fabs(x));
    case SOFTPLUS: return (x < 0 ? 0 : x) + log1p(exp(-fabs(x)));
    case HARD_SIGMOID: return between(alpha * x + beta, 0, 1);
    case AFFINE: return alpha * x + beta;
    case SCALED_TANH: return alpha * tanh(beta * x);
    case CLAMP: return between(x, alpha, beta);
    case GELU: return x * (erfc(x * REAL(-0.70710678118654752440)) / 2);
    case GELU_TANH: return x / (1 + exp(x * REAL(-1.5957691216057307118) * (1 + REAL(0.044715) * x * x)));
    case SILU: return x / (1 + exp(-x));
    case SELU: return REAL(1.0507009873554804934) * (x < 0 ? REAL(1.6732632423543772848) * expm1(x) : x);
    case ERF: return erf(x);
    case EXP: return exp(x);
    case LOG: return log(x);
    case ABS: return fabs(x);
    case SQUARE: return x * x;
    case SQRT: return sqrt(x);
    case DIFFERS: return x != alpha;
    case TRUNC: return trunc(x);
    default: return NAN;
    }
}
