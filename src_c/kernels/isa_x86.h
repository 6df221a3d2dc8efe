/* What the x86 families share. Only code after the pragma may use X86_TARGET's instructions. */
#ifndef X86_EXTRAS
#define X86_EXTRAS ""
#endif
#define PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define PRAGMA(...) PRAGMA_TEXT(__VA_ARGS__)
#if defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(X86_TARGET))), apply_to = function))
#define END_OF_TARGET PRAGMA(clang attribute pop)
#else
PRAGMA(GCC target(X86_TARGET))
#endif

#include "vec.h"

#define PASTE_TEXT(prefix, name, suffix) prefix##name##suffix
#define PASTE(prefix, name, suffix) PASTE_TEXT(prefix, name, suffix)
#if REAL_BITS == 32
#define INTRINSIC(name) PASTE(X86_PREFIX, name, _ps)
#else
#define INTRINSIC(name) PASTE(X86_PREFIX, name, _pd)
#endif

/* An emulated instruction is long, and copies of it in every tile would take minutes to compile. */
#ifdef EMULATED
#define INSTRUCTION static __attribute__((noinline, unused))
#else
#define INSTRUCTION INLINE
#endif

INSTRUCTION vec vec_fma(vec a, vec b, vec c) { return INTRINSIC(fmadd)(a, b, c); }
INLINE vec vec_sqrt(vec x) { return INTRINSIC(sqrt)(x); }

/* These instructions return their second operand when either is NaN. */
INSTRUCTION vec vec_at_least(vec x, vec low) { return INTRINSIC(max)(low, x); }
INSTRUCTION vec vec_at_most(vec x, vec high) { return INTRINSIC(min)(high, x); }
