"""The shape of every value in a network, and the geometry of each of its layers."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from convpool.geometry.axis import Axis
from convpool.geometry.errors import GeometryError
from convpool.geometry.fitting import fit_adaptive, fit_convolution, fit_pooling
from convpool.geometry.network import (
    AdaptivePool,
    Add,
    BatchNorm,
    Conv,
    Flatten,
    Layer,
    Linear,
    Network,
    Pool,
)
from convpool.geometry.operators import Convolution, Pooling

Dims = tuple[int, ...]


class Fitted(NamedTuple):
    network: Network
    shapes: list[Dims]  # for each value
    geometry: list[Convolution | Pooling | None]  # for each node


def fit_network(network: Network, input_shapes: Sequence[Sequence[int]]) -> Fitted:
    """Only for batches of images or of features, with no broadcasting; else a GeometryError."""
    fitted = Fitted(network, [tuple(shape) for shape in input_shapes], [])
    _require(len(input_shapes) == network.inputs and all(map(math.prod, input_shapes)))
    for layer, operands in network.nodes:
        given = [None if value is None else fitted.shapes[value] for value in operands]
        parameters = [] if isinstance(layer, Add) else operands[1:]
        _require(all(value is None or value < network.inputs for value in parameters))
        shape, geometry = _fit(layer, *given)
        fitted.shapes.append(shape)
        fitted.geometry.append(geometry)
    return fitted


def _fit(layer: Layer, x: Any, *others: Any) -> tuple[Dims, Convolution | Pooling | None]:
    _require(len(x) == 4 or (len(x) == 2 and not isinstance(layer, Conv | Pool | AdaptivePool)))
    geometry: Convolution | Pooling
    match layer:
        case Conv():
            geometry = fit_convolution(x, others[0], *astuple(layer)[:-1])
            _require(others[1] in (None, (geometry.out_channels,)))
        case Linear():
            weight, bias = others
            _require(
                len(x) == len(weight) == 2 and x[1] == weight[1] and bias in (None, weight[:1])
            )
            return (x[0], weight[0]), Convolution(x[0], x[1], weight[0], Axis(1, 1), Axis(1, 1))
        case Pool():
            geometry = fit_pooling(x, *astuple(layer))
        case AdaptivePool(mode, size):
            geometry = fit_adaptive(x, mode, size)
        case BatchNorm(training, _, eps):
            _require(eps > 0 if training else eps >= 0)
            *_, mean, variance = others
            _require(all(shape in (None, x[1:2]) for shape in others) and mean == variance)
            _require(math.prod(x) > x[1] if training else mean is not None)
            return x, None
        case Flatten():
            return (x[0], math.prod(x[1:])), None
        case _:
            _require(all(shape == x for shape in others))
            return x, None
    _require(all(geometry.output_shape))
    return geometry.output_shape, geometry


def _require(condition: bool) -> None:
    if not condition:
        raise GeometryError("these shapes do not make one program")
