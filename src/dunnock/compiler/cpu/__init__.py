"""From a plan to one function for a CPU: its stages, threads, memory and vector kernels."""
