"""From a graph to LLVM IR: passes, fusion, the schedule, the memory plan and the kernels."""
