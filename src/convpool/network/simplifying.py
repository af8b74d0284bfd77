"""Rewrites that leave a graph's results as they are, and make it cheaper."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from convpool.geometry import Axis, Convolution
from convpool.network.expressions import ADD, DIVIDE, MULTIPLY, SUBTRACT, multiply_add
from convpool.network.graph import FLOAT, Kind, Node, in_order, readers_of, rewrite
from convpool.network.kinds.activations import between, relu
from convpool.network.kinds.convolution import Convolve, ImageLayer, Spread
from convpool.network.kinds.joining import pad
from convpool.network.kinds.leaves import Constant, Input, number
from convpool.network.kinds.pooling import PoolWindows
from convpool.network.kinds.views import along, everything, expand, part, permute, reshape
from convpool.network.layer import CHANNELS
from convpool.network.reference import interpret


def pool_before_activating(outputs: Sequence[Node]) -> list[Node]:
    """After a 2×2 maximum, there is a quarter as much to activate, and to save for the gradient."""
    readers = readers_of(in_order(outputs))

    def rule(old: Node, new: Node) -> Node:
        if not isinstance(new.kind, PoolWindows) or new.kind.pool.mode != "max":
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


def average_before_mixing(outputs: Sequence[Node]) -> list[Node]:
    """An average and a 1×1 convolution commute, and the average leaves fewer pixels to convolve."""
    readers = readers_of(in_order(outputs))

    def rule(old: Node, new: Node) -> Node:
        if not isinstance(new.kind, PoolWindows):
            return new
        pool, (layer,) = new.kind.pool, new.operands
        if not (
            isinstance(layer.kind, Convolve) and layer.kind.is_pointwise and pool.mode == "avg"
        ):
            return new
        # Padding or another divisor would scale the bias.
        sides = pool.height, pool.width
        is_mean = not pool.divisor and all(
            isinstance(a, Axis) and a.low == a.high == 0 for a in sides
        )
        is_shared = len(readers[old.operands[0]]) > 1 or old.operands[0] in outputs
        if not is_mean or is_shared or new.size * 2 > layer.size:
            return new
        x, *weights = layer.operands
        smaller = replace(
            layer.kind.conv, height=Axis(new.shape[2], 1), width=Axis(new.shape[3], 1)
        )
        x = PoolWindows(replace(pool, channels=x.shape[CHANNELS]))(x)
        return replace(layer.kind, conv=smaller)(x, *weights)

    return rewrite(outputs, rule)


def undilate(outputs: Sequence[Node]) -> list[Node]:
    """A window of dilation d only ever joins pixels that lie a multiple of d apart.

    So the image is d² smaller ones, each under a plain window, which suits Winograd's algorithm.
    """

    def rule(old: Node, new: Node) -> Node:
        layer = new.kind
        if not (isinstance(layer, Convolve) and layer.algorithm == "auto" and new.rank == 4):
            return new
        if not _gains_from_undilating(conv := layer.conv):
            return new
        (x, *weights), d = new.operands, conv.height.dilation
        n, c, height, width = x.shape
        h, w = math.ceil(height / d), math.ceil(width / d)
        x = reshape(pad(x, (0, w * d - width, 0, h * d - height)), (n, c, h, d, w, d))
        x = reshape(permute(x, (0, 3, 5, 1, 2, 4)), (n * d * d, c, h, w))
        rows, columns = (Axis(size, 3, low=1, high=1) for size in (h, w))
        y = Convolve(replace(conv, batch=n * d * d, height=rows, width=columns))(x, *weights)
        y = permute(reshape(y, (n, d, d, conv.out_channels, h, w)), (0, 3, 4, 1, 5, 2))
        return part(reshape(y, (n, conv.out_channels, h * d, w * d)), everything(new.shape))

    return rewrite(outputs, rule)


def _gains_from_undilating(conv: Convolution) -> bool:
    axes, d = (conv.height, conv.width), conv.height.dilation
    keeps_size = all(axis == Axis(axis.size, 3, 1, d, d, d) for axis in axes)
    is_wide = min(conv.weight_shape[1], conv.out_channels // conv.groups) >= 64  # repays two copies
    # Winograd multiplies 6 times for 4 cells of a side. The direct way does 3 times for each cell.
    share = math.prod(6 * d * math.ceil(axis.size / (4 * d)) / (3 * axis.size) for axis in axes)
    return d > 1 and keeps_size and is_wide and share < 0.45 and conv.padding_mode == "zeros"


class Constants:
    """Works out what depends on constants alone: once, in float64, for graphs of every shape."""

    def __init__(self) -> None:
        self._known: dict[Node, Node] = {}

    def fold(self, outputs: Sequence[Node]) -> list[Node]:
        outputs = self._fold_into_weights(outputs)
        readers, fixed = readers_of(in_order(outputs)), _Fixed()

        def rule(old: Node, new: Node) -> Node:
            is_last = old in outputs or not all(map(fixed, readers[old]))
            if not (old.operands and fixed(old) and is_last and old.dtype == FLOAT):
                return new
            return self._evaluated(old, is_weight=any(_is_weight(old, y) for y in readers[old]))

        return rewrite(outputs, rule)

    def bytes_not_shared(self, outputs: Sequence[Node], folded: Sequence[Node]) -> int:
        """The memory of the constants that `fold` has made for these outputs alone."""
        new = set(in_order(folded)).difference(in_order(outputs), self._known.values())
        return sum(node.nbytes for node in new if isinstance(node.kind, Constant))

    def _evaluated(self, node: Node, is_weight: bool) -> Node:
        """A map, such as a table of positions, may differ for every size, so is not kept."""
        if node in self._known:
            return self._known[node]
        leaves = [x for x in in_order([node]) if isinstance(x.kind, Constant)]
        (wide,) = interpret([node], {x: x.kind.reference().double() for x in leaves})
        constant = Constant(wide.float().contiguous())()
        if is_weight or _is_per_channel(node):
            self._known[node] = constant
        return constant

    def _fold_into_weights(self, outputs: Sequence[Node]) -> list[Node]:
        """A scale or a shift of each channel, as batch norm is, joins the layer before it."""
        readers, fixed = readers_of(in_order(outputs)), _Fixed()

        def rule(old: Node, new: Node) -> Node:
            moving = [i for i, x in enumerate(new.operands) if not fixed(x)]
            if len(moving) != 1 or (new.kind, moving[0]) not in _SCALES:
                return new
            layer, before = new.operands[moving[0]], old.operands[moving[0]]
            is_shared = len(readers[before]) > 1 or before in outputs
            if is_shared or not isinstance(layer.kind, ImageLayer):
                return new
            return self._absorbed(layer, new) if all(map(fixed, layer.operands[1:])) else new

        return rewrite(outputs, rule)

    def _absorbed(self, layer: Node, y: Node) -> Node:
        """The layer with weights and a bias that make it give `y`, if there are any."""
        others = [x for x in y.operands if x is not layer]
        if y.shape != layer.shape or not all(map(_is_per_channel, others)):
            return y
        x, weight, *bias = layer.operands
        channels = layer.shape[CHANNELS]
        per_channel = 1, channels, *[1] * (layer.rank - 2)
        if scale := _SCALES[y.kind, y.operands.index(layer)](*others):
            scale = expand(scale, per_channel)
            # An infinite scale would turn every zero of the input into a NaN.
            if not self._evaluated(scale, is_weight=False).kind.reference().isfinite().all():
                return y
            weight = _scaled_weight(layer, scale)
        old_bias = reshape(bias[0], per_channel) if bias else number(0, FLOAT, layer.rank)
        new_bias = y.kind(*(old_bias if each is layer else each for each in y.operands))
        return layer.kind(x, weight, reshape(expand(new_bias, per_channel), (channels,)))


def _is_weight(node: Node, reader: Node) -> bool:
    return isinstance(reader.kind, ImageLayer) and node in reader.operands[1:]


def _is_per_channel(node: Node) -> bool:
    return node.rank > CHANNELS and node.size == node.shape[CHANNELS]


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


# For a function with a layer at some position: the factor that its other operands scale it by.
_SCALES: dict[tuple[Kind, int], Callable[..., Node | None]] = {
    (ADD, 0): lambda shift: None,
    (ADD, 1): lambda shift: None,
    (SUBTRACT, 0): lambda shift: None,
    (MULTIPLY, 0): lambda factor: factor,
    (MULTIPLY, 1): lambda factor: factor,
    (DIVIDE, 0): lambda divisor: 1 / divisor,
    (multiply_add, 0): lambda factor, shift: factor,
    (multiply_add, 1): lambda factor, shift: factor,
}


def _scaled_weight(layer: Node, factors: Node) -> Node:
    """The weight that makes each of the layer's channels larger by its factor."""
    weight = layer.operands[1]
    if not isinstance(layer.kind, Spread):
        return weight * along(factors, 0, weight.rank)
    # A transposed convolution's has all the input channels first, and then one group's outputs.
    groups, (inputs, outputs, *taps) = layer.kind.conv.groups, weight.shape
    grouped = reshape(weight, (groups, inputs // groups, outputs, math.prod(taps)))
    return reshape(grouped * reshape(factors, (groups, 1, outputs, 1)), weight.shape)
