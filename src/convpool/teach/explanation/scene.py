"""What there is to draw for one operator at one setting. The page and the GIF both draw this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from convpool.geometry import Axis

Index = tuple[int, ...]
Axes = tuple[Axis, Axis]

LONGEST_SIDE = 20  # cells, padding included
MOST_TERMS = 20_000


class TooLarge(ValueError):
    """More numbers than can be read on a page."""


@dataclass
class ShownGrid:
    """One plane of numbers. A scene numbers its cells, and this grid's begin at `first`."""

    name: str
    role: str  # "input", "kernel" or "output", for the colour; a gradient has its tensor's
    first: int
    height: int
    width: int
    padding: list[int]  # the cells that are padding


@dataclass
class Line:
    """`before`, the `terms` with `joint` between them, and `after`. A term multiplies its cells."""

    label: str
    terms: list[tuple[int, ...]]
    after: str
    before: str = ""
    joint: str = " + "


@dataclass
class Moment:
    """The story of one cell. It lights every cell in its lines, and `also` others."""

    cell: int
    title: str
    lines: list[Line]
    conclusion: str
    also: list[int] = field(default_factory=list)
    winners: list[int] = field(default_factory=list)  # the cells that a maximum chose


@dataclass
class Column:
    heading: str
    grids: list[ShownGrid]


@dataclass
class Perspective:
    key: str  # "forward", "backward", "kernel" or "sums"
    name: str
    caption: str
    columns: list[Column]
    steps: list[Moment]


@dataclass
class ShownArray:
    """A tensor as drawn: its planes, and the cell at each index. Padding has indices too."""

    name: str
    grids: dict[Index, ShownGrid]
    cells: dict[Index, int]
    indices: list[Index]  # without the padding

    def column(self, heading: str) -> Column:
        return Column(heading, list(self.grids.values()))

    def at(self, index: Index) -> str:
        return subscript(self.name, index)


@dataclass
class Scene:
    formula: list[str]  # for the output's size: in symbols, and then filled in
    texts: list[str] = field(default_factory=list)  # of every cell
    values: list[float] = field(default_factory=list)  # the same, before rounding
    views: list[Perspective] = field(default_factory=list)

    def add(
        self, name: str, role: str, tensor: Tensor, axes: Axes | None = None, fill: str = ""
    ) -> ShownArray:
        """Give cells to `tensor`'s planes, and to the padding of `axes`, which shows `fill`."""
        if tensor.dim() == 1:  # each bias is a grid of its own
            planes = self.add(name, role, tensor[:, None, None])
            cells = {index[:1]: cell for index, cell in planes.cells.items()}
            return ShownArray(name, planes.grids, cells, list(cells))
        indices = list(product(*map(range, tensor.shape)))
        values = dict(zip(indices, tensor.flatten().tolist(), strict=True))
        rows, columns = map(padded, axes) if axes else map(range, tensor.shape[-2:])
        array = ShownArray(name, {}, {}, indices)
        for plane in product(*map(range, tensor.shape[:-2])):
            grid = ShownGrid(
                subscript(name, plane), role, len(self.texts), len(rows), len(columns), []
            )
            array.grids[plane] = grid
            for i, j in product(rows, columns):
                index = (*plane, i, j)
                array.cells[index] = len(self.texts)
                if index not in values:
                    grid.padding.append(len(self.texts))
                self.texts.append(number(values[index]) if index in values else fill)
                self.values.append(values.get(index, 0))
        return array

    def text(self, array: ShownArray, index: Index) -> str:
        return self.texts[array.cells[index]]

    def equation(self, array: ShownArray, index: Index) -> str:
        return f"{array.at(index)} = {self.text(array, index)}"


def padded(axis: Axis) -> range:
    return range(-axis.low, axis.size + max(axis.high, 0))


def subscript(name: str, index: Index) -> str:
    return f"{name}[{', '.join(map(str, index))}]"


def number(value: float) -> str:
    """Three significant digits, or all the whole ones, without what rounding leaves of a zero.

    >>> [number(value) for value in (-2.0, 1 / 9, 1234.567, 12.25, 0.1 + 0.2 - 0.3)]
    ['−2', '0.111', '1235', '12.25', '0']
    """
    value = round(value, 12) + 0.0  # adding zero turns −0 into 0
    if value == round(value, 2) and abs(value) < 1e6:  # short enough to give exactly
        text = f"{value:.8g}"
    else:
        text = f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
    return text.replace("-", "−").replace("inf", "∞")


def bracketed(text: str) -> str:
    return f"({text})" if text.startswith("−") else text


def check_size(axes: Axes, terms: int, plane: str = "input") -> None:
    height, width = (len(padded(axis)) for axis in axes)
    if max(height, width) > LONGEST_SIDE:
        raise TooLarge(
            f"the {plane} is {height}×{width} with its padding, too large to draw: up to "
            f"{LONGEST_SIDE}×{LONGEST_SIDE} fits. Use a small patch of the input, such as 8×8"
        )
    if terms > MOST_TERMS:
        raise TooLarge(
            f"the sums have {terms:,} terms, too many to write out: up to {MOST_TERMS:,} fit. "
            "Use fewer channels, a smaller input or a smaller kernel"
        )


def sliding_formula(axes: Axes) -> list[str]:
    return _formula(
        "⌊(size + 2·padding − dilation·(kernel − 1) − 1) / stride⌋ + 1",
        [
            f"⌊({a.size} + {_sides(a)} − {a.dilation}·({a.kernel} − 1) − 1) / {a.stride}⌋ + 1"
            f" = {a.outputs}"
            for a in axes
        ],
    )


def spreading_formula(axes: Axes) -> list[str]:
    """For a transposed convolution, whose output is the plane that `axes` slide over."""
    extras = [a.size + a.low + a.high - (a.outputs - 1) * a.stride - a.span for a in axes]
    return _formula(
        "(size − 1)·stride − 2·padding + dilation·(kernel − 1) + 1"
        + " + output padding" * any(extras),
        [
            f"({a.outputs} − 1)·{a.stride} − {_sides(a)} + {a.dilation}·({a.kernel} − 1) + 1"
            f"{f' + {extra}' * any(extras)} = {a.size}"
            for a, extra in zip(axes, extras, strict=True)
        ],
    )


def _sides(axis: Axis) -> str:
    return f"2·{axis.low}" if axis.low == axis.high else f"({axis.low} + {axis.high})"


def _formula(symbols: str, filled: Sequence[str]) -> list[str]:
    height, width = filled
    if height == width:
        return [symbols, f"height = width = {height}"]
    return [symbols, f"height = {height}", f"width = {width}"]
