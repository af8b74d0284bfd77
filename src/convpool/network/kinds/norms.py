"""Batch, instance, group and layer norm: one expression, with moments over different axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convpool.network.expressions import Map, multiply_add, to, where_at_most
from convpool.network.graph import DOUBLE, FLOAT, Node, Updating, aten, require, spelling
from convpool.network.kinds.arithmetic import Axes, inverse_sqrt, listed, reduced, root, wide_mean
from convpool.network.kinds.joining import Join, cat
from convpool.network.kinds.views import along, expand, reshape
from convpool.network.layer import BATCH, CHANNELS

_wide_square = Map(
    "square",
    lambda x: x.to(DOUBLE) * x.to(DOUBLE),
    lambda x: x.double().square(),
    [lambda dy, y, x: to(dy, FLOAT) * 2 * x],
    result_type=DOUBLE,
)


class Moments(NamedTuple):
    """The means of some numbers and of their squares, which one pass over them gives.

    They are in float64, because the variance is their difference, and a small one if the numbers
    have a large offset.
    """

    mean: Node
    square: Node

    @property
    def variance(self) -> Node:
        difference = self.square - self.mean * self.mean
        return where_at_most(difference, 0, 0, difference)


def moments(x: Node, axes: Sequence[int]) -> Moments:
    if isinstance(x.kind, Join) and x.kind.is_cat(CHANNELS) and CHANNELS not in axes:
        # Each part's are found once, however many lists it is in.
        found = [moments(part, axes) for part in x.operands]
        return Moments(*(cat(parts, CHANNELS) for parts in zip(*found, strict=True)))
    return Moments(wide_mean(to(x, DOUBLE), axes), wide_mean(_wide_square(x), axes))


def normalise(x: Node, mean: Node, scale: Node, weight: Node | None, bias: Node | None) -> Node:
    """(x - mean) × scale × weight + bias"""
    x = x - to(mean, FLOAT)
    if weight is not None and (scale * weight).size < x.size:
        scale = scale * weight
    elif weight is not None:
        x, scale = x * to(scale, FLOAT), weight
    return x * to(scale, FLOAT) if bias is None else multiply_add(x, to(scale, FLOAT), bias)


def _for_channels(x: Node, *vectors: Node | None) -> list[Node | None]:
    sizes = {vector.size for vector in vectors if vector}
    require(sizes <= {x.shape[CHANNELS]}, "it does not have one weight for each channel")
    return [vector and along(vector, CHANNELS, x.rank) for vector in vectors]


@spelling(aten.batch_norm)
def batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Updating:
    updates = {}
    if training:
        require(x.size > x.shape[CHANNELS], "it has one value for each channel")
        require(eps > 0, "its eps is not positive")
        found = moments(x, [axis for axis in range(x.rank) if axis != CHANNELS])
        mean, variance = found.mean, found.variance
        count = x.size // mean.size
        for old, new in (running_mean, mean), (running_variance, variance * (count / (count - 1))):
            if old is not None:
                blend = along(old, CHANNELS, x.rank) * (1 - momentum) + to(new, FLOAT) * momentum
                updates[old] = reshape(blend, old.shape)
    else:
        assert running_mean is not None and running_variance is not None
        mean, variance = (along(v, CHANNELS, x.rank) for v in (running_mean, running_variance))
    scale = inverse_sqrt(to(variance, DOUBLE) + eps)
    return Updating(normalise(x, mean, scale, *_for_channels(x, weight, bias)), updates)


@spelling(aten.instance_norm)
def instance_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    from_input: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Node | Updating:
    if not from_input:
        return batch_norm(x, weight, bias, running_mean, running_variance, False, 0, eps, cudnn)
    require(running_mean is None, "it keeps running statistics")
    return group_norm(x, x.shape[CHANNELS], weight, bias, eps)


@spelling(aten.group_norm)
def group_norm(
    x: Node,
    groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Node:
    """A group may be narrower than a vector, so the large sums are taken for each channel."""

    def over_groups(means: Node) -> Node:
        grouped = reshape(means, (x.shape[BATCH], groups, x.shape[CHANNELS] // groups))
        return reshape(expand(wide_mean(grouped, [2]), grouped.shape), means.shape)

    found = moments(x, range(2, x.rank))
    if groups < x.shape[CHANNELS]:
        found = Moments(*map(over_groups, found))
    scale = inverse_sqrt(found.variance + eps)
    return normalise(x, found.mean, scale, *_for_channels(x, weight, bias))


@spelling(aten.layer_norm)
def layer_norm(
    x: Node,
    shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Node:
    found = moments(x, range(x.rank - len(shape), x.rank))
    return normalise(x, found.mean, inverse_sqrt(found.variance + eps), weight, bias)


@spelling(aten.var_mean)
def variance_and_mean(
    x: Node,
    axes: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> list[Node]:
    if isinstance(axes, bool):  # another overload, whose only option is `unbiased`
        axes, unbiased = None, axes
    axes = listed(x, axes)
    found = moments(x, axes)
    count = x.size // found.mean.size
    freedom = count - (int(unbiased) if correction is None else correction)
    require(freedom > 0, "it has too few numbers")
    return [reduced(y, axes, keepdim) for y in (found.variance * (count / freedom), found.mean)]


@spelling(aten.std_mean)
def deviation_and_mean(*given: Any, **named: Any) -> list[Node]:
    variance, mean = variance_and_mean(*given, **named)
    return [root(variance), mean]


spelling(aten.var)(lambda *given, **named: variance_and_mean(*given, **named)[0])
spelling(aten.std)(lambda *given, **named: deviation_and_mean(*given, **named)[0])
