/* The little of a C library that the tests use. Debian's for bare-metal RISC-V takes a gigabyte. */
#pragma once
#include <stddef.h>

typedef struct File FILE;
FILE *fopen(const char *path, const char *mode);
size_t fread(void *data, size_t size, size_t count, FILE *file);
size_t fwrite(const void *data, size_t size, size_t count, FILE *file);
int fclose(FILE *file);
void *memset(void *data, int byte, size_t size);
