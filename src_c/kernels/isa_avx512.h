/* AVX-512 F and BW: 32 registers of 64 bytes. Tests on other CPUs run it through SIMDe. */
#ifdef LSTMEXT_EMULATE_AVX512
#include <simde/x86/avx512.h>
#define X86_TARGET "avx2,fma"
#define EMULATED
#define X86_PREFIX simde_mm512_
typedef simde__m512i x86_ints;
#else
#include <immintrin.h>
#define X86_TARGET "avx512f,avx512bw,avx2,fma" X86_EXTRAS
#define X86_PREFIX _mm512_
typedef __m512i x86_ints;
#endif

#define VEC_BYTES 64
#define ACCUMULATORS 24
#include "isa_x86.h"
