"""Batch normalisation, with the residual and the activation that follow it.

    y = activation((x - mean) × scale + bias + residual),  scale = weight / √(variance + eps)

Each direction reads the tensor twice: once for two sums a channel, and once to use them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from convpool.cpu.network.activations import With, activate, add_up, gate, slope_follows_from_output
from convpool.cpu.network.channel_sums import DOUBLE, channel_sums, over_workers
from convpool.cpu.network.frame import FLOAT, Frame, apply_everywhere, temporary
from convpool.cpu.network.steps import Step
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import apply, number
from convpool.geometry.network import Activation, BatchNorm
from convpool.simd import (
    Value,
    View,
    fma,
    intrinsic,
    maximum,
    recorder,
    repeat,
)


class Statistics(NamedTuple):
    """One number for each channel."""

    mean: View
    scale: View
    bias: View
    inverse_deviation: View


@dataclass(kw_only=True)
class NormStep(Step):
    layer: BatchNorm
    parameters: tuple[int | None, ...]  # weight, bias, running mean, running variance
    statistics: Statistics = field(init=False)

    def forward(self, frame: Frame) -> None:
        x = frame.views[self.x]
        allocate = frame.keep if self.y in frame.learning else temporary
        self.statistics = Statistics(*(allocate({"c": x.shape["c"]}) for _ in Statistics._fields))
        # Sums of squares about one of the values lose less to cancellation than those about 0.
        # That value may be an outlier, so they need float64 as well.
        sums = channel_sums(_moments, x, x.only("c"), dtype=DOUBLE) if self.layer.training else None
        with repeat([1], parallel=True):
            self._find_statistics(
                x, sums and over_workers(sums), *map(frame.optional, self.parameters)
            )
        recorder().barrier()
        operands = x, *self.statistics[:3], *filter(None, [frame.optional(self.residual)])
        apply_everywhere(With(_normalise, self.activation), frame.create(self.y), *operands)
        self._describe(frame, "batch norm")

    def _find_statistics(self, x: View, sums: View | None, *parameters: View | None) -> None:
        weight, bias, running_mean, running_variance = parameters
        mean, scale, own_bias, inverse_deviation = self.statistics
        variance = recorder().allocate(DOUBLE, mean.shape)
        if sums:
            count = x.size // x.shape["c"]
            per_cell, momentum = number(1 / count, DOUBLE), number(self.layer.momentum, DOUBLE)
            apply(_mean, mean, sums.at(m=0), per_cell, x.only("c"))
            apply(_variance, variance, sums.at(m=0), sums.at(m=1), per_cell)
            if running_mean and running_variance:
                unbiased = number(count / (count - 1), DOUBLE)
                apply(_blend, running_mean, running_mean, mean, momentum, number(1, DOUBLE))
                apply(_blend, running_variance, running_variance, variance, momentum, unbiased)
        elif running_mean and running_variance:
            copy(mean, running_mean)
            copy(variance, running_variance)
        apply(_inverse_deviation, inverse_deviation, variance, number(self.layer.eps, DOUBLE))
        apply(_product, scale, inverse_deviation, weight or number(1, FLOAT))
        copy(own_bias, bias or number(0, FLOAT))

    def saves(self, learning: set[int]) -> set[int]:
        return {self.x} | (super().saves(learning) if self.residual is not None else set())

    def backward(self, frame: Frame, exact: bool) -> None:
        # Without a residual, the activation's input follows from x, which has to be read anyway.
        activation = self.activation if self.residual is None else None
        dy = frame.gradient(self.y, None if activation else self.activation, seen=self.y)
        frame.pass_on(self.residual, dy, shared=False)
        x, (mean, scale, bias, inverse_deviation) = frame.views[self.x], self.statistics

        sums = channel_sums(With(_gradient_moments, activation), x, mean, scale, bias, dy)
        shift, tilt = temporary(mean.shape), temporary(mean.shape)
        with repeat([1], parallel=True):
            sums = over_workers(sums)
            plain, weighted = sums.at(m=0), sums.at(m=1)
            factors = (weighted, inverse_deviation), (plain,)
            for parameter, terms in zip(self.parameters, factors, strict=False):
                if parameter in frame.learning:
                    apply(_product, frame.parameter_gradient(parameter), *terms)  # type: ignore[arg-type]
            # In training the mean and the variance depend on x too, which gives these two terms.
            per_cell = number(x.shape["c"] / x.size if self.layer.training else 0, DOUBLE)
            apply(_product, shift, plain, per_cell)
            apply(_product, tilt, weighted, per_cell, inverse_deviation, inverse_deviation)
        recorder().barrier()

        if self.x in frame.learning:
            dx = frame.in_place_of(dy) if self.residual is None else temporary(dy.shape)
            terms = (shift, tilt) if self.layer.training else ()
            apply_everywhere(
                With(_input_gradient, activation), dx, x, mean, scale, bias, dy, *terms
            )
            frame.pass_on(self.x, dx, shared=False)


def _normalise(
    activation: Activation | None,
    x: Value,
    mean: Value,
    scale: Value,
    bias: Value,
    *residual: Value,
) -> Value:
    return activate(activation, add_up(fma(x - mean, scale, bias), *residual))


def _moments(x: Value, pivot: Value) -> tuple[Value, Value]:
    distance = x.to(DOUBLE) - pivot.to(DOUBLE)
    return distance, distance * distance


def _gradient_moments(
    activation: Activation | None, x: Value, mean: Value, scale: Value, bias: Value, dy: Value
) -> tuple[Value, Value]:
    if activation:
        outer = activation if slope_follows_from_output(activation) else None
        dy = gate(activation, _normalise(outer, x, mean, scale, bias), dy)
    return dy, dy * (x - mean)


def _input_gradient(
    activation: Activation | None,
    x: Value,
    mean: Value,
    scale: Value,
    bias: Value,
    dy: Value,
    *terms: Value,
) -> Value:
    dy, _ = _gradient_moments(activation, x, mean, scale, bias, dy)
    return scale * (dy - fma(x - mean, terms[1], terms[0]) if terms else dy)


def _mean(first: Value, per_cell: Value, pivot: Value) -> Value:
    return fma(first, per_cell, pivot.to(DOUBLE))


def _variance(first: Value, second: Value, per_cell: Value) -> Value:
    return maximum(0, (second - first * first * per_cell) * per_cell)


def _inverse_deviation(variance: Value, eps: Value) -> Value:
    return 1.0 / intrinsic("sqrt", variance + eps)


def _blend(old: Value, new: Value, momentum: Value, factor: Value) -> Value:
    return old.to(DOUBLE) * (1.0 - momentum) + new.to(DOUBLE) * factor * momentum


def _product(first: Value, *others: Value) -> Value:
    return first.to(DOUBLE) * _product(*others) if others else first.to(DOUBLE)
