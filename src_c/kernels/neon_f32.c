#include "table.h"

#if defined(__aarch64__)
#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_f32_neon
#include "isa_neon.h"

#include "family.h"
#endif
