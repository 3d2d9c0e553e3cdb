/* Start-up for QEMU's Cortex-M boards. Files and the exit status go through semihosting. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

extern char stack_top[], data_in_flash[], data_start[], data_end[], bss_end[], ram_end[];
void initialise_monitor_handles(void);
int main(void);

void reset(void) {
#ifdef __ARM_FP
    *(volatile unsigned *)0xE000ED88 |= 0xF << 20; /* Turn the FPU on. */
    __asm__ volatile("dsb; isb");
#endif
    memcpy(data_start, data_in_flash, data_end - data_start);
    memset(data_end, 0, bss_end - data_end);
    initialise_monitor_handles();
    int status = main();
    fflush(NULL);
    _exit(status);
}

static void fault(void) { _exit(99); }

void *_sbrk(ptrdiff_t size) {
    static char *top = bss_end;
    if (size > ram_end - top) return (void *)-1;
    return (top += size) - size;
}

__attribute__((section(".vectors"), used))
static void *const vectors[] = {stack_top, reset, fault, fault};
