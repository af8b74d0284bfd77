"""Everything about an operator's call except the numbers in its tensors."""

from dataclasses import dataclass

from convpool.geometry.axis import AdaptiveAxis, Axis

Shape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Convolution:
    batch: int
    in_channels: int
    out_channels: int
    height: Axis
    width: Axis
    groups: int = 1
    padding_mode: str = "zeros"  # or "reflect", "replicate", "circular", "symmetric"

    @property
    def input_shape(self) -> Shape:
        return self.batch, self.in_channels, self.height.size, self.width.size

    @property
    def weight_shape(self) -> Shape:
        channels = self.in_channels // self.groups
        return self.out_channels, channels, self.height.kernel, self.width.kernel

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.out_channels, self.height.outputs, self.width.outputs


@dataclass(frozen=True)
class Pooling:
    batch: int
    channels: int
    height: Axis | AdaptiveAxis
    width: Axis | AdaptiveAxis
    mode: str  # "max", "min" or "avg"
    count_include_pad: bool = True
    divisor: int | None = None

    @property
    def input_shape(self) -> Shape:
        return self.batch, self.channels, self.height.size, self.width.size

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.channels, self.height.outputs, self.width.outputs
