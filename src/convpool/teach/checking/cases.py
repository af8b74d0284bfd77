"""Small test cases, their numbers, and the right answers."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convpool import ops

Pair = tuple[int, int]
PAIRS = "size", "window", "stride", "padding", "dilation"
_NAMES = {2: "(H, W)", 3: "(C, H, W)", 4: "(N, C, H, W)"}


@dataclass(frozen=True)
class Style:
    """What a function takes."""

    op: str
    roles: frozenset[str]  # the arguments, by our names for them
    rank: int
    weight_rank: int = 0
    library: str = "tensors"  # or "NumPy arrays", or "lists"
    ints: frozenset[str] = frozenset()  # the roles that may be one number
    pairs: frozenset[str] = frozenset()  # and those that may be two
    tiles: bool = False  # with no stride to go by, the pool steps by its window

    @property
    def is_pool(self) -> bool:
        return "pool" in self.op

    def describe(self) -> str:
        tested = "values and gradients" if self.library == "tensors" else "values alone"
        text = f"{tested}, on {self.library} of shape {_NAMES[self.rank]}"
        if numbers := [role for role in PAIRS if role in self.ints - self.pairs]:
            text += f", with one number for {' and '.join(numbers)}"
        if absent := [role for role in ("stride", "padding") if role not in self.roles]:
            text += f", without {' or '.join(absent)}"
        return text


@dataclass(frozen=True)
class Exercise:
    """A case's numbers, as float64 tensors of four axes. Convolution has a weight, and no mode."""

    x: Tensor
    weight: Any
    bias: Any
    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    mode: str

    def solve(self, library: Any = ops) -> Tensor:
        options = self.stride, self.padding
        if self.mode == "max":
            return library.max_pool2d(self.x, self.window, *options, self.dilation)
        if self.mode == "avg":
            return library.avg_pool2d(self.x, self.window, *options)
        return library.conv2d(self.x, self.weight, self.bias, *options, self.dilation, self.groups)


