"""Allocates large outputs."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

HUGE_PAGE = 2 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate(like: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """An uninitialised tensor, on huge pages where Linux grants them.

    The first touch of each fresh 4 KiB page stops for the operating system, and that costs more
    than filtering the page does. NumPy asks for huge pages for the same reason.
    """
    tensor = like.new_empty_strided(shape, strides)
    start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    length = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if sys.platform == "linux" and length > 0:
        _madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
