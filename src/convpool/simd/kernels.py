"""`@kernel` makes a function that emits vector code callable on views."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from convpool.simd.arrays import Array
from convpool.simd.compiler import Code
from convpool.simd.machine import Machine
from convpool.simd.recorder import recorder
from convpool.simd.tape import Call
from convpool.simd.values import INT, Value
from convpool.simd.views import View

# Compiled code is specialised on a stride up to this; a longer one is read at run time.
LONGEST_FIXED_STRIDE = 16

# What the compiled code knows of one operand: its type, its axes, and the strides that are fixed.
Form = tuple[np.dtype, str, tuple[int | None, ...]] | None


class Kernel:
    """A function of arrays, with keyword options that are fixed when it is compiled.

    `signature` names the axes of each operand, as in "ik ij jk"; the last entry serves any further
    operands too. Sizes and strides reach the code at run time, so one compile serves every shape.
    Only the strides of the `fixed` axes are compiled in, since they choose the instructions.
    """

    def __init__(self, body: Callable[..., Value | None], signature: str, fixed: str) -> None:
        self.body, self.signature, self.fixed = body, signature.split(), fixed
        self.__doc__ = body.__doc__

    def step(self, *operands: View | None, **options: Hashable) -> Call:
        """One call. The operands must agree on the size of each axis that they share."""
        views = [view for view in operands if view is not None]
        shape = common_shape(views)
        forms: list[Form] = []
        sizes: list[int] = []
        for index, view in enumerate(operands):
            if view is None:
                forms.append(None)
                continue
            view.check_bounds()
            axes = self.signature[min(index, len(self.signature) - 1)]
            if any(size > 1 and axis not in axes for axis, size in view.shape.items()):
                raise ValueError(f"{self.body.__name__} takes axes {axes!r}, not {view.shape}")
            strides = [view.strides.get(axis, 0) for axis in axes]
            forms.append((view.dtype, axes, tuple(map(self._fix, axes, strides))))
            sizes += [shape.get(axis, 1) for axis in axes] + strides
        code = _compile(self.body, tuple(forms), tuple(options.items()), recorder().machine)
        return Call(code, views, sizes)

    def _fix(self, axis: str, stride: int) -> int | None:
        return stride if axis in self.fixed and 0 <= stride <= LONGEST_FIXED_STRIDE else None


def common_shape(views: list[View]) -> dict[str, int]:
    shape: dict[str, int] = {}
    for view in views:
        for axis, size in view.shape.items():
            if shape.setdefault(axis, size) != size:
                raise ValueError(f"axis {axis!r} differs among {[view.shape for view in views]}")
    return shape


def kernel(signature: str, fixed: str = "") -> Callable[[Callable[..., Value | None]], Kernel]:
    return lambda body: Kernel(body, signature, fixed)


# Programs hold on to their code, so eviction from here never frees anything that may run.
@functools.lru_cache(maxsize=512)
def _compile(
    body: Callable[..., Value | None],
    forms: tuple[Form, ...],
    options: tuple[tuple[str, Any], ...],
    machine: Machine,
) -> Code:
    def unpack_and_run(pointers_address: Value, sizes_address: Value) -> Value | None:
        pointers = _words(pointers_address)
        sizes = _words(sizes_address)
        arrays: list[Array | None] = []
        for form in forms:
            if form is None:
                arrays.append(None)
                continue
            dtype, axes, fixed = form
            shape = tuple(sizes() for _ in axes)
            strides = [(sizes(), known) for known in fixed]
            chosen = tuple(given if known is None else known for given, known in strides)
            arrays.append(Array(Array.at_address(pointers(), dtype).pointer, dtype, shape, chosen))
        return body(*arrays, **dict(options))

    return Code(unpack_and_run, 2, machine)


def _words(address: Value) -> Callable[[], Value]:
    """A function that loads the next word from `address` each time it is called."""
    words, places = Array.at_address(address, INT), itertools.count()
    return lambda: words[next(places)]
