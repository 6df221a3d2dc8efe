#include "table.h"

#if defined(__x86_64__)
#define REAL_BITS 32
#define KERNEL(name) lstmext_##name##_avx512
#include "isa_avx512.h"

#define AVX512(name) PASTE(X86_PREFIX, name, )
#define TIMES_SIGN(x, sign) AVX512(mask_sub_epi8)(x, AVX512(movepi8_mask)(sign), AVX512(setzero_si512)(), x)
#include "ints_x86.h"

#include "integer_family.h"
#endif
