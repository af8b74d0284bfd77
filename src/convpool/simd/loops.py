"""Loops in a recorded program. The Python body runs once, with positions that stand for all."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from convpool.simd.arrays import Array
from convpool.simd.control import Variable, loop
from convpool.simd.kernels import Kernel, common_shape, kernel
from convpool.simd.recorder import recorder
from convpool.simd.values import Value, select
from convpool.simd.views import Counter, Moving, Position, Span, Tile, View


class Run(NamedTuple):
    """`repeats` spans of one `size`, end to end. One recording serves them all."""

    start: int
    size: int
    repeats: int = 1


def runs(total: int, size: int, start: int = 0) -> list[Run]:
    """Cut `total` positions into spans of `size`, and a shorter one if some are left."""
    repeats, rest = divmod(total, size)
    both = Run(start, size, repeats), Run(start + repeats * size, rest)
    return [run for run in both if run.size and run.repeats]


def tiles(cuts: Mapping[str, Sequence[Run]], parallel: bool = False) -> Iterator[Tile]:
    """Loop over every combination of spans; if `parallel`, the workers share them out."""
    for combination in itertools.product(*cuts.values()):
        with repeat([run.repeats for run in combination], parallel) as turns:
            spans = zip(cuts, combination, turns, strict=True)
            yield {axis: Span(turn * run.size + run.start, run.size) for axis, run, turn in spans}


@contextmanager
def repeat(counts: Sequence[int], parallel: bool = False) -> Iterator[list[Position]]:
    """Nested loops, the first outermost. Gives the position in each."""
    program = recorder()
    parallel = parallel and not program.track.alone
    moving = [count for count in counts if count > 1]
    turns = math.prod(moving)
    if turns == 1 and not parallel:
        with program.block(skip=None):
            yield [0] * len(counts)
        return
    shares = _deal(turns) if parallel else [range(turns)]
    firsts = np.array([[len(share), *_unravel(share.start, moving)] for share in shares])
    first = program.table("wi", firsts).at(w=program.worker if parallel else 0)
    limits = program.table("i", np.array([0, *moving]))

    slot = program.track.counters_used
    if slot + 1 + len(moving) > program.counters.buffer.length:
        raise OverflowError(
            f"loops nested this deep need {slot + 1 + len(moving)} counters, "
            f"and a program has {program.counters.buffer.length}"
        )
    state = program.counters.part("i", slot, 1 + len(moving))  # turns left, then the counters
    counters = (Moving(0, ((Counter(slot + 1 + i, n), 1),)) for i, n in enumerate(moving))
    again = _advance.step(state, limits) if turns > 1 else None
    with program.block(_begin.step(state, first), again):
        program.track.counters_used += 1 + len(moving)
        yield [next(counters) if count > 1 else 0 for count in counts]


def each_alone(cuts: Mapping[str, Sequence[Run]]) -> Iterator[Tile]:
    """Parallel `tiles` around code that has parallel loops and stages of its own."""
    program = recorder()
    with program.apart():
        for tile in tiles(cuts, parallel=True):
            program.track.alone = True
            yield tile
            program.track.alone = False


def _deal(tasks: int) -> list[range]:
    """Each worker's share: as many as if dealt out like cards, but lying next to each other."""
    program = recorder()
    dealt, workers = program.track.tasks, program.workers
    program.track.tasks += tasks
    counts = [len(range((worker - dealt) % workers, tasks, workers)) for worker in range(workers)]
    ends = itertools.accumulate(counts)
    return [range(end - count, end) for count, end in zip(counts, ends, strict=True)]


def _unravel(turn: int, counts: list[int]) -> list[int]:
    return [turn // math.prod(counts[i + 1 :]) % count for i, count in enumerate(counts)]


@kernel("i")
def _begin(state: Array, first: Array) -> Value:
    with loop(state.shape[0]) as i:
        state[i] = first[i]
    return state[0].equals(0)


@kernel("i")
def _advance(state: Array, limits: Array) -> Value:
    """Count on like an odometer, and say whether turns are left."""
    carry = Variable(1)
    with loop(state.shape[0], start=1) as from_end:
        i = state.shape[0] - from_end
        advanced = state[i] + carry.value
        wraps = advanced.equals(limits[i])
        state[i], carry.value = select(wraps, 0, advanced), select(wraps, 1, 0)
    state[0] = state[0] - 1
    return state[0] > 0


@contextmanager
def only_if(flag: View) -> Iterator[None]:
    """Steps that run only if `flag`, a single element, is not zero by then."""
    with recorder().block(_is_zero.step(flag)):
        yield


@kernel("i")
def _is_zero(flag: Array) -> Value:
    return flag[0].equals(0)


def run(function: Kernel, /, *operands: View | None, **options: Hashable) -> None:
    """Record a call. Axes that the kernel does not know become loops around it."""
    known = "".join(function.signature)
    shape = common_shape([view for view in operands if view is not None])
    outer = {axis: size for axis, size in shape.items() if axis not in known and size > 1}
    if not outer:
        return recorder().add(function.step(*operands, **options))
    with repeat(list(outer.values())) as turns:
        place = dict(zip(outer, turns, strict=True))
        recorder().add(function.step(*(view and view.at(**place) for view in operands), **options))
