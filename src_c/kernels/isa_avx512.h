/* AVX-512F: 32 registers of 64 bytes. Tests on other CPUs run it through SIMDe. */
#ifdef LSTMEXT_EMULATE_AVX512
#include <simde/x86/avx512.h>
#define X86_TARGET "sse2"
#define X86_PREFIX simde_mm512_
#else
#include <immintrin.h>
#define X86_TARGET "avx512f,avx2,fma"
#define X86_PREFIX _mm512_
#endif

#define VEC_BYTES 64
#define ACCUMULATORS 24
#include "isa_x86.h"
