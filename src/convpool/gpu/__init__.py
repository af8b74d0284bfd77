"""Triton kernels for CUDA tensors. Only `families` can be imported without Triton."""
