"""Finds the stretches of PyTorch's graph that can each be one program.

A program runs where the last of its calls stood. A call that it cannot take ends it, unless that
call can just as well come first.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from convpool.capture.importer import Cell, Importer, NoSpelling
from convpool.capture.script import function_of
from convpool.network.expressions import Summation
from convpool.network.graph import Unsupported, aten, in_order, require
from convpool.network.kinds.joining import Join
from convpool.network.layer import Layer


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _plain(value: Any) -> Any:
    """A symbolic number's value in the call that was captured."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    require(value.node.hint is not None, "a size depends on the values in a tensor")
    return type(value.node.pytype())(value.node.hint)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(value, lambda x: isinstance(x, Tensor) and found.append(x))
    return found


@dataclass(eq=False)
class Stretch:
    """Calls that the importer has taken, and what they gave."""

    nodes: list[fx.Node] = field(default_factory=list)
    importer: Importer = field(default_factory=Importer)
    values: dict[fx.Node, Any] = field(default_factory=dict)

    def add(self, node: fx.Node) -> None:
        """Raises if the call cannot be taken. It may then have been imported in part."""
        arguments, keywords = map_arg((node.args, node.kwargs), self._value)
        before = len(self.importer.meanings)
        value = self.importer.call(function_of(node), arguments, keywords)
        ours, theirs = _tensors(value), _tensors(example(node))
        reads_ours = any(x in self.nodes for x in node.all_input_nodes) if not ours else False
        # What neither makes a tensor nor asks about one, such as `set_grad_enabled`, is not ours.
        require(ours or (reads_ours and _is_size(value)), "it is no arithmetic")
        require(len(ours) == len(theirs) and all(map(_is_ordinary, theirs)), "it is not float32 on the CPU")
        for tensor in ours:
            self.importer.meaning(tensor)
        del before
        self.values[node] = value
        self.nodes.append(node)

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values:
            require("example_value" in node.meta, "it is no arithmetic")
            value = example(node)
            if isinstance(value, Tensor):
                require(_is_ordinary(value), "it is not float32 on the CPU")
                value = self.importer.take(*([_plain(n) for n in each] for each in (value.shape, value.stride())))
            else:
                require(_is_size(value := map_aggregate(value, _plain)), "it takes a list of tensors")
            self.values[node] = value
        return self.values[node]

    def escaping(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]

    def cells(self, nodes: Sequence[fx.Node]) -> list[Cell]:
        tensors = _tensors([self.values[node] for node in nodes])
        return list(dict.fromkeys(self.importer.meaning(tensor).cell for tensor in tensors))

    @property
    def is_worthwhile(self) -> bool:
        """Elementwise work and copies alone would only pay for their way into our layout."""
        made = in_order(cell.node for cell in self.cells(self.escaping()) if cell.node)
        return any(isinstance(n.kind, Layer | Summation) and not isinstance(n.kind, Join) for n in made)
