/* The one kernel text. A family's source file defines REAL_BITS and KERNEL(name), then includes its
 * instruction set's header and this file. The order below matters. */
#include "exponential.h"

#include "functions.h"

#include "pointwise.h"

#include "reductions.h"

#include "channelwise.h"

#include "plain_gates.h"

#include "gates.h"

#include "simple_gates.h"

#include "real_sums.h"

#include "multiply.h"

static void KERNEL(plain_gates)(const lstmext_gates *job) { finish_plain_gates(job, ALL_TERMS); }

#include "narrow_end.h"
#include "triangles.h"

#include "transposing.h"

#include "attention.h"
#include "fourier.h"

/* These are most of a family's code, so only the families that are chosen for speed get them. */
#if REAL_BITS == 32 && !defined(PORTABLE)
#include "tiny.h"

#include "across.h"
#endif

const lstmext_kernels KERNEL(kernels) = {
    .element_size = sizeof(real),
    .lanes = LANES,
    .tile_rows = TILE_ROWS,
    .multiply = KERNEL(multiply),
    .transform = KERNEL(transform),
    .order_sums = KERNEL(order_sums),
    .plain_gates = KERNEL(plain_gates),
    .general_gates = KERNEL(general_gates),
    .reset_gates = KERNEL(reset_gates),
    .simple_gates = KERNEL(simple_gates),
    .lone_row_step = KERNEL(lone_row_step),
#ifdef TINY_SIZES
    .tiny_units = TINY_UNITS,
    .tiny_steps = KERNEL(tiny_steps),
    .steps_across = KERNEL(steps_across),
#endif
    .activate = KERNEL(activate),
    .combine = KERNEL(combine),
    .reduce = KERNEL(reduce),
    .channelwise = KERNEL(channelwise),
    .attend = KERNEL(attend),
    .normalize = KERNEL(normalize),
    .softmax = KERNEL(softmax),
    .accumulate = KERNEL(accumulate),
};

#ifdef END_OF_TARGET
END_OF_TARGET
#endif
