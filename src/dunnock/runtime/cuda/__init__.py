"""The CUDA back end, which needs NVIDIA's driver and nothing else."""
