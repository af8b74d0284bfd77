"""A network as a graph: each node is an array, and its kind says how it comes from its operands.

Nodes never change, and there is only one node for each kind and operands. So a computation that
is written twice is done once, and graphs are rewritten by building new ones.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten
FLOAT, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)

Dims = tuple[int, ...]
Reader = TypeVar("Reader", bound=Callable[..., Any])


class Unsupported(Exception):
    """An operator that programs cannot take. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


# For each ATen operator, the function that takes its arguments, with nodes in place of tensors.
SPELLINGS: dict[Any, Callable[..., Any]] = {}


def spelling(*operators: Any) -> Callable[[Reader], Reader]:
    """Declare what these operators mean. Their in-place forms follow."""

    def declare(reader: Reader) -> Reader:
        SPELLINGS.update(dict.fromkeys(operators, reader))
        return reader

    return declare


class Kind(ABC):
    """A way to make one array from others. A frozen dataclass, whose fields are its settings."""

    @abstractmethod
    def shape(self, *operands: Node) -> Dims:
        """The shape of the result."""

    @abstractmethod
    def reference(self, *operands: Tensor) -> Tensor:
        """The same on tensors, in differentiable operators."""

    @abstractmethod
    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        """The gradient of `y.sources[index]`. The nodes that it mentions are what `y` saves."""

    def dtype(self, *operands: Node) -> np.dtype:
        return operands[0].dtype

    def sources(self, y: Node) -> Sequence[Node]:
        """The nodes that `y` passes its gradient to."""
        return y.operands

    def __call__(self, *operands: Node) -> Node:
        key = self, operands
        with _making_nodes:  # or two threads might each make their own
            return _nodes.get(key) or _nodes.setdefault(key, Node(self, operands))


class Node:
    """Arithmetic on nodes means what it does on tensors, broadcasting included."""

    __slots__ = ("__weakref__", "dtype", "kind", "operands", "shape", "size")

    def __init__(self, kind: Kind, operands: tuple[Node, ...]) -> None:
        self.kind, self.operands = kind, operands
        self.shape = kind.shape(*operands)
        self.dtype = kind.dtype(*operands)
        self.size = math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<{type(self.kind).__name__} {'×'.join(map(str, self.shape))}>"

    def __add__(self, other: Node | float) -> Node:
        return SPELLINGS[aten.add](self, other)

    def __sub__(self, other: Node | float) -> Node:
        return SPELLINGS[aten.sub](self, other)

    def __rsub__(self, other: float) -> Node:
        return SPELLINGS[aten.sub](other, self)

    def __mul__(self, other: Node | float) -> Node:
        return SPELLINGS[aten.mul](self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return SPELLINGS[aten.div](self, other)

    def __rtruediv__(self, other: float) -> Node:
        return SPELLINGS[aten.div](other, self)

    def __neg__(self) -> Node:
        return SPELLINGS[aten.neg](self)

    __radd__, __rmul__ = __add__, __mul__


class Updating(NamedTuple):
    """What a reader returns for an operator that also overwrites some of its operands."""

    result: Node
    updates: dict[Node, Node]


_nodes: WeakValueDictionary[tuple[Kind, tuple[Node, ...]], Node] = WeakValueDictionary()
_making_nodes = threading.RLock()


def in_order(
    results: Iterable[Node],
    given: Container[Node] = (),
    needs: Callable[[Node], Sequence[Node]] = lambda node: node.operands,
) -> list[Node]:
    """The `results` and all that they need, each after its needs. `given` nodes need nothing."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(results))]
    while stack:  # recursion would not reach the bottom of a deep network
        node, is_ready = stack.pop()
        if is_ready or node in given:
            order.setdefault(node)
        elif node not in order:
            stack += [(node, True), *((need, False) for need in reversed(needs(node)))]
    return list(order)


def readers_of(nodes: Sequence[Node], given: Container[Node] = ()) -> dict[Node, list[Node]]:
    """For each of some nodes, which are `in_order`, those that have it as an operand."""
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for operand in () if node in given else dict.fromkeys(node.operands):
            readers[operand].append(node)
    return readers


def rewrite(results: Sequence[Node], rule: Callable[[Node, Node], Node]) -> list[Node]:
    """Replace each node by `rule(old, new)`, where `new` has the rewritten operands."""
    rewritten: dict[Node, Node] = {}
    for old in in_order(results):
        operands = tuple(rewritten[operand] for operand in old.operands)
        rewritten[old] = rule(old, old if operands == old.operands else old.kind(*operands))
    return [rewritten[node] for node in results]
