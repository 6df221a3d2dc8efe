#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_f32_generic
#include "isa_generic.h"

#include "family.h"
