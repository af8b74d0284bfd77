"""The kernels of `filter2d`, on NumPy arrays."""
