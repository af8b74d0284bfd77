"""`total`: sums over some axes of a tile."""

import functools
import operator

from convpool.cpu.tiles.axes import cast_roles, fitting_width, full_width, simplify
from convpool.cpu.tiles.copying import copy
from convpool.simd import (
    Array,
    Lanes,
    Variable,
    View,
    constant,
    cover,
    kernel,
    loop,
    recorder,
    reduce_lanes,
    run,
)

CHAINS = 4  # independent sums, so that one addition need not wait for the last


def total(out: View, x: View, add: bool = False) -> None:
    """out = (or +=) the sum of x over the axes that out lacks: two at most, unless `add`."""
    (x, out), axes = simplify([x, out])
    summed = "".join(axis for axis in axes if axis not in out.shape)
    kept = "".join(axis for axis in axes if axis in out.shape)
    assert add or len(summed) <= 2
    if not summed and not add:
        return copy(out, x)
    x = x.rename(summed, "ZYXWrs"[6 - len(summed) :])
    if not kept or axes[-1] in summed:
        out, x = cast_roles([out, x], kept, "a")
        return run(_sum_along_lanes, out, x, width=full_width(x), add=add)

    target = out
    if not add and not out.contiguous_along(kept[-1]):
        target = recorder().allocate(out.dtype, {axis: out.shape[axis] for axis in kept})
    length = out.shape[kept[-1]]
    width = fitting_width(length, full_width(x))
    block = fitting_width(length, CHAINS * width)
    if add:  # overlapping blocks would add twice
        block = min(block, length & -length)
    views = cast_roles([target, x], kept, "av")
    run(_sum_across_lanes, *views, width=min(width, block), block=block, add=add)
    if target is not out:
        copy(out, target)


@kernel("av arsv", fixed="v")
def _sum_across_lanes(out: Array, x: Array, *, width: int, block: int, add: bool) -> None:
    """Each lane has a sum of its own."""
    with loop(x.shape[0]) as a, cover(x.shape[3], block) as start:
        vectors = [Lanes(start + offset, width) for offset in range(0, block, width)]
        sums = [Variable(constant(0, x.dtype, width)) for _ in vectors]
        with loop(x.shape[1]) as r, loop(x.shape[2]) as s:
            for v, partial in zip(vectors, sums, strict=True):
                partial.value += x[a, r, s, v]
        for v, partial in zip(vectors, sums, strict=True):
            out[a, v] = partial.value + out[a, v] if add else partial.value


@kernel("a ars", fixed="s")
def _sum_along_lanes(out: Array, x: Array, *, width: int, add: bool) -> None:
    """All lanes belong to one sum."""
    length = x.shape[2]
    whole_blocks, whole_vectors = (length // step * step for step in (CHAINS * width, width))
    with loop(x.shape[0]) as a:
        sums = [Variable(constant(0, x.dtype, width)) for _ in range(CHAINS)]
        rest = Variable(constant(0, x.dtype))
        with loop(x.shape[1]) as r:
            with loop(whole_blocks, step=CHAINS * width) as s:
                for chain, partial in enumerate(sums):
                    partial.value += x[a, r, Lanes(s + chain * width, width)]
            with loop(whole_vectors, start=whole_blocks, step=width) as s:
                sums[0].value += x[a, r, Lanes(s, width)]
            with loop(length, start=whole_vectors) as s:
                rest.value += x[a, r, s]
        vector = functools.reduce(operator.add, [partial.value for partial in sums])
        result = reduce_lanes(operator.add, vector) + rest.value
        out[a] = result + out[a] if add else result
