"""The one importer: from the calls in PyTorch's graph to the nodes of a network.

Each call is run on meta tensors, to see which ATen operators it comes to. So `x.relu()`, `F.relu`
and `nn.ReLU` need no spellings of their own.

Tensors can be overwritten and nodes cannot. So a tensor stands for a `Cell`, whose node an in-place
operator replaces, and a view for a way to derive a node from its base's, whatever that is by then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

import convpool.network  # noqa: F401  (its kinds declare the spellings)
from convpool.internals import DispatchMode
from convpool.network.graph import SPELLINGS, Node, Unsupported, Updating, aten, require
from convpool.network.kinds.leaves import Constant, Input
from convpool.network.placement import dense_layout
from convpool.ops.passes import is_channels_last

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_BLANKS = aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided
_ALWAYS_CONTIGUOUS = aten.linear, aten.layer_norm, aten.conv1d, aten.softmax, aten.instance_norm


@dataclass(eq=False)
class Cell:
    """The memory of a tensor that is no view."""

    tensor: Tensor
    node: Node | None  # None until something is written
    outside: Any = None  # if it is the caller's: which input, or which constant
    is_read: bool = False
    is_updated: bool = False  # running statistics, which a program overwrites
    writer: int = -1  # the number of the last call that wrote it


class ViewCall(NamedTuple):
    """An operator that makes a view, with its arguments but the first."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    index: int | None  # which of its results, if it has several

    def on(self, function: Callable[..., Any], x: Any) -> Any:
        result = function(x, *self.arguments, **self.keywords)
        return result if self.index is None else result[self.index]


class Meaning(NamedTuple):
    cell: Cell
    views: tuple[ViewCall, ...] = ()

    @property
    def node(self) -> Node:
        node = self.cell.node
        require(node, "it reads a tensor that is empty")
        for view in self.views:
            node = view.on(SPELLINGS[view.operator.overloadpacket], node)
        assert node
        return node


class Draw(NamedTuple):
    """Random numbers that PyTorch draws for a program, just as it would have without one."""

    node: Node
    like: Tensor
    probability: float

    def __call__(self) -> Tensor:
        return torch.empty_like(self.like, device="cpu").bernoulli_(self.probability)


class NoSpelling(Unsupported):
    def __init__(self, operator: Any) -> None:
        super().__init__(f"programs have no {operator.overloadpacket.__name__}")
        self.operator = operator


