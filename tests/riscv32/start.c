/* Start-up for qemu-riscv32, which takes Linux's system calls. A FILE * is a descriptor. */
#include <stdio.h>

enum { OPENAT = 56, CLOSE = 57, READ = 63, WRITE = 64, EXIT = 93 };
enum { CURRENT_FOLDER = -100, WRITE_CREATE_TRUNCATE = 01101 };
int main(void);

static long system_call(long number, long first, const void *second, long third) {
    register long a0 __asm__("a0") = first, a1 __asm__("a1") = (long)second;
    register long a2 __asm__("a2") = third, a3 __asm__("a3") = 0644, a7 __asm__("a7") = number;
    __asm__ volatile("ecall" : "+r"(a0) : "r"(a1), "r"(a2), "r"(a3), "r"(a7) : "memory");
    return a0;
}

void _start(void) {
    __asm__ volatile(".option push; .option norelax; la gp, __global_pointer$; .option pop");
    system_call(EXIT, main(), NULL, 0);
}

FILE *fopen(const char *path, const char *mode) {
    long flags = *mode == 'w' ? WRITE_CREATE_TRUNCATE : 0;
    return (FILE *)system_call(OPENAT, CURRENT_FOLDER, path, flags);
}

size_t fread(void *data, size_t size, size_t count, FILE *file) {
    return system_call(READ, (long)file, data, size * count) / size;
}

size_t fwrite(const void *data, size_t size, size_t count, FILE *file) {
    return system_call(WRITE, (long)file, data, size * count) / size;
}

int fclose(FILE *file) { return system_call(CLOSE, (long)file, NULL, 0); }

void *memset(void *data, int byte, size_t size) {
    while (size--) ((char *)data)[size] = byte;
    return data;
}
