"""A step is one pass over memory: a layer, some expressions, or a layer and its epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.epilogue import Epilogue
from convpool.cpu.tiles.formulas import Formula, InRegisters, evaluate
from convpool.cpu.tiles.sharing import everywhere
from convpool.network.expressions import Map, Summation
from convpool.network.graph import FLOAT, Dims, Node, in_order
from convpool.network.kinds.leaves import Number
from convpool.network.layer import AXES, Layer
from convpool.simd import View

Views = Mapping[Node, View]


@dataclass(eq=False)
class Step:
    head: Node | None  # a node that is no expression
    shape: Dims  # of the positions that the expressions visit
    results: list[Node] = field(default_factory=list)  # of the expressions
    inputs: dict[Node, None] = field(default_factory=dict)  # what those read, in order
    byproducts: list[Node] = field(default_factory=list)
    head_is_read: bool = True  # by anything but the step's own expressions

    @property
    def layer(self) -> Layer | None:
        return self.head.kind if self.head and isinstance(self.head.kind, Layer) else None

    @property
    def sums(self) -> list[Node]:
        return [node for node in self.results if isinstance(node.kind, Summation)]

    @property
    def stored(self) -> list[Node]:
        return [node for node in self.results if isinstance(node.kind, Map)]

    @property
    def host(self) -> Node | None:
        """Where the head is written. If it can be, that is where its epilogue overwrites it."""
        hosts = (node for node in self.stored if node.dtype == FLOAT and not self.head_is_read)
        return self.head and next(hosts, self.head)

    @property
    def writes(self) -> list[Node]:
        return [
            *([self.head] if self.head and self.head is self.host else []),
            *self.byproducts,
            *self.results,
        ]

    @property
    def reads(self) -> list[Node]:
        operands = self.head.operands if self.head else ()
        return [*operands, *(node for node in self.inputs if node is not self.head)]

    def record(self, views: Views, sums: Views, layer: Layer | None = None) -> str:
        """`sums` are to be added to, and any others start from zero. Says which kernel runs."""
        for node in self.sums:
            if node not in sums:
                fill(views[node])
        views, layer = {**views, **sums}, layer or self.layer
        if self.head is None or self.host is None or layer is None:
            then, operands = _evaluation(list(self.inputs), self.results, views)
            everywhere(then, *operands)
            return ""
        targets = [views[node] for node in (self.host, *self.byproducts)]
        epilogue = self._epilogue(self.head, self.host, {**views, self.head: targets[0]})
        return layer.record(targets, [views[node] for node in self.head.operands], epilogue)

    def _epilogue(self, head: Node, host: Node, views: Views) -> Epilogue:
        inputs, results, first = list(self.inputs), self.results, Epilogue().in_registers
        others = [node for node in results if node is not host]
        # What depends on the layer alone is done in registers, if the rest can go on from there.
        is_unary = set(in_order([host], inputs)).intersection(inputs) == {head}
        if host is not head and is_unary and head not in in_order(others, {host, *inputs}):
            code, numbers = _formula([head], [host])
            first = InRegisters(code, tuple(map(repr, numbers)))
            inputs, results = [host if node is head else node for node in inputs], others
        return Epilogue(first, *_evaluation(inputs, results, views)) if results else Epilogue(first)


def _evaluation(
    inputs: Sequence[Node], results: Sequence[Node], views: Views
) -> tuple[Callable[..., None], tuple[View, ...]]:
    """A function that records these expressions on a tile of some views, and those views."""
    results = sorted(results, key=lambda node: isinstance(node.kind, Summation))
    guide = max([*results, *inputs], key=lambda node: node.size)
    operands = tuple(
        views[node].at(**{AXES[axis]: 0 for axis, size in enumerate(node.shape) if size == 1})
        for node in (guide, *results, *inputs)
    )
    return functools.partial(evaluate, *_formula(inputs, results)), operands


def _formula(inputs: Sequence[Node], results: Sequence[Node]) -> tuple[Formula, list[float]]:
    """The code that leads from `inputs` to `results`, and the numbers that it takes."""
    stored = [node for node in results if isinstance(node.kind, Map)]
    terms = [node.operands[0] for node in results if node not in stored]
    inner = [node for node in in_order([*stored, *terms], inputs) if node not in inputs]
    numbers = {node: node.kind for node in inner if isinstance(node.kind, Number)}
    lines = {node: node.kind for node in inner if isinstance(node.kind, Map)}
    index = {node: place for place, node in enumerate([*inputs, *numbers, *lines])}
    code = Formula(
        tuple(number.type for number in numbers.values()),
        tuple((kind.on_vectors, tuple(index[x] for x in y.operands)) for y, kind in lines.items()),
        tuple(index[node] for node in stored),
        tuple((index[term], term.dtype) for term in terms),
    )
    return code, [number.value for number in numbers.values()]
