"""Rewrites that leave a graph's results as they are, and make it cheaper."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from convpool.geometry import Axis
from convpool.network import expressions
from convpool.network.expressions import Map
from convpool.network.graph import FLOAT, Node, in_order, readers_of, rewrite
from convpool.network.kinds.activations import between, relu
from convpool.network.kinds.convolution import ImageLayer, Spread
from convpool.network.kinds.leaves import Constant, Input, number
from convpool.network.kinds.pooling import Pool
from convpool.network.kinds.views import expand, reshape
from convpool.network.layer import CHANNELS
from convpool.network.reference import interpret

Readers = Mapping[Node, Sequence[Node]]


def pool_before_activating(outputs: Sequence[Node]) -> list[Node]:
    """After a 2×2 maximum, there is a quarter as much to activate, and to save for the gradient."""
    readers = readers_of(in_order(outputs))

    def rule(old: Node, new: Node) -> Node:
        if not isinstance(new.kind, Pool) or new.kind.pool.mode != "max":
            return new
        (x,), axes = new.operands, (new.kind.pool.height, new.kind.pool.width)
        # Other functions, or a window of nothing but padding, would change which cell wins.
        is_real = all(
            isinstance(a, Axis) and a.dilation == 1 and max(a.low, a.high) < a.kernel for a in axes
        )
        if x.kind in (relu, between) and is_real and len(readers[old.operands[0]]) == 1:
            return x.kind(new.kind(x.operands[0]), *x.operands[1:])
        return new

    return rewrite(outputs, rule)


class Constants:
    """Works out what depends on constants alone: once, in float64, for graphs of every shape."""

    def __init__(self) -> None:
        self._known: dict[Node, Node] = {}

    def fold(self, outputs: Sequence[Node]) -> list[Node]:
        outputs = self._fold_into_weights(outputs)
        nodes = in_order(outputs)
        readers, fixed = readers_of(nodes), _Fixed()

        def rule(old: Node, new: Node) -> Node:
            is_last = old in outputs or not all(map(fixed, readers[old]))
            return (
                self._evaluated(old)
                if old.operands and fixed(old) and is_last and old.dtype == FLOAT
                else new
            )

        return rewrite(outputs, rule)

    def _evaluated(self, node: Node) -> Node:
        if node not in self._known:
            leaves = [x for x in in_order([node]) if isinstance(x.kind, Constant)]
            (wide,) = interpret([node], {x: x.kind.reference().double() for x in leaves})
            self._known[node] = Constant(wide.float().contiguous())()
        return self._known[node]

    def _fold_into_weights(self, outputs: Sequence[Node]) -> list[Node]:
        """A scale or a shift of each channel, as batch norm is, becomes part of the layer before."""
        readers, fixed = readers_of(in_order(outputs)), _Fixed()

        def rule(old: Node, new: Node) -> Node:
            moving = [i for i, x in enumerate(new.operands) if not fixed(x)]
            if not isinstance(new.kind, Map) or len(moving) != 1:
                return new
            layer, before = new.operands[moving[0]], old.operands[moving[0]]
            is_free = (
                len(readers[before]) == 1 and before not in outputs and layer.shape == new.shape
            )
            if not (
                is_free
                and isinstance(layer.kind, ImageLayer)
                and all(map(fixed, layer.operands[1:]))
            ):
                return new
            others = [x for x in new.operands if x is not layer]
            if new.kind not in _AFFINE[moving[0]] or any(
                x.size not in (1, x.shape[CHANNELS]) for x in others
            ):
                return new
            scale = _AFFINE[moving[0]][new.kind](*others)
            # An infinite scale would turn every zero of the input into a NaN.
            if scale is not None and not self._tensor(scale).isfinite().all():
                return new
            return _absorbed(
                layer,
                scale,
                lambda bias: new.kind(*(bias if x is layer else x for x in new.operands)),
            )

        return rewrite(outputs, rule)

    def _tensor(self, node: Node) -> Tensor:
        return (self._evaluated(node) if node.operands else node).kind.reference()


class _Fixed:
    """Whether a node depends on constants alone."""

    def __init__(self) -> None:
        self.known: dict[Node, bool] = {}

    def __call__(self, node: Node) -> bool:
        for each in () if node in self.known else in_order([node], self.known):
            if each not in self.known:
                self.known[each] = not isinstance(each.kind, Input) and all(
                    self.known[x] for x in each.operands
                )
        return self.known[node]


# For a layer as the first or the second operand: the factor by which these functions scale it.
_ADDING: dict[Map, Callable[..., Node | None]] = {
    expressions.ADD: lambda shift: None,
    expressions.MULTIPLY: lambda factor: factor,
    expressions.multiply_add: lambda factor, shift: factor,
}
_AFFINE = [
    {**_ADDING, expressions.SUBTRACT: lambda shift: None, expressions.DIVIDE: lambda x: 1 / x},
    _ADDING,
    {},
    {},
]


def _absorbed(layer: Node, scale: Node | None, change: Callable[[Node], Node]) -> Node:
    """The layer with its weights scaled, and with the bias that `change` makes of its own."""
    x, weight, *bias = layer.operands
    channels = layer.shape[CHANNELS]
    per_channel = (1, channels, *[1] * (layer.rank - 2))
    start = reshape(bias[0], per_channel) if bias else number(0, FLOAT, layer.rank)
    shift = reshape(expand(change(start), per_channel), (channels,))
    if scale is not None:
        assert isinstance(layer.kind, ImageLayer)
        groups, factors = layer.kind.conv.groups, expand(scale, per_channel)
        if isinstance(layer.kind, Spread):  # its weights have the input channels first
            grouped = reshape(
                weight,
                (
                    groups,
                    weight.shape[0] // groups,
                    weight.shape[1],
                    weight.size // weight.shape[0] // weight.shape[1],
                ),
            )
            weight = reshape(
                grouped * reshape(factors, (groups, 1, channels // groups, 1)), weight.shape
            )
        else:
            weight = weight * reshape(factors, (channels, *[1] * (weight.rank - 1)))
    return layer.kind(x, weight, shift)
