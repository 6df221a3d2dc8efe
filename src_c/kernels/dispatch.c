/* Which kernel families this CPU can run. */
#include "kernels/table.h"

typedef struct {
    const char *name;
    bool (*supported)(void);
    const lstmext_kernels *float32, *float64;
} family;

static bool always(void) { return true; }

extern const lstmext_kernels lstmext_kernels_f32_generic, lstmext_kernels_f64_generic;

#if defined(__x86_64__)
extern const lstmext_kernels lstmext_kernels_f32_avx2, lstmext_kernels_f64_avx2;

/* The builtin also checks that the operating system saves the wide registers. */
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

extern const lstmext_kernels lstmext_kernels_f32_avx512, lstmext_kernels_f64_avx512;

static bool has_avx512(void) {
#ifdef LSTMEXT_EMULATE_AVX512
    return true;
#else
    return has_avx2() && __builtin_cpu_supports("avx512f");
#endif
}
#elif defined(__aarch64__)
extern const lstmext_kernels lstmext_kernels_f32_neon, lstmext_kernels_f64_neon;
#endif

static const family families[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, &lstmext_kernels_f32_avx512, &lstmext_kernels_f64_avx512},
    {"avx2", has_avx2, &lstmext_kernels_f32_avx2, &lstmext_kernels_f64_avx2},
#elif defined(__aarch64__)
    {"neon", always, &lstmext_kernels_f32_neon, &lstmext_kernels_f64_neon},
#endif
    {"generic", always, &lstmext_kernels_f32_generic, &lstmext_kernels_f64_generic},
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
