"""Groups a network's layers into as few steps as it can."""

import itertools
import math
from collections import Counter
from dataclasses import replace

from convpool.cpu.network.activations import slope_follows_from_output
from convpool.cpu.network.batch_norm import NormStep
from convpool.cpu.network.blocks import BlockSteps
from convpool.cpu.network.frame import FLOAT, Shape
from convpool.cpu.network.steps import ConvStep, CopyStep, MapStep, PoolStep, Step
from convpool.cpu.tiles.axes import ceil_div
from convpool.geometry import Axis, Convolution, Pooling
from convpool.geometry.network import Activation, Add, BatchNorm, Flatten, Node
from convpool.geometry.network_shapes import Fitted
from convpool.simd import recorder


def fuse(fitted: Fitted, shapes: dict[int, Shape], learning: set[int]) -> list[Step]:
    network = fitted.network
    uses = Counter([*network.outputs, *(v for node in network.nodes for v in node.operands)])
    steps: list[Step] = []
    for y, (node, geometry) in enumerate(
        zip(network.nodes, fitted.geometry, strict=True), network.inputs
    ):
        step = _step(node, geometry, y)
        # A value that only this step reads need not exist, if its maker can go on to do this too.
        for maker in [s for s in steps if s.y in (step.x, step.residual) and uses[s.y] == 1][::-1]:
            if merged := _merge(maker, step, y in learning):
                steps = [s for s in steps if s is not maker] + merged
                break
        else:
            steps.append(step)
    return _pool_in_cache(_gather_blocks(steps, shapes, uses), uses)


def _step(node: Node, geometry: Convolution | Pooling | None, y: int) -> Step:
    layer, (x, *others) = node
    assert x is not None
    if isinstance(geometry, Convolution):
        weight, bias = others
        assert weight is not None
        algorithm = getattr(layer, "algorithm", "auto")
        return ConvStep(x=x, y=y, conv=geometry, weight=weight, bias=bias, algorithm=algorithm)
    if isinstance(geometry, Pooling):
        return PoolStep(x=x, y=y, pool=geometry)
    match layer:
        case BatchNorm():
            return NormStep(x=x, y=y, layer=layer, parameters=tuple(others))
        case Flatten():
            return CopyStep(x=x, y=y, flatten=True)
        case Add():
            return MapStep(x=x, y=y, residual=others[0])
    assert isinstance(layer, Activation)
    return MapStep(x=x, y=y, activation=layer)


def _merge(maker: Step, step: Step, learning: bool) -> list[Step]:
    """The steps that do the work of both with less, or none."""
    if isinstance(step, PoolStep) and isinstance(maker, ConvStep) and _commutes(maker, step.pool):
        # Pooling first leaves a quarter of the numbers to activate, and to save for the gradient.
        between = -step.y
        activation = MapStep(x=between, y=step.y, activation=maker.activation)
        return [replace(maker, activation=None), replace(step, y=between), activation]
    if not isinstance(step, MapStep) or isinstance(maker, PoolStep | CopyStep) or maker.activation:
        return []
    if step.residual is not None:
        other = step.x if step.residual == maker.y else step.residual
        return [replace(maker, y=step.y, residual=other)] if maker.residual is None else []
    recomputes = isinstance(maker, NormStep) and maker.residual is None
    if learning and not (recomputes or slope_follows_from_output(step.activation)):
        return []  # the backward pass will need the activation's input
    return [replace(maker, y=step.y, activation=step.activation)]


def _commutes(conv: ConvStep, pool: Pooling) -> bool:
    """Whether activating the maximum is the same as the maximum of the activated, ties included."""
    plain = all(
        isinstance(a, Axis) and a.dilation == 1 and max(a.low, a.high) < a.kernel
        for a in (pool.height, pool.width)
    )
    return (
        plain and pool.mode == "max" and getattr(conv.activation, "name", "") in ("relu", "clamp")
    )


def _gather_blocks(steps: list[Step], shapes: dict[int, Shape], uses: Counter) -> list[Step]:
    """Find the chains of thin layers."""
    chains: list[list[Step]] = []
    for step in steps:
        last = chains[-1][-1] if chains else None
        linked = last and last.y == step.x and uses[step.x] <= 1
        if last and linked and _can_block(last, shapes) and _can_block(step, shapes):
            chains[-1].append(step)
        else:
            chains.append([step])
    size = recorder().machine.lanes(FLOAT)
    return list(
        itertools.chain.from_iterable(
            [BlockSteps(x=chain[0].x, y=chain[-1].y, steps=chain, size=size, order="hwcn")]
            if _gains(chain, size)
            else chain
            for chain in chains
        )
    )


def _pool_in_cache(steps: list[Step], uses: Counter) -> list[Step]:
    """Where a convolution's outputs would overflow the cache, pool a few images' at a time."""
    result: list[Step] = []
    for step in steps:
        maker = result[-1] if result and isinstance(step, PoolStep) else None
        linked = maker and maker.y == step.x and uses[step.x] <= 1 and maker.residual is None
        if linked and isinstance(maker, ConvStep) and (size := _images_in_cache(maker.conv)):
            pair = [result.pop(), step]
            step = BlockSteps(x=pair[0].x, y=step.y, steps=pair, size=size, order="nhwc")
        result.append(step)
    return result


def _images_in_cache(conv: Convolution) -> int:
    """How many make a block, or 0 if blocks would not pay."""
    room, workers = recorder().machine.l2_bytes // FLOAT.itemsize, recorder().workers
    image = math.prod(conv.output_shape[1:])
    size = max(room // 8 // image, 1)
    # With many weights the time goes to arithmetic, which is better off with large tiles.
    light = math.prod(conv.weight_shape) <= room // 64
    return size if light and 2 * image <= room and conv.batch >= 16 * size * workers else 0


def _can_block(step: Step, shapes: dict[int, Shape]) -> bool:
    machine = recorder().machine
    cells = max(math.prod(shapes[v].values()) // shapes[v]["n"] for v in (step.x, step.y))
    if step.residual is not None or cells * machine.vector_bytes > 2 * machine.l2_bytes:
        return False
    if isinstance(step, ConvStep):  # each weight must be used often within a block
        conv = step.conv
        return conv.height.outputs * conv.width.outputs >= 16 and min(conv.weight_shape[:2]) <= 24
    return isinstance(step, PoolStep | MapStep)


def _gains(chain: list[Step], size: int) -> bool:
    convs = [step.conv for step in chain if isinstance(step, ConvStep)]
    if len(chain) < 2 or not any(c.out_channels % size or c.out_channels <= 16 for c in convs):
        return False
    workers = recorder().workers
    rounds = ceil_div(ceil_div(convs[0].batch, size), workers)
    return convs[0].batch >= 0.8 * rounds * workers * size
