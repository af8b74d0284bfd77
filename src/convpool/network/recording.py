"""Records the steps of a graph as the kernels of one program."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import Function, fill, identity
from convpool.cpu.tiles.epilogue import Epilogue
from convpool.cpu.tiles.formulas import InRegisters, evaluate
from convpool.cpu.tiles.sharing import MOST_FOR_ONE, everywhere
from convpool.cpu.tiles.sums import total
from convpool.network.fusion import Step, formula
from convpool.network.graph import FLOAT, Node, in_order
from convpool.network.kinds.joining import Join
from convpool.network.kinds.views import Alias
from convpool.network.layer import AXES, Layer
from convpool.network.memory import Memory, Pool
from convpool.network.placement import Place, is_joined_in_place
from convpool.network.regions import Region, Sizes, cut_nodes, find_regions
from convpool.simd import Tile, View, each_alone, recorder, repeat, runs

Views = Callable[[Node], View]


def record(steps: Sequence[Step], memory: Memory, wanted: Collection[Node]) -> list[str]:
    """Returns a line about each step that is worth one."""
    places = memory.places
    steps = [step for step in steps if _has_work(step, places)]
    recording = _Recording(steps, memory, wanted)
    for region in find_regions(steps, places):
        is_tiled = region.extent and (len(region.steps) > 1 or region.is_in_blocks)
        if is_tiled and (tile := region.tile()):
            recording.in_tiles(region, tile)
        else:
            for step in region.steps:
                recording.by_itself(step)
    return list(filter(None, recording.notes))


def _has_work(step: Step, places: Mapping[Node, Place]) -> bool:
    """A view has none, and nor has a `cat` whose parts were all made in their places."""
    head = step.head
    if head and isinstance(head.kind, Alias):
        return places[head].owner is head
    if head and isinstance(head.kind, Join):
        return not is_joined_in_place(head, places)
    return bool(head or step.results)


class _Recording:
    def __init__(self, steps: Sequence[Step], memory: Memory, wanted: Collection[Node]) -> None:
        self.memory, self.notes = memory, list[str]()
        self.users = Counter(owner for step in steps for owner in self._owners(step))
        self.users.update(memory.places[node].owner for node in wanted)

    def _owners(self, step: Step) -> set[Node]:
        return {self.memory.places[node].owner for node in (*step.reads, *step.writes)}

    def by_itself(self, step: Step) -> None:
        """Small steps follow each other on one thread. A large one is shared by all."""
        is_shared = step.head is not None or math.prod(step.shape) > MOST_FOR_ONE
        with ExitStack() as finishing:
            shared = step.sums if is_shared else []
            sums = {node: finishing.enter_context(self._by_worker(node)) for node in shared}
            if step.head and not isinstance(step.head.kind, Alias | Join):
                recorder().barrier()
                finishing.callback(recorder().barrier)
            self.notes.append(self._step(step, self.memory.view, sums))

    @contextmanager
    def _by_worker(self, node: Node) -> Iterator[View]:
        """Each worker has its own part of a sum. They are added in a fixed order afterwards."""
        program, result = recorder(), self.memory.view(node)
        shape = {"q": program.threads, **{axis: result.shape[axis] for axis in result.order}}
        parts = program.allocate(node.dtype, shape, shared=True)
        fill(parts)
        yield parts.at(q=program.worker)
        total(result, parts)

    def in_tiles(self, region: Region, size: Sizes) -> None:
        inside = Counter(owner for step in region.steps for owner in self._owners(step))
        private = {
            o for o, is_whole in region.written.items() if is_whole and inside[o] == self.users[o]
        }
        cuts = {AXES[axis]: runs(region.extent[axis], size[axis]) for axis in size}
        with ExitStack() as finishing:
            across = [n for s in region.steps for n in s.sums if not region.written[n]]
            sums = {node: finishing.enter_context(self._by_worker(node)) for node in across}
            for owner in inside.keys() - private:
                self.memory.view(owner)  # memory that is allocated inside a tile is private
            for tile in each_alone(cuts):
                pool, left, notes = Pool(self.memory, size), inside.copy(), []
                for step in region.steps:
                    views = {
                        n: self._tile_of(
                            n, step, tile, pool if self.memory.places[n].owner in private else None
                        )
                        for n in self._touched(step)
                    }
                    parts = {n: sums[n][_cut(n, step, tile)] for n in step.sums if n in sums}
                    with repeat([1]):  # its scratch is free again afterwards
                        notes.append(self._step(step, views.__getitem__, parts))
                    left.subtract(self._owners(step))
                    pool.release(owner for owner in self._owners(step) if not left[owner])
        tiles = " of ".join(
            f"{size[a]} {name}" for a, name in ((2, "rows"), (0, "images")) if a in size
        )
        self.notes += [note and f"{note}; {tiles} at a time" for note in notes]

    def _touched(self, step: Step) -> list[Node]:
        return [
            n for n in (*step.reads, *step.writes) if n is not step.head or self._host(step) is n
        ]

    def _tile_of(self, node: Node, step: Step, tile: Tile, pool: Pool | None) -> View:
        cut = _cut(node, step, tile)
        return (
            pool.view(node).crop({a: span.size for a, span in cut.items()})
            if pool
            else self.memory.view(node)[cut]
        )

    def _host(self, step: Step) -> Node | None:
        """Where a layer writes: if only its epilogue reads that, where the epilogue will."""
        head = step.head
        if head is None or self.users[self.memory.places[head].owner] > 1:
            return head
        return next((node for node in step.stored if node.dtype == FLOAT), head)

    def _step(self, step: Step, view: Views, sums: Mapping[Node, View]) -> str:
        head, host = step.head, self._host(step)
        if head is None or host is None:
            epilogue = _epilogue(list(step.inputs), step.results, view, sums)
            assert epilogue.then
            everywhere(epilogue.then, *epilogue.views)
            return ""
        operands = [view(node) for node in head.operands]
        if not isinstance(head.kind, Layer):
            everywhere(copy, self.memory.unmerged(head, view(head)), operands[0])
            return "copy, to merge axes"

        def hosted(node: Node) -> View:
            return view(host if node is head else node)

        first: Function = identity
        inputs, results = list(step.inputs), step.results
        if host is not head and _follows_alone(step, host):
            code, numbers = formula([head], [host], [])
            first = InRegisters(code, tuple(map(repr, numbers)))
            inputs = [host if node is head else node for node in inputs]
            results = [node for node in results if node is not host]
        epilogue = _epilogue(inputs, results, hosted, sums) if results else Epilogue()
        targets = [view(node) for node in (host, *step.byproducts)]
        return head.kind.record(targets, operands, Epilogue(first, epilogue.then, epilogue.views))


def _cut(node: Node, step: Step, tile: Tile) -> Tile:
    return {a: span for a, span in tile.items() if node in (cut_nodes(step, int(a)) or ())}


def _follows_alone(step: Step, result: Node) -> bool:
    """Whether the result depends on the layer alone, and all the others on the result."""
    others = [node for node in step.results if node is not result]
    needed = set(in_order([result], step.inputs)).intersection(step.inputs)
    return needed == {step.head} and step.head not in in_order(others, {result, *step.inputs})


def _epilogue(
    inputs: Sequence[Node], results: Sequence[Node], view: Views, shared: Mapping[Node, View]
) -> Epilogue:
    """Some expressions, as something to do on tiles."""
    step = Step(None, (), list(results))
    code, numbers = formula(inputs, step.stored, step.sums)
    for node in step.sums:
        if node not in shared:
            fill(view(node))
    guide = max([*step.stored, *inputs], key=lambda node: node.size)
    nodes = [guide, *step.stored, *step.sums, *inputs]
    views = [_broadcasting(node, shared.get(node) or view(node)) for node in nodes]
    return Epilogue(then=functools.partial(evaluate, code, numbers), views=tuple(views))


def _broadcasting(node: Node, view: View) -> View:
    return view.at(**{AXES[axis]: 0 for axis, size in enumerate(node.shape) if size == 1})
