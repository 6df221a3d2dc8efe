#include "table.h"

#if LSTMEXT_BUILDS_AVXVNNI
#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_avxvnni
#ifdef LSTMEXT_EMULATE_VNNI
#include <simde/x86/avx512.h>
#define EMULATED
#define VNNI(name) simde_mm256_##name##_epi32
#else
#define X86_EXTRAS ",avxvnni"
#define VNNI(name) _mm256_##name##_avx_epi32
#endif
#include "isa_avx2.h"

#include "ints_x86.h"

#include "integer_family.h"
#endif
