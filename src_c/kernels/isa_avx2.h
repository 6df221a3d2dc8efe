/* AVX2 with FMA: 16 registers of 32 bytes. */
#include <immintrin.h>

#define X86_TARGET "avx2,fma" X86_EXTRAS
#define VEC_BYTES 32
#define ACCUMULATORS 12
#define X86_PREFIX _mm256_
typedef __m256i x86_ints;
#include "isa_x86.h"
