"""The changes of basis in which a convolution becomes an element-by-element product.

Convolving is multiplying polynomials. Instead of multiplying every coefficient by every other, one
can evaluate both polynomials at six points, multiply the six pairs, and interpolate. Along one axis

    four outputs = outputs(inputs(six cells) × taps(three weights))

and in two dimensions each transform is applied down the columns and then along the rows. The
transforms are linear, so the sum over channels can happen in between, as 36 matrix products.

The points are 0, ±A, ±B and infinity. In float32 they give less than half the rounding error of
the customary ±1 and ±2, and ± pairs let each transform share its even and odd halves.
"""

from collections.abc import Callable, Sequence

from convpool.cpu.tiles.axes import fitting_width, full_width
from convpool.cpu.tiles.elementwise import Function, identity
from convpool.simd import Array, Lanes, Value, View, cover, fma, kernel, loop, run

A, B = 5 / 8, 3 / 2
# The denominators of Lagrange's interpolation at 0, ±A and ±B are folded into the weights.
SCALE_0, SCALE_A, SCALE_B = (
    1 / (A * B) ** 2,
    0.5 / (A**4 - (A * B) ** 2),
    0.5 / (B**4 - (A * B) ** 2),
)

Transform = Callable[[Sequence[Value]], list[Value]]


def _at_both_signs(even: Value, odd: Value, point: float) -> list[Value]:
    return [fma(odd, point, even), fma(odd, -point, even)]


def inputs(d: Sequence[Value]) -> list[Value]:
    product, total = (A * B) ** 2, A**2 + B**2
    return [
        fma(d[0], product, fma(d[2], -total, d[4])),
        *_at_both_signs(fma(d[2], -(B**2), d[4]), fma(d[1], -(B**2), d[3]), A),
        *_at_both_signs(fma(d[2], -(A**2), d[4]), fma(d[1], -(A**2), d[3]), B),
        fma(d[1], product, fma(d[3], -total, d[5])),
    ]


def taps(g: Sequence[Value]) -> list[Value]:
    return [
        g[0] * SCALE_0,
        *_at_both_signs(fma(g[2], A**2, g[0]) * SCALE_A, g[1], A * SCALE_A),
        *_at_both_signs(fma(g[2], B**2, g[0]) * SCALE_B, g[1], B * SCALE_B),
        g[2],
    ]


def outputs(m: Sequence[Value]) -> list[Value]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        fma(odd_a, A, odd_b * B),
        fma(even_a, A**2, even_b * B**2),
        fma(odd_a, A**3, fma(odd_b, B**3, m[5])),
    ]


def output_gradients(y: Sequence[Value]) -> list[Value]:
    """The transpose of `outputs`."""
    pairs = (_at_both_signs(fma(y[2], p**2, y[0]), fma(y[3], p**2, y[1]), p) for p in (A, B))
    return [y[0], *(value for pair in pairs for value in pair), y[3]]


def tap_gradients(m: Sequence[Value]) -> list[Value]:
    """The transpose of `taps`."""
    even_a, even_b = (m[1] + m[2]) * SCALE_A, (m[3] + m[4]) * SCALE_B
    return [
        fma(m[0], SCALE_0, even_a + even_b),
        fma(m[1] - m[2], A * SCALE_A, (m[3] - m[4]) * (B * SCALE_B)),
        fma(even_a, A**2, fma(even_b, B**2, m[5])),
    ]


@kernel("abIJv abijv v", fixed="v")
def _transform(
    out: Array,
    x: Array,
    bias: Array | None,
    *,
    function: Transform,
    size: int,
    width: int,
    finish: Function,
) -> None:
    with loop(out.shape[0]) as a, loop(out.shape[1]) as b, cover(out.shape[4], width) as v:
        source, target, lanes = x.from_(a, b, 0, 0, v), out.from_(a, b, 0, 0, v), Lanes(0, width)
        offset = bias[Lanes(v, width)] if bias else None
        columns = [function([source[0, 0, i, j, lanes] for i in range(size)]) for j in range(size)]
        for i, row in enumerate(zip(*columns, strict=True)):
            for j, value in enumerate(function(row)):
                target[0, 0, i, j, lanes] = finish(value if offset is None else value + offset)


def transform(
    function: Transform,
    out: View,
    x: View,
    axes: str,
    bias: View | None = None,
    finish: Function = identity,
) -> None:
    """Transform the squares along i and j. `axes` names two axes of squares, then the lanes'."""
    out, x = out.rename(axes + "ij", "abvIJ"), x.rename(axes, "abv")
    width = fitting_width(out.shape["v"], full_width(out))
    options = {"function": function, "size": x.shape["i"], "width": width, "finish": finish}
    run(_transform, out, x, bias and bias.rename(axes, "abv"), **options)
