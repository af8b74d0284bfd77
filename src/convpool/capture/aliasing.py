"""Tensors can be overwritten and nodes cannot. This is how the one stands for the other.

A tensor stands for a `Cell`, whose node an in-place operator replaces. A view stands for a way to
derive a node from its base's, whatever that is by then.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from convpool.network.graph import SPELLINGS, Node, Unsupported, require
from convpool.network.kinds.leaves import Constant, Input
from convpool.network.kinds.views import Permute, Reshape


@dataclass(eq=False)
class Cell:
    """The memory of a tensor that is no view."""

    tensor: Tensor
    node: Node | None  # None until something is written
    writer: int = -1  # the number of the last call that wrote it
    outside: Input | Constant | None = None  # if the memory is the caller's
    storage: Hashable = None  # the same for those of the caller's tensors that may overlap


class ViewCall(NamedTuple):
    """An operator that makes a view, with its arguments but the first."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    position: int | None  # which of its results, if it has several

    def on(self, function: Callable[..., Any], x: Any) -> Any:
        result = function(x, *self.arguments, **self.keywords)
        return result if self.position is None else result[self.position]


class Meaning(NamedTuple):
    """What a tensor stands for."""

    cell: Cell
    views: tuple[ViewCall, ...] = ()

    def read(self) -> Node:
        if self.cell.node is None:
            raise Unsupported("it reads a tensor that nothing has filled")
        return self._viewed(self.cell.node)

    def write(self, node: Node, call: int) -> None:
        require(not self.cell.outside, "it overwrites a tensor that was made outside the program")
        # The views are made of a stand-in, with which they cannot merge, and undone one by one.
        whole = Input(-1, tuple(self.cell.tensor.shape), ())()
        view = self._viewed(whole)
        require(node.shape == view.shape, "its result does not fit the tensor that it overwrites")
        while view is not whole:
            require(isinstance(view.kind, Permute | Reshape), "it overwrites part of a tensor")
            # These only move numbers, so their gradient moves them back.
            node, view = view.kind.gradient(view, node, 0), view.operands[0]
        self.cell.node, self.cell.writer = node, call

    def _viewed(self, node: Node) -> Node:
        for view in self.views:
            node = view.on(SPELLINGS[view.operator.overloadpacket], node)
        return node
