"""Filter images with the same kernels as the neural-network operators."""
