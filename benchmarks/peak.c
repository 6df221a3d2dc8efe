/* Prints one core's peak float32 GFLOP/s: multiply-adds that never leave the registers. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <time.h>

#ifndef ISA_HEADER
#define ISA_HEADER "kernels/isa_generic.h"
#endif
#define REAL_BITS 32
#include ISA_HEADER

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(void) {
    enum { TURNS = 5000000, TRIES = 40 };
    volatile real unknown = 0.5f;
    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        vec sums[ACCUMULATORS], half = vec_splat(unknown), total = {0};
        for (int at = 0; at < ACCUMULATORS; at++) sums[at] = vec_splat(unknown);
        const double start = seconds_now();
        for (int turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 24
            for (int at = 0; at < ACCUMULATORS; at++) sums[at] = vec_fma(sums[at], half, half);
        }
        for (int at = 0; at < ACCUMULATORS; at++) total += sums[at];
        unknown = total[0] / (2 * ACCUMULATORS);
        const double rate = 2e-9 * LANES * ACCUMULATORS * TURNS / (seconds_now() - start);
        best = rate > best ? rate : best;
    }
    printf("%.1f\n", best);
    return 0;
}

#ifdef END_OF_TARGET
END_OF_TARGET
#endif
