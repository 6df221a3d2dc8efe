#define REAL_BITS 64
#define KERNEL(name) lstmext_##name##_f64_generic
#include "isa_generic.h"

#include "family.h"
