"""Recorded calls, and how they are laid out as the tape that `runtime` replays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from convpool.simd.compiler import Code
from convpool.simd.runtime import SCRATCH, Program
from convpool.simd.scratch import PAGE
from convpool.simd.values import INT
from convpool.simd.views import PRIVATE, SHARED, Buffer, Moving, View, round_up


@dataclass
class Call:
    code: Code
    operands: list[View]
    sizes: list[int]


@dataclass
class Loop:
    """Calls that run unless `skip` returns true, and again for as long as `repeat` does."""

    skip: Call | None = None
    setup: list[Call | Loop] = field(default_factory=list)
    body: list[Call | Loop] = field(default_factory=list)
    repeat: Call | None = None

    def steps(self) -> Iterator[Call]:
        for item in filter(None, [self.skip, *self.setup, *self.body, self.repeat]):
            yield from item.steps() if isinstance(item, Loop) else [item]


class Stage(NamedTuple):
    workers: int
    block: Loop


def assemble(stages: list[Stage], arguments: int, workers: int, private_bytes: int) -> Program:
    operands = max((len(s.operands) for stage in stages for s in stage.block.steps()), default=0)
    private_bytes = round_up(private_bytes + operands * INT.itemsize, PAGE)
    end = _place_shared(stages, start=private_bytes * workers)
    tape = [private_bytes, len(stages), *[0, 0, 0] * len(stages)]
    needs: dict[int, object] = {}
    for index, stage in enumerate(stages):
        first = len(tape)
        _write(tape, stage.block, needs)
        tape[2 + 3 * index : 5 + 3 * index] = stage.workers, first, len(tape)
    return Program(tape, arguments, end, list(needs.values()))


def _place_shared(stages: list[Stage], start: int) -> int:
    """Give each shared buffer the lowest place that is free in all stages that use it."""
    lives: dict[int, tuple[Buffer, int, int]] = {}
    for index, stage in enumerate(stages):
        for buffer in (view.buffer for step in stage.block.steps() for view in step.operands):
            if buffer.region == SHARED:
                lives[id(buffer)] = buffer, lives.get(id(buffer), (buffer, index))[1], index
    end = start
    taken: list[tuple[int, int, int]] = []  # from, to, last stage
    for buffer, first, last in lives.values():
        taken = sorted(place for place in taken if place[2] >= first)
        buffer.offset = start
        for low, high, _ in taken:
            if buffer.offset + buffer.room > low:
                buffer.offset = high
        taken.append((buffer.offset, buffer.offset + buffer.room, last))
        end = max(end, buffer.offset + buffer.room)
    return end


def _write(tape: list[int], item: Loop | Call, needs: dict[int, object], jump: int = 0) -> None:
    if isinstance(item, Call):
        for need in (item.code, *(view.buffer.owner for view in item.operands)):
            needs[id(need)] = need
        words = [word for view in item.operands for word in _locate(view, private_bytes=tape[0])]
        following = len(tape) + 4 + len(words) + len(item.sizes)
        tape += [item.code.address, following, jump, len(item.operands), *words, *item.sizes]
        return
    skip = len(tape)
    for inner in filter(None, [item.skip, *item.setup]):
        _write(tape, inner, needs)
    top = len(tape)
    for inner in item.body:
        _write(tape, inner, needs)
    if item.repeat:
        _write(tape, item.repeat, needs, jump=top)
    if item.skip:
        tape[skip + 2] = len(tape)


def _locate(view: View, private_bytes: int) -> list[int]:
    buffer, size, offset = view.buffer, view.dtype.itemsize, view.offset
    terms = [0, private_bytes] if buffer.region == PRIVATE else []  # counter 0 is the worker
    if isinstance(offset, Moving):
        terms += [word for counter, step in offset.steps for word in (counter.slot, step * size)]
        offset = offset.base
    region = SCRATCH if buffer.region in (PRIVATE, SHARED) else buffer.region
    return [region, buffer.offset + offset * size, len(terms) // 2, *terms]
