"""Object code for C programs, and WebAssembly. It needs no C library and allocates nothing."""

SUFFIXES = ".o", ".obj", ".wasm"
