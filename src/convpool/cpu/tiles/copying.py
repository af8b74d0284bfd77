"""`copy` between any two layouts. Transposing in registers makes that nearly as fast as memcpy."""

from convpool.cpu.tiles.axes import cast_roles, fitting_width, full_width, simplify
from convpool.cpu.tiles.elementwise import apply, identity
from convpool.simd import Array, Lanes, Value, View, cover, join, kernel, loop, run, shuffle

# In the kernels below the source is contiguous along u, and the target along v.


def copy(target: View, source: View) -> None:
    """target = source, converting the type if they differ."""
    (target, source), axes = simplify([target, source])
    v = axes[-1:]
    u = next((axis for axis in axes if source.strides.get(axis) == 1), v)
    if u == v or target.strides[v] != 1 or v not in source.shape:
        return apply(identity, target, source)

    others = axes.replace(u, "").replace(v, "")
    target, source = cast_roles([target, source], others + u + v, "auv")
    lanes = min(full_width(target), full_width(source), 16)
    along_u, along_v = target.shape["u"], target.shape["v"]
    width_u, width_v = fitting_width(along_u, lanes), fitting_width(along_v, lanes)
    if along_u == source.strides["v"] < 4:
        run(_deinterleave, target, source, channels=along_u, width=width_v)
    elif along_v == target.strides["u"] < 4:
        run(_interleave, target, source, channels=along_v, width=width_u)
    else:
        # Scratch is in cache. The caller's array may not be, so its rows are walked lengthwise.
        both_long = min(along_u, along_v) >= 2 * lanes
        u_inside = source.buffer.is_argument if both_long else along_u > along_v
        run(_transpose, target, source, widths=(width_u, width_v), u_inside=u_inside)


@kernel("auv", fixed="uv")
def _transpose(target: Array, source: Array, *, widths: tuple[int, int], u_inside: bool) -> None:
    planes, *sizes = target.shape
    outer, inner = (1, 0) if u_inside else (0, 1)
    with (
        loop(planes) as a,
        cover(sizes[outer], widths[outer]) as first,
        cover(sizes[inner], widths[inner]) as second,
    ):
        u, v = (second, first) if u_inside else (first, second)
        _transpose_block(target.from_(a, u, v), source.from_(a, u, v), *widths)
        for row in range(widths[1]):  # too many rows at once for the processor to follow unaided
            source.from_(a, u, v + row).prefetch(ahead=256)


def _transpose_block(target: Array, source: Array, width_u: int, width_v: int) -> None:
    # Shuffles are cheap within each 16 bytes of a register and dear across them. So the loads put
    # several small squares side by side, and the shuffles transpose all of them at once.
    side = min(16 // source.dtype.itemsize, width_u, width_v)
    for u in range(0, width_u, side):
        rows = [
            join([source[0, Lanes(u, side), v] for v in range(row, width_v, side)])
            for row in range(side)
        ]
        for offset, column in enumerate(_transpose_squares(rows)):
            target[0, u + offset, Lanes(0, width_v)] = column


def _transpose_squares(rows: list[Value]) -> list[Value]:
    """Zipping the top half of the rows with the bottom half, log₂ n times, transposes a square."""
    side, width = len(rows), rows[0].type.lanes
    half = side // 2
    for _ in range(half.bit_length()):
        zips = [
            [
                square + start + i // 2 + i % 2 * width
                for square in range(0, width, side)
                for i in range(side)
            ]
            for start in (0, half)
        ]
        rows = [shuffle([rows[r], rows[r + half]], lanes) for r in range(half) for lanes in zips]
    return rows


@kernel("auv", fixed="uv")
def _deinterleave(target: Array, source: Array, *, channels: int, width: int) -> None:
    """RGBRGB… becomes RR…, GG… and BB…"""
    with loop(target.shape[0]) as a, cover(target.shape[2], width) as v:
        pixels = source[a, Lanes(0, channels * width), v]
        for u in range(channels):
            target[a, u, Lanes(v, width)] = shuffle([pixels], range(u, channels * width, channels))


@kernel("auv", fixed="uv")
def _interleave(target: Array, source: Array, *, channels: int, width: int) -> None:
    """RR…, GG… and BB… become RGBRGB…"""
    with loop(target.shape[0]) as a, cover(target.shape[1], width) as u:
        planes = [source[a, Lanes(u, width), v] for v in range(channels)]
        order = [plane * width + pixel for pixel in range(width) for plane in range(channels)]
        target[a, u, Lanes(0, channels * width)] = shuffle(planes, order)
