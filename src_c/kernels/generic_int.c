#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_generic
#include "isa_generic.h"

#include "ints_generic.h"

#include "integer_family.h"
