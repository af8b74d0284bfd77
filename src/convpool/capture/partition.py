"""Finds the stretches of PyTorch's graph that can each be one program.

A program runs where the last of its calls stood. A call that it cannot take ends it, unless that
call can just as well come first.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from convpool import internals
from convpool.capture.aliasing import Cell
from convpool.capture.importer import FLOAT32_ONLY, Importer, NoSpelling
from convpool.capture.script import function_of
from convpool.capture.strides import tensors_in
from convpool.cpu import ALGORITHMS
from convpool.network.expressions import Summation
from convpool.network.graph import Node, Unsupported, in_order, require
from convpool.network.kinds.joining import Join
from convpool.network.kinds.views import Alias
from convpool.network.layer import Layer


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def plain(value: Any) -> Any:
    """A symbolic number's value in the call that was captured."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    number = internals.captured_value(value)
    require(number is not None, "it takes a number that depends on the values in a tensor")
    return number


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype == torch.float32 and tensor.device.type in ("cpu", "meta")


def _is_size(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_size, value))
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


@dataclass(eq=False)
class Stretch:
    """Calls that an importer has taken, and what each of them gave."""

    importer: Importer = field(default_factory=Importer)
    values: dict[fx.Node, Any] = field(default_factory=dict)  # of its inputs too
    calls: dict[fx.Node, int] = field(default_factory=dict)  # with the importer's numbers

    def add(self, node: fx.Node) -> None:
        """Raises `Unsupported` if a program cannot take the call."""
        try:
            arguments, keywords = map_arg((node.args, node.kwargs), self._value)
            value = self.importer.call(function_of(node), arguments, keywords)
        except Unsupported:
            raise
        except Exception as error:  # whatever it is, PyTorch can run the call, or raise its own
            raise Unsupported("programs do not take it with these arguments") from error
        for tensor in tensors_in(value):
            self.importer.meaning(tensor)
        self.values[node], self.calls[node] = value, self.importer.calls

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values:
            value = example(node)
            if isinstance(value, Tensor):
                require(_is_ordinary(value), FLOAT32_ONLY)
                shape, strides = ([*map(plain, each)] for each in (value.shape, value.stride()))
                storage = id(value.untyped_storage())
                self.values[node] = self.importer.take(shape, strides, storage=storage)
            else:
                require(_is_size(value), "it takes neither a tensor nor a number")
                self.values[node] = map_aggregate(value, plain)
        return self.values[node]

    def escaping(self) -> list[fx.Node]:
        return [node for node in self.calls if any(user not in self.calls for user in node.users)]

    def cells(self, nodes: Sequence[fx.Node]) -> list[Cell]:
        """The memory behind these calls' results, as far as it is the stretch's own."""
        tensors = tensors_in([self.values[node] for node in nodes])
        found = dict.fromkeys(self.importer.meaning(tensor).cell for tensor in tensors)
        return [cell for cell in found if not cell.outside]

    @property
    def is_worthwhile(self) -> bool:
        """Elementwise work and copies alone would only pay for their way into our layout."""
        made = in_order(cell.node for cell in self.cells(self.escaping()) if cell.node)
        kinds = [node.kind for node in made if not isinstance(node.kind, Join)]
        return any(isinstance(kind, Layer | Summation) for kind in kinds)


class Left(NamedTuple):
    """A call that is no part of a program."""

    node: fx.Node
    reason: str


def partition(calls: Sequence[fx.Node]) -> list[Stretch | Left]:
    """In the order in which they are to run."""
    pieces = list(_gather(calls, stops=()))
    stops = {stop for piece in pieces if isinstance(piece, Stretch) for stop in _stops(piece)}
    found: list[Stretch | Left] = []
    for piece in _gather(calls, stops) if stops else pieces:
        if isinstance(piece, Left) or piece.is_worthwhile:
            found.append(piece)
        else:
            found += [
                Left(node, "there is no layer next to it to fuse it with") for node in piece.calls
            ]
    return found


def _gather(calls: Sequence[fx.Node], stops: Collection[fx.Node]) -> Iterator[Stretch | Left]:
    stretch = Stretch()
    for node in calls:
        if (error := refusal(stretch, node)) and not _can_come_first(node, error, stretch):
            yield stretch
            error = refusal(stretch := Stretch(), node)
        if error:
            yield Left(node, str(error))
        if node in stops:
            yield stretch
            stretch = Stretch()
    yield stretch


def refusal(stretch: Stretch, node: fx.Node) -> Unsupported | None:
    """Add the call to the stretch, or say why that cannot be."""
    try:
        require(is_arithmetic(node), "it is not arithmetic on tensors")
        require(all(map(_is_ordinary, tensors_in(example(node)))), FLOAT32_ONLY)
        algorithm = node.kwargs.get("algorithm", "auto")
        require(algorithm in ALGORITHMS, f"its algorithm is {algorithm!r}")
        stretch.add(node)
    except Unsupported as error:
        return error
    return None


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it gives tensors or sizes, or checks sizes. Other calls may do anything at all."""
    is_opaque = isinstance(node.target, internals.HigherOrderOperator) or node.op == "call_module"
    gives = bool(tensors_in(example(node))) or _is_size(example(node))
    is_check = _name(node).startswith(("_assert", "_check"))
    return not is_opaque and _name(node) != "requires_grad_" and (gives or is_check)


def _can_come_first(node: fx.Node, error: Unsupported, stretch: Stretch) -> bool:
    reads = node.all_input_nodes
    if any(x in stretch.calls for x in reads):
        return False
    if _name(node) == "_log_api_usage_once":  # torchvision's, in the middle of its blocks
        return True
    operands = tensors_in([example(x) for x in reads])
    if node.target in ("add_", operator.iadd) and not any(x.is_floating_point() for x in operands):
        return True  # a norm counts its batches, and programs read no integers
    # A function in Python may do more than the operators that we saw.
    if not isinstance(error, NoSpelling) or inspect.isfunction(node.target):
        return False
    if any(op.namespace != "aten" or internals.overwrites(op) for op in error.operators):
        return False
    if stretch.importer.draws and any(map(internals.is_random, error.operators)):
        return False
    return not any(stretch.importer.is_updated(id(x.untyped_storage())) for x in operands)


def _stops(stretch: Stretch) -> Iterator[fx.Node]:
    """Where a program has to end, so that autograd treats the model's results as it did before.

    A result's own gradient must hold all that depends on it. And results that have no layer in
    common can each have a backward pass of their own.
    """
    escaping = [node for node in stretch.escaping() if _learns(node)]
    shown = [node for node in escaping if not all(map(is_arithmetic, node.users))]
    histories = {cell: _history(cell.node) for cell in stretch.cells(escaping) if cell.node}
    writers = {number: node for node, number in stretch.calls.items()}
    for cell in stretch.cells(shown):
        later = [history for other, history in histories.items() if other.writer > cell.writer]
        own = histories.get(cell, set())
        if cell.writer in writers and any(own <= nodes or own.isdisjoint(nodes) for nodes in later):
            yield writers[cell.writer]


def _learns(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(example(node)))


def _history(result: Node) -> set[Node]:
    """The work that leads to a result."""
    return {n for n in in_order([result]) if n.operands and not isinstance(n.kind, Alias)}
