"""Exponentials and their kin, on vectors of float32. Each is within about 5e-7 of the truth."""

import math
from collections.abc import Sequence

import numpy as np

from convpool.simd.values import Number, Value, fma, like, maximum, minimum, select

# (e^r - 1) / r for r within ±ln 2 / 2, fitted at Chebyshev's points.
_POINTS = np.polynomial.chebyshev.chebpts1(5) * math.log(2) / 2
EXP_SERIES = np.polyfit(_POINTS, [math.expm1(r) / r if r else 1 for r in _POINTS], 4)[::-1].tolist()


def clamp(x: Value, low: Number, high: Number) -> Value:
    return minimum(high, maximum(low, x))  # in this order, a NaN stays a NaN


def _polynomial(x: Value, coefficients: Sequence[Number]) -> Value:
    """Lowest power first, by Horner's scheme."""
    low, *higher = coefficients
    return fma(_polynomial(x, higher), x, low) if higher else like(x, low)


def _reduce(x: Value, scale: float) -> tuple[Value, Value, Value]:
    """p, r and s such that e^(scale × x) = p × (1 + r × s), with p a power of two and r small."""
    x = clamp(x, *sorted([-88.0 / scale, 88.7 / scale]))  # these give 0 and infinity
    # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the last bits as an exponent.
    magic, step = 1.5 * 2**23 + 127, math.log(2) / scale
    shifted = fma(x, 1 / step, magic)
    r = fma(shifted - magic, -step, x)
    power = (shifted.reinterpret(np.dtype(np.int32)) << 23).reinterpret(x.type.dtype)
    return power, r, _polynomial(r, [c * scale ** (k + 1) for k, c in enumerate(EXP_SERIES)])


def exp(x: Value, scale: float = 1, plus: float = 0.0) -> Value:
    """e^(scale × x) + plus, for a `scale` that is a power of two or its negative."""
    power, r, series = _reduce(x, scale)
    return fma(power, fma(r, series, 1.0), plus)


def expm1(x: Value, scale: float = 1) -> Value:
    """e^(scale × x) - 1, without losing a small x. Not for results that overflow."""
    power, r, series = _reduce(x, scale)
    return fma(power, r * series, power - 1.0)


def sigmoid(x: Value) -> Value:
    return 1.0 / exp(x, -1, plus=1.0)


def tanh(x: Value) -> Value:
    grown = expm1(clamp(x, -10.0, 10.0), 2)
    return grown / (grown + 2.0)


def softplus(x: Value) -> Value:
    """log(1 + eˣ) = max(x, 0) + log(1 + t), where t = e^-|x| and log(1 + t) = 2 atanh(s)."""
    t = exp(abs(x), -1)
    s = t / (t + 2.0)
    return fma(s, _polynomial(s * s, [2 / odd for odd in range(1, 15, 2)]), maximum(0, x))


def normal_density(x: Value) -> Value:
    return exp(x * x, -0.5) * (1 / math.sqrt(2 * math.pi))


def normal_below(x: Value) -> Value:
    """The normal distribution, by formula 26.2.17 of Abramowitz and Stegun."""
    t = 1.0 / fma(abs(x), 0.2316419, 1.0)
    series = [0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]
    tail = normal_density(x) * t * _polynomial(t, series)
    return select(x < 0, tail, 1.0 - tail)
