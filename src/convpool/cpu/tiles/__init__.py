"""What all kernels are built from: copies, sums and products on tiles, and how to cut tiles."""
