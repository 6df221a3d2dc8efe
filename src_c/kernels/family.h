/* The one kernel text. A family's source file defines REAL_BITS and KERNEL(name), then includes its
 * instruction set's header and this file. The order below matters. */
#include "exponential.h"

#include "pointwise.h"

#include "gates.h"

#include "multiply.h"

const lstmext_kernels KERNEL(kernels) = {
    .element_size = sizeof(real),
    .lanes = LANES,
    .tile_rows = TILE_ROWS,
    .multiply = KERNEL(multiply),
    .plain_gates = KERNEL(plain_gates),
    .general_gates = KERNEL(general_gates),
    .activate = KERNEL(activate),
    .merge = KERNEL(merge),
};

#ifdef END_OF_TARGET
END_OF_TARGET
#endif