@dataclass(frozen=True)
class CheckCase:
    size: Pair
    window: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    batch: int = 1
    channels: int = 1  # in each group, as are the kernels
    kernels: int = 1
    groups: int = 1
    has_bias: bool = False
    mode: str = ""
    numbers: str = "positive"  # whole numbers, or else "mixed", "negative" or "fractions"
    dtype: torch.dtype = torch.float32
    gradients: bool = False

    @property
    def cost(self) -> int:
        counts = self.batch, self.channels, self.kernels, self.groups
        return math.prod((*counts, *self.size, *self.window))

    @property
    def is_valid(self) -> bool:
        counts = self.batch, self.channels, self.kernels, self.groups
        if min(*counts, *self.size, *self.window, *self.stride, *self.dilation) < 1:
            return False
        axes = zip(self.size, self.window, self.padding, self.dilation, strict=True)
        return all(
            0 <= p <= (k // 2 if self.mode else 2)
            and (k - 1) * d < n + (0 if self.mode and d > 1 else 2 * p)
            for n, k, p, d in axes
        )

    def problem(self) -> Exercise:
        draw = random.Random(0)
        shape = self.batch, self.groups * self.channels, *self.size
        count = math.prod(shape)
        # No two cells are equal, so that a maximum has one owner and one gradient.
        low = {"positive": 1, "negative": -count}.get(self.numbers, -(count // 2))
        x = torch.tensor(draw.sample(range(low, low + count), count), dtype=torch.float64)
        weight = bias = None
        if not self.mode:
            sizes = self.groups * self.kernels, self.channels, *self.window
            taps = [1, 2, 3, 5, 4, 7, 6] if self.numbers == "positive" else [2, -1, 3, -4, 1, -3, 5]
            values = taps + draw.choices(taps, k=math.prod(sizes))
            weight = x.new_tensor(values[: math.prod(sizes)]).view(sizes)
            bias = x.new_tensor([10 * (k + 1) for k in range(sizes[0])]) if self.has_bias else None
        if self.numbers == "fractions":
            x = x / 7
            weight, bias = (t if t is None else t / 7 for t in (weight, bias))
        options = self.window, self.stride, self.padding, self.dilation, self.groups, self.mode
        return Exercise(x.view(shape), weight, bias, *options)

    def suited_to(self, style: Style) -> "CheckCase":
        """The nearest case that a function of this style can be given."""
        changes: dict[str, Any] = {}
        for role in ("window", "stride", "padding", "dilation"):
            if role in style.roles and role not in style.pairs:
                changes[role] = (getattr(self, role)[0],) * 2
            elif role not in style.roles and role != "window":
                changes[role] = getattr(CheckCase, role)
        if style.tiles:
            changes["stride"] = changes.get("window", self.window)
        if style.is_pool and "mode" not in style.roles:
            changes["mode"] = "avg" if style.op == "avg_pool2d" else "max"
        mode = changes.get("mode", self.mode or "max") if style.is_pool else ""
        changes["mode"] = mode
        if mode == "avg":
            changes["dilation"] = 1, 1
        planes_are_a_batch = style.rank == 3 and style.weight_rank == 2
        has_channels = style.rank > 2 and not planes_are_a_batch
        return replace(
            self,
            **changes,
            batch=self.batch if style.rank == 4 or planes_are_a_batch else 1,
            channels=self.channels if has_channels else 1,
            kernels=self.kernels if style.weight_rank == 4 else 1,
            groups=self.groups if "groups" in style.roles and style.weight_rank == 4 else 1,
            has_bias=self.has_bias and "bias" in style.roles,
        )

    def smaller(self) -> Iterator["CheckCase"]:
        """Cases that are one step simpler."""
        for name in ("batch", "channels", "kernels", "groups"):
            yield replace(self, **{name: getattr(self, name) - 1})
        yield replace(self, has_bias=False)
        yield replace(self, numbers="positive")
        for down, left in ((1, 1), (1, 0), (0, 1)):
            for names in (*zip(PAIRS), ("size", "window")):
                pairs = {name: getattr(self, name) for name in names}
                less: Any = {name: (h - down, w - left) for name, (h, w) in pairs.items()}
                yield replace(self, **less)


def make_cases(style: Style) -> Iterator[list[CheckCase]]:
    """Three rounds: values, then the same in float64, and then gradients."""
    cases = [replace(case, mode=mode) for case in _CASES for mode in ("max", "avg")]
    cases = [case.suited_to(style) for case in cases]
    cases = [case for case in dict.fromkeys(cases) if case.is_valid]
    yield cases
    some = [case for case in cases if case.numbers == "mixed"]
    yield [replace(case, numbers="fractions", dtype=torch.float64) for case in some[:4]]
    if style.library == "tensors":
        yield [replace(case, gradients=True) for case in some]


_CASES = (
    CheckCase((3, 3), (2, 2)),
    CheckCase((3, 3), (3, 3)),
    CheckCase((2, 2), (1, 1), channels=2, kernels=2),
    CheckCase((4, 4), (2, 2), numbers="negative"),
    CheckCase((4, 4), (2, 2), stride=(2, 2), has_bias=True),
    CheckCase((4, 4), (3, 3), padding=(1, 1), numbers="negative"),
    CheckCase((3, 3), (2, 2), padding=(1, 1), has_bias=True),
    CheckCase((4, 4), (3, 3), channels=2, has_bias=True, numbers="mixed"),
    CheckCase((4, 4), (2, 2), kernels=2, has_bias=True, numbers="fractions"),
    CheckCase((3, 3), (2, 2), batch=2, channels=2, kernels=2, has_bias=True),
    CheckCase((3, 5), (2, 2)),
    CheckCase((6, 4), (3, 3), padding=(1, 1), numbers="fractions"),
    CheckCase((4, 4), (1, 2)),
    CheckCase((5, 5), (3, 2), numbers="mixed"),
    CheckCase((4, 6), (2, 3), stride=(1, 2), has_bias=True),
    CheckCase((7, 7), (2, 2), stride=(2, 1), numbers="negative"),
    CheckCase((5, 5), (2, 2), stride=(2, 2), numbers="mixed"),
    CheckCase((6, 6), (3, 3), stride=(2, 2), padding=(1, 1), numbers="mixed"),
    CheckCase((8, 7), (2, 2), stride=(3, 3)),
    CheckCase((4, 4), (3, 3), padding=(0, 1)),
    CheckCase((4, 5), (3, 3), padding=(1, 0), numbers="negative"),
    CheckCase((2, 2), (3, 3), padding=(1, 1)),
    CheckCase((3, 3), (2, 2), padding=(2, 2)),
    CheckCase((6, 6), (5, 5), stride=(2, 2), padding=(2, 2), numbers="negative"),
    CheckCase((9, 9), (4, 4), stride=(4, 4)),
    CheckCase((5, 6), (2, 2), dilation=(2, 1), numbers="mixed"),
    CheckCase((3, 3), (2, 2), channels=2, kernels=2, groups=2, has_bias=True),
    CheckCase(
        (5, 4),
        (3, 2),
        (2, 1),
        (1, 1),
        batch=2,
        channels=3,
        kernels=2,
        has_bias=True,
        numbers="mixed",
    ),
    CheckCase(
        (4, 4), (2, 2), (2, 2), batch=3, channels=2, kernels=3, has_bias=True, numbers="negative"
    ),
)
