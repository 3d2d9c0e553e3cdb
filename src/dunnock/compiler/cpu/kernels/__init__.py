"""The row loop, and what the CPU's other kernels share with it."""
