"""Records kernel calls on views, so that tiling is plain Python and yet runs only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from convpool.simd.machine import host
from convpool.simd.runtime import ABSOLUTE, ALARM, FIRST_ARGUMENT, MOST_COUNTERS, SCRATCH, Program
from convpool.simd.tape import Call, Loop, Stage, assemble
from convpool.simd.values import INT
from convpool.simd.views import CACHE_LINE, PRIVATE, SHARED, Buffer, Counter, Moving, View

T = TypeVar("T")


class Track:
    """A sequence of stages, and the place in the last one where the next step goes."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.block = Loop()
        self.steps = self.block.body
        self.tasks = 0  # how many have been dealt to the workers in this stage
        self.counters_used = 1
        self.private_bytes = MOST_COUNTERS * INT.itemsize
        self.alone = False  # inside a task of `Recorder.apart`


class Recorder:
    """`with Recorder(threads) as recorder:` collects the steps that `program()` then packs."""

    def __init__(self, threads: int, prepared: dict[Hashable, Any] | None = None) -> None:
        self.machine = host()
        self.threads = threads
        self.worker = Moving(0, ((Counter(0, threads), 1),))
        self.counters = View(Buffer(PRIVATE, 0, ALARM, INT), 0, {"i": 1}, {"i": 1})
        # A kernel that sets this has the program's fallback run afterwards.
        self.alarm = View(Buffer(SCRATCH, ALARM * INT.itemsize, 1, INT), 0, {}, {})
        self.track, self._before, self._after = Track(), Track(), Track()
        self._private_peak = self.track.private_bytes
        self._arguments = 0
        self._prepared = {} if prepared is None else prepared
        self._keeps_shared = False

    def __enter__(self) -> Recorder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @property
    def workers(self) -> int:
        """How many share a parallel loop that starts here."""
        return 1 if self.track.alone else self.threads

    def program(self, description: str = "") -> Program:
        self.barrier()
        program = assemble(self.track.stages, self._arguments, self.threads, self._private_peak)
        program.description = description
        return program

    def argument(self, dtype: np.dtype, shape: Mapping[str, int], strides: Sequence[int]) -> View:
        """The next array whose address the caller will pass."""
        named = dict(zip(shape, strides, strict=True))
        buffer = Buffer(FIRST_ARGUMENT + self._arguments, 0, _length(shape, named), dtype)
        self._arguments += 1
        return View(buffer, 0, dict(shape), named)

    def table(self, axes: str, values: np.ndarray) -> View:
        """An array that stays with the program."""
        if min(values.strides) < 0:
            values = values.copy()
        shape = dict(zip(axes, values.shape, strict=True))
        strides = {
            axis: step // values.itemsize for axis, step in zip(axes, values.strides, strict=True)
        }
        address = values.__array_interface__["data"][0]
        return View(
            Buffer(ABSOLUTE, address, _length(shape, strides), values.dtype, values),
            0,
            shape,
            strides,
        )

    def allocate(self, dtype: np.dtype, shape: Mapping[str, int], shared: bool = False) -> View:
        """Scratch memory, with its axes in the order given.

        Each worker has its own, until the enclosing loop ends, unless it is `shared`.
        """
        strides, length = {}, 1
        for axis, size in reversed(list(shape.items())):
            # Rows that lie a large power of two apart would all compete for one cache set.
            if size > 1 and length * dtype.itemsize % 1024 == 0:
                length += CACHE_LINE // dtype.itemsize
            strides[axis], length = length, length * size
        buffer = Buffer(SHARED, 0, length, dtype)
        if self.track.alone or not shared:
            buffer.region, buffer.offset = PRIVATE, self.track.private_bytes
            self.track.private_bytes += buffer.room
            self._private_peak = max(self._private_peak, self.track.private_bytes)
        elif self._keeps_shared:
            memory = np.empty(buffer.room + CACHE_LINE, np.uint8)
            aligned = memory.ctypes.data + -memory.ctypes.data % CACHE_LINE
            buffer = Buffer(ABSOLUTE, aligned, length, dtype, owner=memory)
        return View(buffer, 0, dict(shape), strides)

    def add(self, step: Call) -> None:
        self.track.steps.append(step)

    @contextmanager
    def block(self, skip: Call | None, repeat: Call | None = None) -> Iterator[None]:
        track, block = self.track, Loop(skip, repeat=repeat)
        outer = track.block, track.steps, track.private_bytes, track.counters_used
        track.steps.append(block)
        track.block, track.steps = block, block.body
        yield
        track.block, track.steps, track.private_bytes, track.counters_used = outer

    @contextmanager
    def once(self, only_if: bool = True) -> Iterator[None]:
        """Steps that run before the innermost loop's first turn, and not in each."""
        track, steps = self.track, self.track.steps
        track.steps = track.block.setup if only_if else steps
        yield
        track.steps = steps

    def barrier(self) -> None:
        """End a stage: what follows starts when every worker has finished what came before."""
        track = self.track
        if not track.alone and track.block.body:
            track.stages.append(Stage(min(self.threads, max(track.tasks, 1)), track.block))
            track.block, track.tasks = Loop(), 0
            track.steps = track.block.body

    @contextmanager
    def apart(self) -> Iterator[None]:
        """A stage whose tasks are whole programs, each of which one worker runs `alone`.

        What those programs do `beforehand` or `afterwards` happens once, around the stage.
        """
        self.barrier()
        first = len(self.track.stages)
        yield
        self.barrier()
        self.track.stages[first:first] = self._before.stages
        self.track.stages += self._after.stages
        self._before, self._after = Track(), Track()

    def beforehand(self) -> AbstractContextManager[None]:
        """Stages that get ready for the work proper."""
        return self._stages_on(self._before)

    def afterwards(self) -> AbstractContextManager[None]:
        """Stages that complete the work proper."""
        return self._stages_on(self._after)

    @contextmanager
    def _stages_on(self, aside: Track) -> Iterator[None]:
        self.barrier()
        main = self.track
        self.track = aside if main.alone else main
        yield
        self.barrier()
        self.track = main

    def prepare(self, source: View, purpose: Hashable, make: Callable[[], T]) -> T:
        """`make` shared scratch from `source`: beforehand or, for a table, now and for good."""
        if not source.buffer.is_table:
            with self.beforehand():
                return make()
        key = (
            source.buffer.offset,
            source.offset,
            *source.shape.items(),
            *source.strides.items(),
            purpose,
        )
        if key not in self._prepared:
            with Recorder(self.threads) as preparation:
                preparation._keeps_shared = True
                made = make()
                preparation.program()()
            # The table is kept too, or another might come to have its address.
            self._prepared[key] = made, source.buffer.owner
        return self._prepared[key][0]  # type: ignore[no-any-return]


def _length(shape: Mapping[str, int], strides: Mapping[str, int]) -> int:
    return 1 + sum((size - 1) * strides[axis] for axis, size in shape.items())


_current: ContextVar[Recorder] = ContextVar("recorder")
recorder = _current.get
