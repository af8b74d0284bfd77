"""The one importer: from the calls in PyTorch's graph to the nodes of a network.

Each call is run on meta tensors, to see which ATen operators it comes to. So `x.relu()`, `F.relu`
and `nn.ReLU` need no spellings of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from convpool import internals
from convpool.capture.aliasing import Cell, Meaning, ViewCall
from convpool.capture.strides import result_like
from convpool.network.graph import SPELLINGS, Node, Unsupported, Updating, aten, require
from convpool.network.kinds.leaves import Constant, Input, number
from convpool.network.kinds.views import expand

FLOAT32_ONLY = "programs take only float32 on the CPU"
MOST_AXES = 8

# The operators that make a tensor from nothing, each with the blank one and the filling that it is.
_FACTORIES = {
    **{blank: (blank, None) for blank in (aten.empty, aten.empty_like, aten.new_empty)},
    aten.rand: (aten.empty, aten.uniform_),
    aten.randn: (aten.empty, aten.normal_),
    aten.rand_like: (aten.empty_like, aten.uniform_),
    aten.randn_like: (aten.empty_like, aten.normal_),
    aten.zeros_like: (aten.empty_like, 0),
    aten.ones_like: (aten.empty_like, 1),
    aten.new_zeros: (aten.new_empty, 0),
    aten.new_ones: (aten.new_empty, 1),
}
_RANDOM_FILLINGS = aten.bernoulli_, aten.uniform_, aten.normal_
_HERE = torch.device("cpu"), torch.device("meta")


class Draw(NamedTuple):
    """Random numbers that PyTorch draws for a program, just as it would have without one."""

    like: Tensor
    fill: Callable[..., Tensor]
    settings: tuple[float, ...]

    def __call__(self) -> Tensor:
        return self.fill(torch.empty_like(self.like, device="cpu"), *self.settings)


class NoSpelling(Unsupported):
    def __init__(self, operator: Any) -> None:
        name = operator.overloadpacket.__name__.strip("_")
        super().__init__(f"it needs {name}, which programs do not have")
        self.operators = [operator]  # and then the composite ones that it is a part of


@dataclass(eq=False)
class Importer:
    inputs: list[Node] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)  # which fill the last of the inputs
    updates: dict[Node, Node] = field(default_factory=dict)  # of running statistics
    calls: int = 0
    _meanings: dict[int, tuple[Tensor, Meaning]] = field(default_factory=dict)
    _storages_read: set[Hashable] = field(default_factory=set)
    _storages_updated: set[Hashable] = field(default_factory=set)

    def take(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        constant: Tensor | None = None,
        storage: Hashable = None,
    ) -> Tensor:
        """A meta tensor that stands for an input or a constant."""
        with torch.inference_mode():
            tensor = torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")
        kind: Input | Constant
        if constant is None:
            kind = Input(len(self.inputs), tuple(shape), tuple(strides))
            self.inputs.append(kind())
        else:
            kind = Constant(constant)
        cell = Cell(tensor, kind(), outside=kind, storage=storage or kind)
        return self._note(tensor, Meaning(cell))

    def meaning(self, tensor: Tensor) -> Meaning:
        require(id(tensor) in self._meanings, "it makes a tensor that programs cannot follow")
        return self._meanings[id(tensor)][1]

    def is_updated(self, storage: Hashable) -> bool:
        return storage in self._storages_updated

    def call(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """The result, in meta tensors. If this raises, the call may have been taken in part."""
        self.calls += 1
        # In inference mode, composite operators such as `linear` are seen whole.
        with torch.inference_mode():
            if function in SPELLINGS and not hasattr(function, "overloads"):
                return self._compute(function, arguments, keywords)
            with internals.Interception(self._operate):
                return function(*arguments, **keywords)

    def _operate(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        name = operator.overloadpacket
        require("out" not in keywords, "it is given a tensor to write to")
        if name in _FACTORIES:
            return self._make(*_FACTORIES[name], arguments, keywords)
        if name in _RANDOM_FILLINGS:
            return self._draw(name, *arguments, **keywords)
        if name in (aten.to, aten.type_as) and _is_idle_conversion(arguments, keywords):
            return arguments[0]
        if name in SPELLINGS:
            return (self._view if operator.is_view else self._compute)(
                operator, arguments, keywords
            )
        if (copying := _out_of_place(name)) in SPELLINGS:
            require(torch.Tag.inplace_view not in operator.tags, "it changes a view in place")
            self.meaning(arguments[0]).write(self._read(copying, arguments, keywords), self.calls)
            return arguments[0]
        return self._take_apart(operator, arguments, keywords)

    def _take_apart(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        composite = internals.composite_kernel(operator)
        if composite is None:
            raise NoSpelling(operator)
        try:
            with internals.Interception(self._operate):
                return composite(*arguments, **keywords)
        except NoSpelling as missing:
            missing.operators.append(operator)
            raise

    def _note(self, tensor: Tensor, meaning: Meaning) -> Tensor:
        require(tensor.dtype == torch.float32, FLOAT32_ONLY)
        require(tensor.numel(), "a tensor has no elements")
        require(tensor.dim() <= MOST_AXES, f"a tensor has more than {MOST_AXES} dimensions")
        self._meanings[id(tensor)] = tensor, meaning  # kept alive, its id stays its own
        return tensor

    def _read(self, name: Any, arguments: Any, keywords: Any) -> Any:
        """What the operator's spelling makes of the nodes that its operands stand for."""
        operands: list[tuple[Meaning, Node]] = []

        def as_node(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if id(x) not in self._meanings and x.is_cpu and x.dim() == 0:
                return x.item()  # a Python number that PyTorch has wrapped
            meaning = self.meaning(x)
            operands.append((meaning, node := meaning.read()))
            return node

        require(keywords.get("dtype") in (None, torch.float32), FLOAT32_ONLY)
        named = {key: value for key, value in keywords.items() if key != "dtype"}
        arguments, named = map_aggregate((arguments, named), as_node)
        result = SPELLINGS[name](*arguments, **named)
        result, updates = result if isinstance(result, Updating) else (result, {})
        for meaning, node in operands:
            self._use(meaning, updates.get(node))
        return result

    def _use(self, meaning: Meaning, update: Node | None) -> None:
        """A program updates its inputs at any moment, so nothing else in it may read them."""
        cell, clash = meaning.cell, "running statistics are used twice"
        require(not self.is_updated(cell.storage), clash)
        if update is not None:
            require(cell.storage not in self._storages_read, clash)
            is_plain = not meaning.views and cell.tensor.is_contiguous()
            if not (is_plain and isinstance(cell.outside, Input)):
                raise Unsupported("its running statistics are not plain buffers")
            self.updates[cell.outside()] = update
            self._storages_updated.add(cell.storage)
        self._storages_read.add(cell.storage)

    def _compute(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        def tensor_for(node: Node) -> Tensor:
            tensor = result_like(node.shape, operator, arguments, keywords)
            return self._note(tensor, Meaning(Cell(tensor, node, self.calls)))

        result = self._read(getattr(operator, "overloadpacket", operator), arguments, keywords)
        return tuple(map(tensor_for, result)) if isinstance(result, list) else tensor_for(result)

    def _view(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        cell, views = self.meaning(arguments[0])
        result = operator(*arguments, **keywords)
        if operator.overloadpacket is aten.detach and cell.node is None:  # as `empty` ends with
            return self._note(result, Meaning(cell, views))
        parts: Any = enumerate(result) if isinstance(result, list) else [(None, result)]
        for position, tensor in parts:
            view = ViewCall(operator, arguments[1:], keywords, position)
            self._note(tensor, Meaning(cell, (*views, view)))
        return result

    def _make(self, blank: Any, filling: Any, arguments: Any, keywords: Any) -> Tensor:
        require((keywords.get("device") or _HERE[0]) in _HERE, FLOAT32_ONLY)
        require("generator" not in keywords, "it has a generator of its own")
        tensor = blank(*arguments, **{**keywords, "device": torch.device("meta")})
        meaning = Meaning(Cell(tensor, None, self.calls))
        self._note(tensor, meaning)
        if isinstance(filling, int):
            meaning.write(expand(number(filling), tensor.shape), self.calls)
        elif filling:
            self._draw(filling, tensor)
        return tensor

    def _draw(self, fill: Any, tensor: Tensor, *settings: Any, generator: Any = None) -> Tensor:
        require(generator is None, "it has a generator of its own")
        require(not any(isinstance(x, Tensor) for x in settings), "its odds are a tensor")
        target = self.meaning(tensor)
        require(target.cell.node is None, "it overwrites a result with random numbers")
        target.write(self.meaning(self.take(tensor.shape, tensor.stride())).read(), self.calls)
        self.draws.append(Draw(tensor, getattr(Tensor, fill.__name__), settings))
        return tensor


def _out_of_place(name: Any) -> Any:
    """`relu` for `relu_`."""
    return getattr(aten, name.__name__[:-1], None) if name.__name__.endswith("_") else None


def _is_idle_conversion(arguments: Any, keywords: Any) -> bool:
    """Whether `to` asks for no more than float32 on the CPU."""
    harmless = torch.float32, torch.strided, *_HERE, False, None
    return all(isinstance(x, Tensor) or x in harmless for x in (*arguments[1:], *keywords.values()))
