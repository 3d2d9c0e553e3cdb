"""The CPU's kernels for products of bytes and of bfloat16s, and their instructions."""
