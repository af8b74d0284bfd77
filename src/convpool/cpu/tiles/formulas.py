"""One pass over some arrays that computes any number of elementwise results, and of sums."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convpool.cpu.tiles.axes import cast_roles, simplify
from convpool.cpu.tiles.staging import is_fit, staged_input, staged_output
from convpool.simd import (
    Array,
    Lanes,
    Number,
    Value,
    Variable,
    View,
    constant,
    kernel,
    loop,
    minimum,
    recorder,
    reduce_lanes,
    run,
    select,
    when,
)

FLOAT, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
RUN = 32  # terms that are added in their own type, and then to a sum in float64


class Formula(NamedTuple):
    """Straight-line code. Its values are the inputs, then the numbers, then one for each line."""

    number_types: tuple[np.dtype, ...]
    lines: tuple[tuple[Callable[..., Value], tuple[int, ...]], ...]  # a function, and of what
    stored: tuple[int, ...]
    summed: tuple[tuple[int, np.dtype], ...]

    def __call__(self, *given: Value) -> list[Value]:
        values = list(given)
        for function, operands in self.lines:
            values.append(function(*(values[index] for index in operands)))
        return values


@dataclass(frozen=True)
class InRegisters:
    """A formula of one input and one result, as a function with its numbers compiled in."""

    formula: Formula
    numbers: tuple[str, ...]  # as text, in which -0.0 is not 0.0

    def __call__(self, x: Value) -> Value:
        numbers = map(constant, map(float, self.numbers), self.formula.number_types)
        return self.formula(x, *numbers)[self.formula.stored[0]]


class FormulaArrays:
    """The arrays of a formula's kernel. Each has planes (a) of rows (r) of vectors (v)."""

    def __init__(self, formula: Formula, numbers: Array, arrays: Sequence[Array]) -> None:
        self.formula, self.shape = formula, arrays[0].shape
        self.numbers = [numbers[i].to(dtype) for i, dtype in enumerate(formula.number_types)]
        stored, summed = len(formula.stored), len(formula.summed)
        self.outputs, self.sums = arrays[:stored], arrays[stored : stored + summed]
        self.inputs = arrays[stored + summed :]

    def compute(self, place: tuple[Number, Number, Lanes], inputs: list[Value]) -> list[Value]:
        """Store the results at one place, and return the terms of the sums."""
        values = self.formula(*inputs, *self.numbers)
        for output, index in zip(self.outputs, self.formula.stored, strict=True):
            output[place] = values[index]
        return [values[index] for index, _ in self.formula.summed]

    def zeros(self, width: int) -> list[Variable]:
        return [Variable(constant(0, dtype, width)) for _, dtype in self.formula.summed]


def _vectors(start: Value | int, stop: Any, width: int, ragged: bool) -> Iterator[Lanes]:
    """A loop over whole vectors, and then the part of one that is left, if any can be."""
    end = stop - ((stop - start) & (width - 1)) if ragged else stop
    with loop(end, start=start, step=width) as v:
        yield Lanes(v, width)
    if ragged:
        with when(end < stop):
            yield Lanes(end, width, used=stop - end)


@kernel("n arv", fixed="v")
def _along_rows(numbers: Array, *arrays: Array, formula: Formula, width: int, ragged: bool) -> None:
    """Straight through memory. All the lanes of a row belong to one sum."""
    operands = FormulaArrays(formula, numbers, arrays)
    planes, rows, length = operands.shape
    with loop(planes) as a, loop(rows) as r:
        if not formula.summed:
            for v in _vectors(0, length, width, ragged):
                operands.compute((a, r, v), [x[a, r, v] for x in operands.inputs])
            return
        with loop(length, step=RUN * width) as first:
            runs = operands.zeros(width)
            for v in _vectors(first, minimum(first + RUN * width, length), width, ragged):
                terms = operands.compute((a, r, v), [x[a, r, v] for x in operands.inputs])
                for so_far, term in zip(runs, terms, strict=True):
                    so_far.value += term if v.used is None else select(v.mask, term, 0)
            for total, so_far in zip(operands.sums, runs, strict=True):
                total[a, r, 0] += reduce_lanes(operator.add, so_far.value).to(DOUBLE)


@kernel("n arv", fixed="v")
def _down_columns(
    numbers: Array,
    *arrays: Array,
    formula: Formula,
    width: int,
    ragged: bool,
    steady: tuple[bool, ...],  # the inputs that are the same in every row
) -> None:
    """Each lane has sums of its own, which stay in registers for a few rows at a time."""
    operands = FormulaArrays(formula, numbers, arrays)
    planes, rows, length = operands.shape
    with loop(planes) as a, loop(rows, step=RUN) as first:
        for v in _vectors(0, length, width, ragged):
            runs = operands.zeros(width)
            held = [x[a, 0, v] if same else None for x, same in zip(operands.inputs, steady)]  # noqa: B905
            with loop(minimum(first + RUN, rows), start=first) as r:
                inputs = [x[a, r, v] if h is None else h for x, h in zip(operands.inputs, held)]  # noqa: B905
                for so_far, term in zip(runs, operands.compute((a, r, v), inputs), strict=True):
                    so_far.value += term
                for x, same in zip(operands.inputs, steady, strict=True):
                    if not same:  # the processor does not foresee this walk
                        x.from_(a, r + RUN, v.start).prefetch()
            for total, so_far in zip(operands.sums, runs, strict=True):
                total[a, 0, v] += so_far.value.to(DOUBLE)


def evaluate(formula: Formula, numbers: Sequence[float], guide: View, *views: View) -> None:
    """`views` are the outputs, the sums, and then the inputs. The walk follows `guide`'s layout.

    The sums are in float64, and lack the axes that they are over. They are added to.
    """
    (guide, *simple), axes = simplify([guide, *views])
    stored, written = len(formula.stored), len(formula.stored) + len(formula.summed)
    lanes, sums = axes[-1:], simple[stored:written]
    across = bool(sums) and lanes in sums[0].shape
    if across:  # the rows must be summed over. A thin tile has no such axis, so gets one of size 1
        summed = [axis for axis in axes if axis not in sums[0].shape] or ["_"]
        axes = axes[:-1].replace(summed[-1], "") + summed[-1] + lanes

    length = guide.shape.get(lanes) or max(view.shape.get(lanes, 1) for view in simple)
    in_vectors = length > 1 and all(is_fit(view, lanes) for view in sums)
    width = recorder().machine.lanes(FLOAT) if in_vectors else 1
    options = {"formula": formula, "width": width, "ragged": length % width > 0}
    table = recorder().table("n", np.array([*numbers, 0], DOUBLE))
    with ExitStack() as staging:
        outputs = [staging.enter_context(staged_output(view, lanes)) for view in simple[:stored]]
        inputs = [
            view if _is_flat(view, lanes) else staged_input(view, lanes)
            for view in simple[written:]
        ]
        arrays = cast_roles([*outputs, *sums, *inputs], axes, "arv")
        if across:
            steady = tuple("r" not in view.shape for view in arrays[written:])
            run(_down_columns, table, *arrays, **options, steady=steady)
        else:
            run(_along_rows, table, *arrays, **options)


def _is_flat(view: View, lanes: str) -> bool:
    return view.strides.get(lanes) == 0
