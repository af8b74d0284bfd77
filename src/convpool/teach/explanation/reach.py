"""Which rows and columns of the image each unit of a feature map depends on.

This follows function calls, not layers, so that `F.relu` and skip connections count too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from convpool.geometry import AdaptiveAxis, Axis, slide

# For the rows and for the columns: a table of whether each unit depends on each pixel.
Reach = tuple[np.ndarray, ...]

SLIDING = {  # the parameters after the input
    "conv2d": ("weight", "bias", "stride", "padding", "dilation"),
    "max_pool2d": ("kernel_size", "stride", "padding", "dilation"),
    "avg_pool2d": ("kernel_size", "stride", "padding"),
}
CELL_BY_CELL = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu", "mish", "softplus"),
    *("sigmoid", "hardsigmoid", "hardswish", "tanh", "hardtanh", "clamp", "abs", "batch_norm"),
    *("add", "sub", "mul", "div", "cat", "dropout", "dropout2d"),
    *("clone", "contiguous", "detach", "float", "to"),
}


class Follower(TorchFunctionMode):
    """While this is on, `reaches` gains each tensor made from `image`, with None if unknown."""

    def __init__(self, image: Tensor) -> None:
        self.reaches = WeakIdKeyDictionary()
        self.reaches[image] = tuple(np.eye(size, dtype=bool) for size in image.shape[-2:])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        sources = [self.reaches[t] for t in tensors if t in self.reaches]
        y = result[0] if isinstance(result, tuple) and result else result
        if sources and isinstance(y, Tensor):
            name = func.__name__.strip("_").removesuffix("_with_indices")
            known = y.dim() == 4 and None not in sources
            self.reaches[y] = _reach(name, sources, y.shape[-2:], args, kwargs) if known else None
        return result


def _reach(
    name: str, sources: list[Reach], sizes: Sequence[int], args: Any, kwargs: Any
) -> Reach | None:
    before = [len(table) for table in sources[0]]
    axes: Sequence[Axis | AdaptiveAxis]
    if name in SLIDING:
        given = dict(zip(SLIDING[name], args[1:], strict=False)) | (kwargs or {})
        if given.get("padding_mode", "zeros") != "zeros":
            return None
        kernel = tuple(given["weight"].shape[2:]) if name == "conv2d" else given["kernel_size"]
        stride = given.get("stride") or (1 if name == "conv2d" else kernel)
        axes = slide(before, kernel, stride, given.get("padding", 0), given.get("dilation", 1))
    elif name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        axes = list(map(AdaptiveAxis, before, sizes))
    elif name in CELL_BY_CELL:
        joined = tuple(map(_either, zip(*sources, strict=True), sizes))
        return None if any(table is None for table in joined) else joined
    else:
        return None
    return tuple(map(_through, sources[0], axes, sizes))


def _through(table: np.ndarray, axis: Axis | AdaptiveAxis, outputs: int) -> np.ndarray:
    """An output depends on whatever the cells under its window depend on."""
    windows = ([at for at in axis.window(i) if 0 <= at < axis.size] for i in range(outputs))
    return np.array([table[window].any(axis=0) for window in windows])


def _either(tables: Sequence[np.ndarray], size: int) -> Any:
    """Operands of one size, or broadcast to it, join their reaches. Others have been moved."""
    if {len(table) for table in tables} - {1} != {size} - {1}:
        return None
    return np.any(np.broadcast_arrays(*tables), axis=0)


def spans(table: np.ndarray) -> list[tuple[int, int]]:
    """For each unit, its first pixel and the one past its last."""
    return [
        (int(at[0]), int(at[-1]) + 1) if at.size else (0, 0) for at in map(np.flatnonzero, table)
    ]
