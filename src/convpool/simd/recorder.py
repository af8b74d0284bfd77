"""Records kernel calls on views, so that tiling is plain Python and yet runs only once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from convpool.simd.compiler import Code
from convpool.simd.machine import Machine, host
from convpool.simd.runtime import (
    ABSOLUTE,
    ALARM,
    FIRST_ARGUMENT,
    MOST_COUNTERS,
    PAGE,
    SCRATCH,
    Program,
)
from convpool.simd.values import INT
from convpool.simd.views import Buffer, Counter, Moving, View

PRIVATE, SHARED = -1, -2  # the parts of SCRATCH: each worker's own, and then what they share
CACHE_LINE = 64


@dataclass
class Step:
    code: Code
    operands: list[View]
    sizes: list[int]


@dataclass
class Block:
    """Steps that run unless `skip` returns true, and again for as long as `repeat` does."""

    skip: Step | None = None
    setup: list[Step | Block] = field(default_factory=list)
    body: list[Step | Block] = field(default_factory=list)
    repeat: Step | None = None


class Recorder:
    """`with Recorder(workers) as recorder:` collects the steps that `program()` then packs."""

    def __init__(self, workers: int, machine: Machine | None = None) -> None:
        self.machine = machine or host()
        self.workers = workers
        self.worker = Moving(0, ((Counter(0, workers), 1),))
        self.counters = View(Buffer(PRIVATE, 0, ALARM, INT), 0, {"i": 1}, {"i": 1})
        self.counters_used = 1
        # A kernel that sets this has the program's fallback run afterwards.
        self.alarm = View(Buffer(SCRATCH, ALARM * INT.itemsize, 1, INT), 0, {}, {})
        self.tasks = 0  # how many have been dealt to the workers in this stage
        self._arguments = 0
        self._stages: list[tuple[int, Block]] = []
        self._block = Block()
        self._steps = self._block.body
        self._needs: dict[int, object] = {}
        self._used = {PRIVATE: MOST_COUNTERS * INT.itemsize, SHARED: 0}
        self._peak = dict(self._used)

    def __enter__(self) -> Recorder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def argument(self, dtype: np.dtype, shape: Mapping[str, int], strides: Sequence[int]) -> View:
        """The next array whose address the caller will pass."""
        length = 1 + sum((n - 1) * step for n, step in zip(shape.values(), strides, strict=True))
        buffer = Buffer(FIRST_ARGUMENT + self._arguments, 0, length, dtype)
        self._arguments += 1
        return View(buffer, 0, dict(shape), dict(zip(shape, strides, strict=True)))

    def table(self, axes: str, values: np.ndarray) -> View:
        """An array that stays with the program."""
        values = np.ascontiguousarray(values)
        self._needs[id(values)] = values
        address = values.__array_interface__["data"][0]
        shape = dict(zip(axes, values.shape, strict=True))
        return View(Buffer(ABSOLUTE, address, values.size, values.dtype), 0, shape, dense(shape))

    def allocate(self, dtype: np.dtype, shape: Mapping[str, int], shared: bool = False) -> View:
        """Scratch memory, with its axes in the order given.

        Each worker has its own, until the enclosing loop ends, unless it is `shared`.
        """
        region = SHARED if shared else PRIVATE
        strides, length = {}, 1
        for axis, size in reversed(list(shape.items())):
            # Rows that lie a large power of two apart would all compete for one cache set.
            if size > 1 and length * dtype.itemsize % 512 == 0 and length >= 256:
                length += CACHE_LINE // dtype.itemsize
            strides[axis], length = length, length * size
        buffer = Buffer(region, self._used[region], length, dtype)
        self._used[region] += round_up(length * dtype.itemsize, CACHE_LINE)
        self._peak[region] = max(self._peak[region], self._used[region])
        return View(buffer, 0, dict(shape), strides)

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Shared scratch that is allocated within is free again afterwards, in a new stage."""
        used = self._used[SHARED]
        yield
        self.barrier()
        self._used[SHARED] = used

    def add(self, step: Step) -> None:
        self._steps.append(step)

    @contextmanager
    def block(self, skip: Step | None, repeat: Step | None = None) -> Iterator[None]:
        outer = self._block, self._steps, self._used[PRIVATE], self.counters_used
        block = Block(skip, repeat=repeat)
        self._steps.append(block)
        self._block, self._steps = block, block.body
        yield
        self._block, self._steps, self._used[PRIVATE], self.counters_used = outer

    @contextmanager
    def once(self, only_if: bool = True) -> Iterator[None]:
        """Steps that run before the innermost loop's first turn, and not in each."""
        steps, self._steps = self._steps, self._block.setup if only_if else self._steps
        yield
        self._steps = steps

    def barrier(self) -> None:
        """End a stage: what follows starts when every worker has finished what came before."""
        if self._block.body:
            self._stages.append((min(self.workers, max(self.tasks, 1)), self._block))
        self._block, self.tasks = Block(), 0
        self._steps = self._block.body

    def program(self, description: str = "") -> Program:
        self.barrier()
        private = round_up(self._peak[PRIVATE], PAGE)
        tape = [private, len(self._stages), *[0, 0, 0] * len(self._stages)]
        for index, (workers, stage) in enumerate(self._stages):
            first = len(tape)
            self._write_block(tape, stage)
            tape[2 + 3 * index : 5 + 3 * index] = workers, first, len(tape)
        scratch_bytes = private * self.workers + self._peak[SHARED]
        program = Program(tape, self._arguments, scratch_bytes, list(self._needs.values()))
        program.description = description
        return program

    def _write_block(self, tape: list[int], block: Block | Step) -> None:
        if isinstance(block, Step):
            return self._write_step(tape, block)
        skip = len(tape)
        for item in filter(None, [block.skip, *block.setup]):
            self._write_block(tape, item)
        top = len(tape)
        for item in block.body:
            self._write_block(tape, item)
        if block.repeat:
            self._write_step(tape, block.repeat, jump=top)
        if block.skip:
            tape[skip + 2] = len(tape)

    def _write_step(self, tape: list[int], step: Step, jump: int = 0) -> None:
        self._needs[id(step.code)] = step.code
        words = [word for view in step.operands for word in self._locate(view, tape[0])]
        following = len(tape) + 4 + len(words) + len(step.sizes)
        tape += [step.code.address, following, jump, len(step.operands), *words, *step.sizes]

    def _locate(self, view: View, private_bytes: int) -> list[int]:
        region = view.buffer.region
        offset = view.offset * view.dtype.itemsize + view.buffer.offset
        if region == PRIVATE:
            region, offset = SCRATCH, offset + self.worker * private_bytes
        elif region == SHARED:
            region, offset = SCRATCH, offset + private_bytes * self.workers
        if not isinstance(offset, Moving):
            return [region, offset, 0]
        terms = [word for counter, step in offset.steps if step for word in (counter.slot, step)]
        return [region, offset.base, len(terms) // 2, *terms]


_current: ContextVar[Recorder] = ContextVar("recorder")
recorder = _current.get


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def dense(shape: Mapping[str, int]) -> dict[str, int]:
    """The strides of an array without gaps, whose axes lie in the order given."""
    sizes = list(shape.values())
    return {axis: math.prod(sizes[i + 1 :]) for i, axis in enumerate(shape)}
