"""A stretch of PyTorch's graph as something to call, with a plan for each set of shapes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from convpool.capture.aliasing import Cell, Meaning, ViewCall
from convpool.capture.importer import FLOAT32_ONLY, Importer
from convpool.capture.partition import Stretch, example
from convpool.capture.script import Script
from convpool.internals import is_watched
from convpool.network.graph import Unsupported, require
from convpool.network.kinds.leaves import Constant
from convpool.network.launch import Memos, Runnable
from convpool.network.plan import Network
from convpool.network.simplifying import Constants
from convpool.ops.launch import layouts_of

# A plan for a ResNet-50 takes about a megabyte, so this holds hundreds of sizes of it.
MOST_PLAN_BYTES = 512 << 20
LEAST_PLAN_BYTES = 16 << 10  # what Python's objects take

UNSUITED = "autocast or a mode is on, or a tensor is empty, of a subclass or not on the CPU"


class Store:
    """What the programs of one model share: their plans, and all that is made from constants."""

    def __init__(self) -> None:
        self.constants, self.memos = Constants(), Memos()
        self.prepared: dict[Hashable, Any] = {}
        self._plans: OrderedDict[Hashable, Planned | str] = OrderedDict()
        self._bytes, self._lock = 0, threading.RLock()

    def plan(self, key: Hashable, make: Callable[[], Planned | str]) -> Planned | str:
        try:
            self._plans.move_to_end(key)
            return self._plans[key]
        except KeyError:
            pass
        with self._lock:
            if key not in self._plans:
                self._plans[key] = made = make()
                self._bytes += _size(made)
            found = self._plans[key]
            while self._bytes > MOST_PLAN_BYTES and len(self._plans) > 1:
                self._bytes -= _size(self._plans.popitem(last=False)[1])
            return found


def _size(plan: Planned | str) -> int:
    return LEAST_PLAN_BYTES + (0 if isinstance(plan, str) else plan.nbytes)


class FusedSegment:
    """Call it with the values of `inputs`, to get those of `outputs`."""

    def __init__(
        self, stretch: Stretch, constants: Mapping[fx.Node, Tensor], store: Store, unfused: Script
    ) -> None:
        """`unfused` does the same, call by call, from all that the stretch reads."""
        self.calls, self.outputs = list(stretch.calls), stretch.escaping()
        self.constants = {node: constants[node] for node in unfused.inputs if node in constants}
        reads = [node for node in unfused.inputs if node not in constants]
        self.tensors = [node for node in reads if isinstance(example(node), Tensor)]
        self.inputs = [*self.tensors, *(node for node in reads if node not in self.tensors)]
        self.store, self.unfused, self._name = store, unfused, object()
        self.latest: Planned | str = "it has not been called"  # a plan, or why there is none

    def __call__(self, *values: Any) -> Sequence[Any]:
        tensors, sizes = values[: len(self.tensors)], values[len(self.tensors) :]
        layouts = None if is_watched() or torch.is_autocast_enabled("cpu") else layouts_of(tensors)
        if layouts is None:
            plan: Planned | str = UNSUITED
        else:
            learns = tuple([x.requires_grad for x in tensors]) if torch.is_grad_enabled() else ()
            # The planners read the thread count, so it is in the key.
            key = self._name, layouts, sizes, learns, torch.get_num_threads()
            plan = self.store.plan(key, lambda: self._plan(tensors, sizes, learns))
        self.latest = plan
        if isinstance(plan, Planned):
            return plan(tensors)
        given = dict(zip(self.inputs, values, strict=True)) | self.constants
        return self.unfused(*(given[node] for node in self.unfused.inputs))

    def _plan(
        self, tensors: Sequence[Tensor], sizes: Sequence[Any], learns: Sequence[bool]
    ) -> Planned | str:
        stretch = Stretch()
        try:
            for node, x in (*zip(self.tensors, tensors, strict=True), *self.constants.items()):
                require(x.dtype == torch.float32 and x.is_cpu, FLOAT32_ONLY)
                constant = self.constants.get(node)
                stretch.values[node] = stretch.importer.take(x.shape, x.stride(), constant)
            stretch.values |= zip(self.inputs[len(tensors) :], sizes, strict=True)
            for node in self.calls:
                stretch.add(node)
            require(
                all(cell.node for cell in stretch.cells(self.outputs)),
                "nothing has filled one of its results",
            )
        except Unsupported as error:  # PyTorch will run the calls, or raise its own error
            return str(error)
        return Planned(stretch, self.outputs, learns, self.store, folds=bool(self.constants))


class Planned:
    """A segment's program for one set of shapes, and the way from its results to the graph's."""

    def __init__(
        self,
        stretch: Stretch,
        outputs: Sequence[fx.Node],
        learns: Sequence[bool],
        store: Store,
        folds: bool,
    ) -> None:
        importer, cells = stretch.importer, stretch.cells(outputs)
        results = [cell.node for cell in cells if cell.node]
        layouts = [cell.tensor for cell in cells]
        folded = store.constants.fold(results) if folds else results
        network = Network(importer.inputs, folded, layouts, importer.updates)
        learning = [node for node, learn in zip(importer.inputs, learns, strict=False) if learn]
        self.runnable = Runnable(network, learning, store.prepared, store.memos)
        self.nbytes = self.runnable.nbytes
        self.nbytes += store.constants.bytes_not_shared(results, folded) if folds else 0
        self.draws = importer.draws
        values = [stretch.values[node] for node in outputs]
        self.results = map_aggregate(values, lambda x: _recipe(x, importer, cells))
        # Nearly always, the program's results are the graph's just as they are.
        meanings = [importer.meaning(x) for x in values if isinstance(x, Tensor)]
        self.is_direct = len(values) == len(cells) and meanings == list(map(Meaning, cells))

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        results = self.runnable([*tensors, *[draw() for draw in self.draws]])
        if self.is_direct:
            return results
        known = [*results, *tensors]
        found: Any = map_aggregate(
            self.results, lambda x: x.find(known) if isinstance(x, ViewRecipe) else x
        )
        return found


@dataclass(frozen=True, eq=False)
class ViewRecipe:
    """Views are made again on the real tensor, so that they share its memory as they should."""

    base: int | Tensor  # a constant, or a place among the program's results and then its inputs
    views: tuple[ViewCall, ...]

    def find(self, known: Sequence[Tensor]) -> Tensor:
        tensor = known[self.base] if isinstance(self.base, int) else self.base
        for view in self.views:
            tensor = view.on(view.operator, tensor)
        return tensor


def _recipe(value: Any, importer: Importer, cells: list[Cell]) -> Any:
    if not isinstance(value, Tensor):
        return value
    cell, views = importer.meaning(value)
    if cell in cells:
        return ViewRecipe(cells.index(cell), views)
    if isinstance(cell.outside, Constant):
        return ViewRecipe(cell.outside.tensor, views)
    assert cell.outside
    return ViewRecipe(len(cells) + cell.outside.position, views)
