"""Keeping symbolic sizes short, and their guards few, while Dynamo traces.

Where padding is computed from a size, each layer's size holds the one before it several times.
Five such layers make expressions that take sympy minutes. So a long size is given a symbol of its
own, and the questions that the model asks about those symbols are answered by a guard of ours.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._dynamo.source import EphemeralSource
from torch._prims_common import are_strides_like_channels_last_or_false
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic
from torch.utils._sympy.printers import PythonPrinter

_MOST_TERMS = 16  # a ResNet's sizes have 7, and one layer of computed padding makes some 40
_CONVOLUTION = torch.ops.aten.convolution.default
_RESIZING = (  # each gives one new tensor, which is therefore free to be made again
    _CONVOLUTION,
    torch.ops.aten.constant_pad_nd.default,
    torch.ops.aten.reflection_pad2d.default,
    torch.ops.aten.replication_pad2d.default,
)


class Abbreviations:
    """Stands between the mode that makes a trace's fake tensors and its operators."""

    def __init__(self, fake_mode: Any) -> None:
        self.fake_mode, self.sizes = fake_mode, fake_mode.shape_env
        self.short: dict[sympy.Expr, SymInt] = {}
        self.meanings: dict[sympy.Symbol, sympy.Expr] = {}
        self.dispatch, fake_mode.dispatch = fake_mode.dispatch, self._dispatch

    def _dispatch(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is _CONVOLUTION and (shape := _convolved(*args)):
            x, weight = args[:2]
            is_channels_last = _has_channels_last(x) or _has_channels_last(weight)
            return self._empty(shape, x, is_channels_last)
        result = self.dispatch(operator, types, args, kwargs or {})
        if operator in _RESIZING and result.dim() == 4 and any(map(_is_long, result.shape)):
            return self._empty(result.shape, result, _has_channels_last(result))
        return result

    def _empty(self, shape: Sequence[Any], like: Tensor, is_channels_last: bool) -> Tensor:
        shape = [self._shorten(size) if _is_long(size) else size for size in shape]
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        with self.fake_mode:
            return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)

    def _shorten(self, size: Any) -> Any:
        meaning, hint = size.node.expr, size.node.hint
        if hint < 2:  # PyTorch takes every symbol to be at least 2
            return int(size)
        if meaning not in self.short:
            source = EphemeralSource(f"size {len(self.short)}")
            symbol = self.sizes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self.meanings[symbol] = meaning
            self.short[meaning] = self.sizes.create_symintnode(symbol, hint=hint)
        return self.short[meaning]

    def take_guard(self) -> Callable[[dict[str, Any]], bool] | None:
        """A test of a call's locals, for the conditions that Dynamo is no longer to see.

        It is given none of them, since its own guard would fetch the sizes again for each.
        """
        del self.fake_mode.dispatch
        conditions, ours = [guard.expr for guard in self.sizes.guards], self.meanings.keys()
        if not conditions and not ours:
            return None
        self.sizes.guards.clear()
        used = {s for each in (*conditions, *self.meanings.values()) for s in each.free_symbols}
        show = PythonPrinter().doprint
        lines = [f"{s} = {self.sizes.var_to_sources[s][0].name}" for s in used - ours]
        for symbol, meaning in self.meanings.items():
            lines += [f"{symbol} = {show(meaning)}", f"if {symbol} < 2: return False"]
        lines += [f"if not ({show(condition)}): return False" for condition in conditions]
        scope: dict[str, Any] = dict(SYMPY_INTERP)
        exec("\n    ".join(["def holds(L):", *lines, "return True"]), scope)
        return scope["holds"]


def _convolved(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> list[Any] | None:
    """The shape of a sound 2-D convolution of symbolic sizes on the CPU, or else None.

    PyTorch's own rule first picks a library by the number of cells. That leaves a guard for each
    layer, so that hardly two sizes of image would share a capture.
    """
    strides, paddings, dilations, transposed, _, groups = options
    is_symbolic = any(isinstance(size, SymInt) for size in x.shape)
    if not is_symbolic or x.dim() != 4 or weight.dim() != 4 or x.device.type != "cpu":
        return None
    if transposed or x.dtype != weight.dtype or x.shape[1] != weight.shape[1] * groups:
        return None
    sizes = []
    for axis, size, kernel in zip((0, -1), x.shape[2:], weight.shape[2:], strict=True):
        reach = dilations[axis] * (kernel - 1) + 1  # one option may stand for both axes
        sizes.append((size + 2 * paddings[axis] - reach) // strides[axis] + 1)
    return [x.shape[0], weight.shape[0], *sizes] if all(size > 0 for size in sizes) else None


def _has_channels_last(x: Tensor) -> bool:
    shape, strides = [*map(_hint, x.shape)], [*map(_hint, x.stride())]
    return are_strides_like_channels_last_or_false(shape, strides)


def _is_long(size: Any) -> bool:
    if not isinstance(size, SymInt) or size.node.hint is None:
        return False
    return any(True for _ in islice(sympy.preorder_traversal(size.node.expr), _MOST_TERMS, None))


def _hint(size: Any) -> int:
    return (size.node.hint or 0) if isinstance(size, SymInt) else size
