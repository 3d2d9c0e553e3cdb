"""Writing LLVM IR for any processor: the builder, and the code of elementwise functions."""
