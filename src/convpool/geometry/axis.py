"""How a window slides along one axis."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Axis:
    """A window of `kernel` taps sliding over `size` cells, padded `low` before, `high` after."""

    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        """The distance that one window covers, from its first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        """The number of places where the window stops."""
        room = self.low + self.size + self.high - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        starts_in_trailing_padding = (count - 1) * self.stride >= self.low + self.size
        return count - starts_in_trailing_padding

    def window(self, output: int) -> range:
        """The cells under one output's window. Those outside `range(size)` are padding."""
        start = output * self.stride - self.low
        return range(start, start + self.span, self.dilation)

    def part(self, outputs: range) -> tuple["Axis", range]:
        """The axis that has only these outputs, and the real cells that it is over."""
        start = outputs.start * self.stride - self.low
        stop = start + (len(outputs) - 1) * self.stride + self.span
        cells = range(max(start, 0), min(stop, self.size))
        high = min(stop - cells.stop, self.high)  # what `ceil_mode` adds is no padding
        return replace(self, size=len(cells), low=cells.start - start, high=high), cells


@dataclass(frozen=True)
class AdaptiveAxis:
    """`size` cells shared among `outputs` windows, whose lengths may differ."""

    size: int
    outputs: int

    def window(self, output: int) -> range:
        """The cells under one output's window."""
        start = output * self.size // self.outputs
        return range(start, -(-(output + 1) * self.size // self.outputs))
