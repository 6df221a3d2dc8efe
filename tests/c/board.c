/* Starts a program on QEMU's Cortex-M4 board, with two of the host's files as its standard streams. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void _start(void);

static void reset(void) {
    *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* The FPU is off until its coprocessors are allowed. */
    __asm__ volatile("dsb\n isb");
    _start();
}

static void fail(void) { _Exit(99); }

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t stack;
    void (*handlers[3])(void);
} vectors = {0x20400000, {reset, fail, fail}};

__attribute__((constructor)) static void open_streams(void) {
    if (!freopen("given", "rb", stdin) || !freopen("printed", "wb", stdout)) fail();
}