@dataclass(eq=False)
class Importer:
    meanings: dict[int, tuple[Tensor, Meaning]] = field(default_factory=dict)
    inputs: list[Node] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    updates: dict[Node, Node] = field(default_factory=dict)
    calls: int = 0

    def take(
        self, shape: Sequence[int], strides: Sequence[int], constant: Tensor | None = None
    ) -> Tensor:
        """A meta tensor that stands for an input or a constant."""
        require(all(shape), "a tensor is empty")
        with torch.inference_mode():
            tensor = torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")
        if constant is None:
            self.inputs.append(Input(len(self.inputs), tuple(shape), tuple(strides))())
        node = self.inputs[-1] if constant is None else Constant(constant)()
        return self._note(tensor, Meaning(Cell(tensor, node, outside=node.kind)))

    def meaning(self, tensor: Tensor) -> Meaning:
        require(id(tensor) in self.meanings, "it makes a tensor of its own")
        return self.meanings[id(tensor)][1]

    def call(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """The result, in meta tensors. If this raises, the importer is of no more use."""
        self.calls += 1
        # In inference mode, composite operators such as `linear` are seen whole.
        with torch.inference_mode():
            if function in SPELLINGS:
                return self._compute(function, arguments, keywords)
            with _Watcher(self):
                return function(*arguments, **keywords)

    def operate(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        packet = operator.overloadpacket
        name = packet.__name__
        if packet in _BLANKS:
            return self._blank(operator, arguments, keywords)
        if packet is aten.bernoulli_:
            return self._draw(*arguments, **keywords)
        if packet in (aten.to, aten.type_as) and _is_idle_conversion(arguments, keywords):
            return arguments[0]
        if name.endswith("_") and getattr(aten, name[:-1], None) in SPELLINGS:
            require(torch.Tag.inplace_view not in operator.tags, "it reshapes in place")
            return self._overwrite(
                arguments[0], self._read(getattr(aten, name[:-1]), arguments, keywords)
            )
        if packet not in SPELLINGS:
            if not operator.has_kernel_for_dispatch_key(_COMPOSITE):
                raise NoSpelling(operator)
            with _Watcher(self):  # not `decompose`, which prefers PyTorch's rewrites in Python
                return operator._op_dk(_COMPOSITE, *arguments, **keywords)
        if operator.is_view:
            return self._view(operator, arguments, keywords)
        return self._compute(packet, arguments, keywords)

    def _note(self, tensor: Tensor, meaning: Meaning) -> Tensor:
        self.meanings[id(tensor)] = tensor, meaning  # kept alive, its id stays its own
        return tensor

    def _read(self, spelling: Any, arguments: Any, keywords: Any) -> Node | list[Node]:
        meanings: list[Meaning] = []

        def as_node(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if id(x) not in self.meanings and x.is_cpu and x.dim() == 0:
                return x.item()  # a Python number that PyTorch has wrapped
            meanings.append(self.meaning(x))
            return meanings[-1].node

        require(keywords.get("dtype") in (None, torch.float32), "it changes the type")
        named = {key: value for key, value in keywords.items() if key != "dtype"}
        arguments, named = map_aggregate((arguments, named), as_node)
        result = SPELLINGS[spelling](*arguments, **named)
        updates = result.updates if isinstance(result, Updating) else {}
        for meaning, node in [(meaning, meaning.node) for meaning in meanings]:
            if node in updates:
                self._update(meaning, updates[node])
            else:
                require(not meaning.cell.is_updated, "it reads statistics that have just changed")
                meaning.cell.is_read = True
        return result.result if isinstance(result, Updating) else result

    def _update(self, meaning: Meaning, node: Node) -> None:
        cell = meaning.cell
        is_plain = not meaning.views and not cell.is_read and cell.tensor.is_contiguous()
        require(
            is_plain and isinstance(cell.outside, Input),
            "its running statistics are used elsewhere",
        )
        self.updates[cell.outside()] = cell.node = node
        cell.is_updated = True

    def _compute(self, spelling: Any, arguments: Any, keywords: Any) -> Any:
        result = self._read(spelling, arguments, keywords)
        tensors = tensors_in((arguments, keywords))
        made = []
        for node in result if isinstance(result, list) else [result]:
            tensor = _as_pytorch_would(node.shape, spelling, tensors, keywords.get("memory_format"))
            made.append(self._note(tensor, Meaning(Cell(tensor, node, writer=self.calls))))
        return tuple(made) if isinstance(result, list) else made[0]

    def _view(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        cell, views = self.meaning(arguments[0])
        result = operator(*arguments, **keywords)
        if operator.overloadpacket is aten.detach and cell.node is None:  # as `empty` ends with
            return self._note(result, Meaning(cell))
        for index, tensor in enumerate(result) if isinstance(result, list) else [(None, result)]:
            require(tensor.dtype == torch.float32 and tensor.numel(), "it is empty, or not float32")
            self._note(
                tensor, Meaning(cell, (*views, ViewCall(operator, arguments[1:], keywords, index)))
            )
        return result

    def _overwrite(self, tensor: Tensor, node: Any) -> Tensor:
        cell, views = self.meaning(tensor)
        require(not cell.outside, "it overwrites a tensor from outside the program")
        require(not views, "it writes through a view")
        cell.node, cell.writer = node, self.calls
        return tensor

    def _blank(self, operator: Any, arguments: Any, keywords: Any) -> Tensor:
        require(
            torch.device(keywords.get("device") or "cpu").type in ("cpu", "meta"),
            "it is not on the CPU",
        )
        tensor = operator(*arguments, **{**keywords, "device": torch.device("meta")})
        require(tensor.dtype == torch.float32 and tensor.numel(), "it is empty, or not float32")
        return self._note(tensor, Meaning(Cell(tensor, None, writer=self.calls)))

    def _draw(self, tensor: Tensor, p: Any = 0.5, generator: Any = None) -> Tensor:
        require(
            generator is None and not isinstance(p, Tensor), "it has a generator or odds of its own"
        )
        node = self.meaning(self.take(tensor.shape, tensor.stride())).node
        self.draws.append(Draw(node, tensor, p))
        return self._overwrite(tensor, node)


class _Watcher(DispatchMode):
    def __init__(self, importer: Importer) -> None:
        super().__init__()
        self.importer = importer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import Dynamo just to keep it out of here

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.importer.operate(operator, args, kwargs or {})


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return [x for x in found if isinstance(x, Tensor)]


def _is_idle_conversion(arguments: Any, keywords: Any) -> bool:
    """Whether `to` asks for no more than float32 on the CPU."""
    harmless = (
        torch.float32,
        torch.strided,
        torch.device("cpu"),
        torch.device("meta"),
        False,
        None,
    )
    given = [*arguments[1:], *keywords.values()]
    return all(isinstance(x, Tensor) or x in harmless for x in given)


def _as_pytorch_would(
    shape: Sequence[int], spelling: Any, tensors: list[Tensor], wish: Any
) -> Tensor:
    """A meta tensor with the strides that the caller's code may count on."""
    if wish not in (None, torch.preserve_format):
        return torch.empty(shape, dtype=torch.float32, device="meta", memory_format=wish)
    name = getattr(spelling, "__name__", "")
    alike = [x for x in tensors if x.dim() == len(shape)]
    order = tuple(range(len(shape)))
    if "conv" in name and any(map(is_channels_last, alike[:2])):
        order = 0, 2, 3, 1
    elif alike and "conv" not in name and spelling not in _ALWAYS_CONTIGUOUS:
        lead = max(alike, key=Tensor.numel)
        is_elementwise = tuple(lead.shape) == tuple(shape) and 0 not in lead.stride()
        if is_elementwise:
            return torch.empty_like(lead)
        order = (0, 2, 3, 1) if is_channels_last(lead) else order
    return dense_layout(tuple(shape), order)
