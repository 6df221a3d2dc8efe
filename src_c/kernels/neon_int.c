#include "table.h"

#if defined(__aarch64__)
#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_neon
#include "isa_neon.h"

#include "ints_neon.h"

#include "integer_family.h"
#endif
