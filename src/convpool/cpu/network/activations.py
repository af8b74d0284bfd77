"""Activation functions and their slopes, on vectors of float32."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convpool.geometry.network import Activation
from convpool.simd import Number, Value, fma, like, maximum, minimum, select

TANH_GELU = 2 * math.sqrt(2 / math.pi), 0.044715

# (e^r - 1) / r for r within ±ln 2 / 2, fitted at Chebyshev's points. Its error is under 5e-7.
_POINTS = np.polynomial.chebyshev.chebpts1(5) * math.log(2) / 2
EXP_SERIES = np.polyfit(_POINTS, [math.expm1(r) / r if r else 1 for r in _POINTS], 4)[::-1].tolist()


def _polynomial(x: Value, coefficients: Sequence[Number]) -> Value:
    """Lowest power first, by Estrin's scheme: unlike Horner's, its steps can overlap."""
    if len(coefficients) == 1:
        return like(x, coefficients[0])
    pairs = itertools.zip_longest(coefficients[::2], coefficients[1::2])
    return _polynomial(x * x, [low if high is None else fma(x, high, low) for low, high in pairs])


def _clamp(x: Value, low: float, high: float) -> Value:
    return minimum(high, maximum(low, x))  # in this order, a NaN stays a NaN


def _reduce(x: Value, scale: float) -> tuple[Value, Value, Value]:
    """p, r and s such that e^(scale × x) = p × (1 + r × s), with p a power of two and r small."""
    x = _clamp(x, *sorted([-88.0 / scale, 88.7 / scale]))  # these give 0 and infinity
    # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the last bits as an exponent.
    magic, step = 1.5 * 2**23 + 127, math.log(2) / scale
    shifted = fma(x, 1 / step, magic)
    # 355/512 is near ln 2 and has few bits, so its multiples are exact even without an FMA.
    n, rounded_step = shifted - magic, 355 / 512 / scale
    r = fma(n, rounded_step - step, fma(n, -rounded_step, x))
    power = (shifted.reinterpret(np.dtype(np.int32)) << 23).reinterpret(x.type.dtype)
    return power, r, _polynomial(r, [c * scale ** (k + 1) for k, c in enumerate(EXP_SERIES)])


def _exp(x: Value, scale: float, plus: float = 0.0) -> Value:
    """e^(scale × x) + plus, for a `scale` that is a power of two or its negative."""
    power, r, series = _reduce(x, scale)
    return fma(power, fma(r, series, 1.0), plus)


def _sigmoid(x: Value) -> Value:
    return 1.0 / _exp(x, -1, plus=1.0)


def _tanh(x: Value) -> Value:
    power, r, series = _reduce(_clamp(x, -10.0, 10.0), 2)
    grown = fma(power, r * series, power - 1.0)  # e^2x - 1, without losing a small x
    return grown / (grown + 2.0)


def _normal(x: Value) -> tuple[Value, Value]:
    """The normal distribution and its density, by formula 26.2.17 of Abramowitz and Stegun."""
    density = _exp(x * x, -0.5) * (1 / math.sqrt(2 * math.pi))
    t = 1.0 / fma(abs(x), 0.2316419, 1.0)
    series = [0.0, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]
    tail = density * _polynomial(t, series)
    return select(x < 0, tail, 1.0 - tail), density


def _tanh_gelu_gate(x: Value) -> Value:
    scale, cubic = TANH_GELU
    return _sigmoid(x * fma(x * x, scale * cubic, scale))


def activate(activation: Activation | None, x: Value) -> Value:
    if activation is None:
        return x
    functions: dict[str, Callable[[], Value]] = {
        "relu": lambda: maximum(0, x),
        "clamp": lambda: _clamp(x, activation.low, activation.high),
        "sigmoid": lambda: _sigmoid(x),
        "tanh": lambda: _tanh(x),
        "silu": lambda: x * _sigmoid(x),
        "gelu": lambda: x * _normal(x)[0],
        "gelu_tanh": lambda: x * _tanh_gelu_gate(x),
    }
    return functions[activation.name]()


def slope_follows_from_output(activation: Activation | None) -> bool:
    return activation is None or activation.name in ("relu", "clamp", "sigmoid", "tanh")


def gate(activation: Activation, seen: Value, dy: Value) -> Value:
    """dy × the slope. `seen` is the output if the slope follows from that, and else the input."""
    match activation.name:
        case "relu":
            return select(seen <= 0, 0, dy)
        case "clamp":
            return select((seen > activation.low) & (seen < activation.high), dy, 0)
        case "sigmoid":
            return dy * (1.0 - seen) * seen
        case "tanh":
            return dy * fma(-seen, seen, 1.0)
        case "silu":
            s = _sigmoid(seen)
            return dy * s * fma(seen, 1.0 - s, 1.0)
        case "gelu":
            below, density = _normal(seen)
            return dy * fma(seen, density, below)
        case _:
            (scale, cubic), s = TANH_GELU, _tanh_gelu_gate(seen)
            return dy * fma(seen * s * (1.0 - s), fma(seen * seen, 3 * scale * cubic, scale), s)


@dataclass(frozen=True)
class With:
    """Like `functools.partial`, but equal to another with the same parts, so code is shared."""

    function: Callable[..., Any]
    setting: object

    def __call__(self, *values: Value) -> Any:
        return self.function(self.setting, *values)


def add_up(*terms: Value) -> Value:
    return functools.reduce(operator.add, terms)


def activate_sum(activation: Activation | None, *terms: Value) -> Value:
    return activate(activation, add_up(*terms))


def gate_sum(activation: Activation, seen: Value, *gradients: Value) -> Value:
    return gate(activation, seen, add_up(*gradients))
