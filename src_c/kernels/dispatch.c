/* Which kernels this CPU can run. */
#include "kernels/table.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

typedef struct {
    const char *name;
    bool (*supported)(void); /* asked only if its family is supported */
    const lstmext_integer_kernels *kernels;
} integer_set;

enum { MOST_INTEGER_SETS = 2 };

typedef struct {
    const char *name;
    bool (*supported)(void);
    const lstmext_kernels *float32, *float64;
    integer_set integers[MOST_INTEGER_SETS];
} family;

static bool always(void) { return true; }

extern const lstmext_kernels lstmext_kernels_f32_generic, lstmext_kernels_f64_generic;
extern const lstmext_integer_kernels lstmext_integers_generic;

#if defined(__x86_64__)
extern const lstmext_kernels lstmext_kernels_f32_avx2, lstmext_kernels_f64_avx2, lstmext_kernels_f32_avx512,
    lstmext_kernels_f64_avx512;
extern const lstmext_integer_kernels lstmext_integers_avx2, lstmext_integers_avxvnni, lstmext_integers_avx512,
    lstmext_integers_avx512vnni;

/* The builtin also checks that the operating system saves the wide registers. */
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#ifdef LSTMEXT_EMULATE_AVX512
#define has_avx512 always
#define has_avx512vnni always
#else
static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

static bool has_avx512vnni(void) { return __builtin_cpu_supports("avx512vnni"); }
#endif

#ifdef LSTMEXT_EMULATE_VNNI
#define has_avxvnni always
#elif LSTMEXT_BUILDS_AVXVNNI
/* Clang's builtin knows it only from version 18. */
static bool has_avxvnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
}
#endif
#elif defined(__aarch64__)
extern const lstmext_kernels lstmext_kernels_f32_neon, lstmext_kernels_f64_neon;
extern const lstmext_integer_kernels lstmext_integers_neon, lstmext_integers_neondot;

static bool has_dot_products(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}
#endif

#define REALS(name) &lstmext_kernels_f32_##name, &lstmext_kernels_f64_##name
#define INTEGERS(name, supported) {#name, supported, &lstmext_integers_##name}

static const family families[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, REALS(avx512), {INTEGERS(avx512vnni, has_avx512vnni), INTEGERS(avx512, always)}},
#if LSTMEXT_BUILDS_AVXVNNI
    {"avx2", has_avx2, REALS(avx2), {INTEGERS(avxvnni, has_avxvnni), INTEGERS(avx2, always)}},
#else
    {"avx2", has_avx2, REALS(avx2), {INTEGERS(avx2, always)}},
#endif
#elif defined(__aarch64__)
    {"neon", always, REALS(neon), {INTEGERS(neondot, has_dot_products), INTEGERS(neon, always)}},
#endif
    {"generic", always, REALS(generic), {INTEGERS(generic, always)}},
};

static const family *supported_family(size_t index) {
    for (size_t at = 0; at < sizeof families / sizeof *families; at++)
        if (families[at].supported() && index-- == 0) return &families[at];
    return NULL;
}

const char *lstmext_family_name(size_t index) {
    const family *found = supported_family(index);
    return found ? found->name : NULL;
}

const lstmext_kernels *lstmext_family_kernels(size_t index, bool float64) {
    const family *found = supported_family(index);
    if (!found) return NULL;
    return float64 ? found->float64 : found->float32;
}

static integer_set supported_integers(size_t family_index, size_t index) {
    const family *found = supported_family(family_index);
    for (size_t at = 0; found && at < MOST_INTEGER_SETS && found->integers[at].name; at++)
        if (found->integers[at].supported() && index-- == 0) return found->integers[at];
    return (integer_set){NULL, NULL, NULL};
}

const char *lstmext_integers_name(size_t family_index, size_t index) {
    return supported_integers(family_index, index).name;
}

const lstmext_integer_kernels *lstmext_integers(size_t family_index, size_t index) {
    return supported_integers(family_index, index).kernels;
}
