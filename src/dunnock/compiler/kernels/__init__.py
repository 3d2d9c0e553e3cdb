"""Loop nests, and the code that emits them as LLVM IR."""
