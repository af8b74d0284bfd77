"""Watching ATen operators: what each tensor was made from, and the multiply-adds that it took."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from convpool.internals import DispatchMode, function_modes_off, tree_leaves, tree_map_only
from convpool.teach.summarizing import reach

Extents = tuple[int | None, ...]  # a receptive field along every axis of the input


@dataclass
class Origin:
    """What is known of a tensor that depends on the input."""

    marks: list[Tensor]  # two for each axis of the input: see `reach`
    extents: Extents
    unflattened: tuple[int, ...] = ()  # the axes that were merged into its last one


@dataclass
class OperatorWork:
    """What one call has done."""

    multiply_adds: int = 0
    has_window: bool = False
    weights: set[Tensor] = field(default_factory=set)
    output: Tensor | None = None  # the latest that depends on the input


class Flow(DispatchMode):
    """`copies` replace the original's tensors, should the replica reach them through a closure."""

    def __init__(self, inputs: list[Tensor], weights: set[Any], copies: dict[int, Any]) -> None:
        super().__init__()
        self.weights, self.copies, self.work = weights, copies, OperatorWork()
        self.after_operator: Callable[[str], None] = lambda name: None
        self.origins = WeakIdKeyDictionary()
        self.made_of = WeakIdKeyDictionary()  # the weights in a tensor that is made of no input
        self.slid: set[int] = set()  # the input's axes along which some window has slid
        self._start(inputs[0])
        for other in inputs[1:]:
            marks = [reach.uniform(reach.NOTHING, other.dim())] * (2 * self.rank)
            self._record(other, marks)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with function_modes_off():  # our own sums are no part of the model
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda t: self.copies.get(id(t), t), (args, kwargs))
        tensors = tensors_in((args, kwargs))
        given = _by_name(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags and args[0] in self.origins:
            given["self"] = torch.empty_like(args[0], device="meta")  # it keeps the old shape
            self.origins[given["self"]] = self.origins[args[0]]
        if any(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(Tensor, _without_data, (args, kwargs))
        result = op(*args, **kwargs)
        name, outputs = op.overloadpacket.__name__, tensors_in(result)
        self.work.multiply_adds += _multiply_adds(op, args, kwargs, result)
        if outputs and not name.endswith("_like") and not name.startswith("new_"):
            self._follow(op, given, tensors, outputs)
        self.after_operator(name)
        return result

    def _follow(
        self, op: Any, given: dict[str, Any], tensors: list[Tensor], outputs: list[Tensor]
    ) -> None:
        weights = self.weights.intersection(tensors)
        weights.update(*(self.made_of.get(tensor, ()) for tensor in tensors))
        sources = [tensor for tensor in tensors if tensor in self.origins]
        if not sources:
            self.made_of.update(dict.fromkeys(outputs, weights))
            return
        name, x, y = op.overloadpacket.__name__, sources[0], outputs[0]
        self.work.weights |= weights
        self.work.output = y
        if name == "view" and x is self.image and x.dim() == 2 and y.dim() >= 4:
            return self._start(y)  # a row of pixels has become the image that it stood for
        before = self.origins[x]
        if reach.is_window(name):
            self.work.has_window = True
            self.slid |= _varying_axes(before, len(given.get("stride") or "hw"))
        count = len(before.marks)
        marks = [reach.follow(op, given, outputs, partial(self._mark, i)) for i in range(count)]
        for output, its_marks in zip(outputs, zip(*marks, strict=True), strict=True):
            self._record(output, list(its_marks))
        if name in ("view", "_unsafe_view"):
            self.origins[y].extents = before.extents
            self.origins[y].unflattened = _merged_axes(x, y)
        if y.shape[-1:] == x.shape[-1:] and "mm" not in name:
            self.origins[y].unflattened = before.unflattened
        if op._schema.is_mutable and y._base is not None and any(s is not y for s in sources):
            self._write_through(y, y._base)

    def _start(self, image: Tensor) -> None:
        self.image, self.rank = image, image.dim()
        self.origins.clear()
        axes = range(image.dim())
        self._record(
            image, [mark for axis in axes for mark in reach.first_marks(image.shape, axis)]
        )

    def _record(self, tensor: Tensor, marks: list[Tensor]) -> None:
        self.origins[tensor] = Origin(marks, tuple(map(reach.extent, marks[::2], marks[1::2])))

    def _mark(self, index: int, tensor: Tensor) -> Tensor:
        origin = self.origins.get(tensor)
        return origin.marks[index] if origin else reach.uniform(reach.NOTHING, tensor.dim())

    def _write_through(self, view: Tensor, base: Tensor) -> None:
        """After `base[...] = x`. Only writes of whole planes are followed."""
        is_planes = view.dim() > 1 and view.shape[-2:] == base.shape[-2:]
        marks = []
        for index, mark in enumerate(self.origins[view].marks):
            if is_planes and view.stride()[-2:] == base.stride()[-2:]:
                planes = mark.reshape(-1, *mark.shape[-2:]).amax(0)
                marks.append(self._mark(index, base).maximum(planes))
            else:
                marks.append(reach.uniform(reach.UNKNOWN, base.dim()))
        self._record(base, marks)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _without_data(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.to("meta")


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    named = {each.name: each.default_value for each in schema if not each.kwarg_only}
    return named | dict(zip(named, args, strict=False)) | kwargs


def _multiply_adds(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    from torch.utils.flop_counter import flop_registry

    name = op.overloadpacket.__name__
    if name in ("mv", "addmv", "dot"):
        return tensors_in(args)[-2].numel()
    formula = flop_registry.get(op.overloadpacket)
    return formula(*args, **kwargs, out_val=result) // 2 if formula else 0


def _varying_axes(origin: Origin, window_rank: int) -> set[int]:
    marks = enumerate(origin.marks[::2])
    return {axis for axis, mark in marks if mark.shape[-window_rank:].numel() > 1}


def _merged_axes(before: Tensor, after: Tensor) -> tuple[int, ...]:
    tails = (before.shape[start:] for start in range(1, before.dim() - 1))
    return next((tuple(tail) for tail in tails if (tail.numel(),) == after.shape[-1:]), ())
