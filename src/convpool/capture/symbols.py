"""Keeping symbolic sizes short while Dynamo traces.

Where padding is computed from a size, each layer's size holds the one before it several times.
Five such layers make expressions that take sympy minutes. So a long size is given a symbol of its
own, and the questions that the model asks about those symbols are answered by a guard of ours.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._dynamo.source import EphemeralSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic
from torch.utils._sympy.printers import PythonPrinter

_MOST_TERMS = 16  # a ResNet's sizes have 7, and one layer of computed padding makes some 40
_RESIZING = (  # each gives one new tensor, which is therefore free to be made again
    torch.ops.aten.convolution.default,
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

    def _dispatch(self, operator: Any, *rest: Any) -> Any:
        result = self.dispatch(operator, *rest)
        if (
            operator in _RESIZING
            and isinstance(result, Tensor)
            and any(map(_is_long, result.shape))
        ):
            shape = [self._shorten(size) if _is_long(size) else size for size in result.shape]
            order = sorted(range(result.dim()), key=lambda axis: -_hint(result.stride(axis)))
            with self.fake_mode:
                return torch.empty_permuted(shape, order, dtype=result.dtype, device=result.device)
        return result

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
        """A test of a call's locals, for the conditions that Dynamo is no longer to see."""
        del self.fake_mode.dispatch
        if not self.meanings:
            return None
        guards, ours = self.sizes.guards, self.meanings.keys()
        conditions = [guard.expr for guard in guards if ours & guard.expr.free_symbols]
        guards[:] = [guard for guard in guards if not ours & guard.expr.free_symbols]
        used = {s for each in (*conditions, *self.meanings.values()) for s in each.free_symbols}
        show = PythonPrinter().doprint
        lines = [f"{s} = {self.sizes.var_to_sources[s][0].name}" for s in used - ours]
        for symbol, meaning in self.meanings.items():
            lines += [f"{symbol} = {show(meaning)}", f"if {symbol} < 2: return False"]
        lines += [f"if not ({show(condition)}): return False" for condition in conditions]
        scope: dict[str, Any] = dict(SYMPY_INTERP)
        exec("\n    ".join(["def holds(L):", *lines, "return True"]), scope)
        return scope["holds"]


def _is_long(size: Any) -> bool:
    if not isinstance(size, SymInt) or size.node.hint is None:
        return False
    return any(True for _ in islice(sympy.preorder_traversal(size.node.expr), _MOST_TERMS, None))


def _hint(size: Any) -> int:
    return (size.node.hint or 0) if isinstance(size, SymInt) else size
