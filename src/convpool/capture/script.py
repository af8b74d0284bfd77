"""Runs some of the nodes of PyTorch's graph in turn.

torch.fx would print them as source, which does not always mean the same: `(-2.0) ** t` loses its
brackets.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import map_arg


class Statement(NamedTuple):
    """`results = function(*arguments, **keywords)`, where graph nodes stand for their values."""

    results: fx.Node | tuple[fx.Node, ...]
    function: Callable[..., Any]
    arguments: Any
    keywords: Any

    @property
    def reads(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        map_arg((self.arguments, self.keywords), found.append)
        return found


def function_of(node: fx.Node) -> Callable[..., Any]:
    target: Any = node.target
    if node.op == "call_method":
        return lambda x, *arguments, **keywords: getattr(x, target)(*arguments, **keywords)
    return attribute(node) if node.op == "call_module" else target


def attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


class Script:
    def __init__(self, inputs: Sequence[fx.Node], lines: Sequence[Statement], outputs: Any) -> None:
        self.inputs, self.outputs = inputs, outputs
        needed = set(inputs)
        map_arg(outputs, needed.add)
        self.lines: list[tuple[Statement, set[fx.Node]]] = []  # each with what is dead after it
        for line in reversed(lines):
            self.lines.insert(0, (line, set(line.reads) - needed))
            needed.update(line.reads)

    @staticmethod
    def of(lines: Sequence[Statement], outputs: Any) -> Script:
        """Its inputs are all that the lines read and do not make."""
        made = {line.results for line in lines}
        reads = dict.fromkeys(node for line in lines for node in line.reads)
        return Script([node for node in reads if node not in made], lines, outputs)

    def __call__(self, *values: Any) -> Any:
        known = dict(zip(self.inputs, values, strict=True))
        look_up = known.__getitem__
        for (results, function, arguments, keywords), dead in self.lines:
            value = function(
                *map_arg(arguments, look_up), **(keywords and map_arg(keywords, look_up))
            )
            if isinstance(results, tuple):
                known.update(zip(results, value, strict=True))
            else:
                known[results] = value
            del value
            for node in dead:
                del known[node]
        return map_arg(self.outputs, look_up)
