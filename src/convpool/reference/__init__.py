"""Convolution and pooling as plain loops, written to be read.

These are the definitions that the fast operators must agree with, and they share no code with
them. They take tensors of shape (N, C, H, W), are differentiable, and are very slow.
"""

from convpool.reference.loops import avg_pool2d, conv2d, max_pool2d

__all__ = ["avg_pool2d", "conv2d", "max_pool2d"]
