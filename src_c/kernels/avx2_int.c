#include "table.h"

#if defined(__x86_64__)
#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_avx2
#include "isa_avx2.h"

#include "ints_x86.h"

#include "integer_family.h"
#endif
