"""NVIDIA GPUs: Triton kernels, replayed as CUDA graphs."""
