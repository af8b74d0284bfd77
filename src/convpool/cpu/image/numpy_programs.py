"""Runs a recording on NumPy arrays of any strides."""

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np
import torch

from convpool.simd import Program, Recorder, View, recorder

Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype]


class ArrayProgram:
    """Calls `record(*views, *options)` once for each set of layouts, and replays what it recorded.

    The views are of the arrays and then of the `constants`. Their axes are the last letters of
    "nhwc". Only the first is written to.
    """

    def __init__(self, record: Callable[..., None], *constants: np.ndarray) -> None:
        self._record, self._constants = record, constants
        self._layouts = tuple((array.shape, array.strides, array.dtype) for array in constants)
        self._addresses = [array.ctypes.data for array in constants]

    def __call__(self, arrays: tuple[np.ndarray, ...], *options: Hashable) -> None:
        layouts = tuple([(array.shape, array.strides, array.dtype) for array in arrays])
        threads = torch.get_num_threads()
        program, offsets = _plan(self._record, layouts + self._layouts, options, threads)
        addresses = [array.ctypes.data for array in arrays] + self._addresses
        program(*map(operator.add, addresses, offsets))


def is_addressable(array: np.ndarray) -> bool:
    """Whether kernels can read it. A field of a record, or a big-endian array, needs a copy."""
    return array.flags.aligned and array.dtype.isnative


@lru_cache(256)
def _plan(
    record: Callable[..., None], layouts: tuple[Layout, ...], options: tuple, threads: int
) -> tuple[Program, list[int]]:
    """The program, and how many bytes from its first element each array's lowest one lies."""
    with Recorder(threads) as recording:
        record(*map(_argument, layouts), *options)
        program = recording.program()
    reaches = [zip(shape, strides, strict=True) for shape, strides, _ in layouts]
    return program, [sum(min(0, (size - 1) * step) for size, step in axes) for axes in reaches]


def _argument(layout: Layout) -> View:
    shape, strides, dtype = layout
    sizes = dict(zip("nhwc"[-len(shape) :], shape, strict=True))
    if not dtype.isnative or any(
        n > 1 and s % dtype.itemsize for n, s in zip(shape, strides, strict=True)
    ):
        raise ValueError(f"kernels cannot address {dtype} numbers at strides of {strides} bytes")
    view = recorder().argument(dtype, sizes, [abs(step) // dtype.itemsize for step in strides])
    for (axis, size), step in zip(sizes.items(), strides, strict=True):
        if step < 0:
            view = view.part(axis, size - 1, size, step=-1)
    return view
