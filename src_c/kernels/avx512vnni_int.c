#include "table.h"

#if defined(__x86_64__)
#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_avx512vnni
#define X86_EXTRAS ",avx512vnni"
#include "isa_avx512.h"

#define VNNI(name) PASTE(X86_PREFIX, name, _epi32)
#include "ints_x86.h"

#include "integer_family.h"
#endif
