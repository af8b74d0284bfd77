"""The steps of a network: each makes one value, and passes its gradient on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from convpool.cpu.conv.choosing import convolve, convolve_weight_grad
from convpool.cpu.conv.input_grad import input_grad
from convpool.cpu.conv.problem import Problem
from convpool.cpu.network.activations import With, activate_sum, slope_follows_from_output
from convpool.cpu.network.frame import Frame, apply_everywhere, copy_everywhere
from convpool.cpu.plans import sweeps
from convpool.cpu.pool.pooling import choices_layout, record_pooling
from convpool.geometry import Convolution, Pooling
from convpool.geometry.network import Activation
from convpool.simd import View, dense, recorder


@dataclass(kw_only=True)
class Step(ABC):
    """y = activation(something of x + residual). The fields that are integers number values."""

    x: int
    y: int
    residual: int | None = None
    activation: Activation | None = None

    @abstractmethod
    def forward(self, frame: Frame) -> None: ...

    @abstractmethod
    def backward(self, frame: Frame, exact: bool) -> None:
        """`exact` forbids a Winograd weight gradient."""

    def saves(self, learning: set[int]) -> set[int]:
        """The values that `backward` reads."""
        return {self.y} if self.activation else set()

    def _describe(self, frame: Frame, what: str, how: str = "") -> None:
        parts = [what, *["add"] * (self.residual is not None)]
        parts += [self.activation.name] if self.activation else []
        frame.notes.append(" + ".join(parts) + (how and f": {how}"))


@dataclass(kw_only=True)
class ConvStep(Step):
    """A linear layer is one too, on images of one pixel."""

    conv: Convolution
    weight: int
    bias: int | None
    algorithm: str = "auto"

    def forward(self, frame: Frame) -> None:
        problem = self._problem(frame.views[self.x], frame.views[self.weight], frame.create(self.y))
        if self.activation or self.residual is not None:
            residual = frame.optional(self.residual)
            epilogue = With(activate_sum, self.activation)
            problem = replace(
                problem, epilogue=epilogue, residual=residual and self._groups(residual, "k")
            )
        bias = frame.optional(self.bias)
        how = convolve(problem, bias and self._kernels(bias), self.algorithm)
        recorder().barrier()
        self._describe(frame, "×".join(map(str, self.conv.weight_shape)), how)

    def saves(self, learning: set[int]) -> set[int]:
        needs = {self.x} if {self.weight, self.bias} & learning else set()
        return super().saves(learning) | needs | ({self.weight} if self.x in learning else set())

    def backward(self, frame: Frame, exact: bool) -> None:
        dy = frame.gradient(self.y, self.activation, seen=self.y)
        frame.pass_on(self.residual, dy, shared=False)
        if {self.weight, self.bias} & frame.learning:
            dw = frame.parameter_gradient(self.weight)
            db = None if self.bias not in frame.learning else frame.parameter_gradient(self.bias)  # type: ignore[arg-type]
            problem = self._problem(frame.views[self.x], dw, dy)
            convolve_weight_grad(
                problem, db and self._kernels(db), "direct" if exact else self.algorithm
            )
            recorder().barrier()
        if self.x in frame.learning:
            w, dx = (
                self._kernels(frame.views[self.weight]),
                self._groups(frame.new_term(self.x), "k"),
            )
            input_grad(self.conv, self._groups(dy, "c"), w, None, dx, self.algorithm)
            recorder().barrier()

    def _problem(self, x: View, w: View, y: View) -> Problem:
        return Problem(
            self._groups(x, "c"), self._kernels(w), self._groups(y, "k"), sweeps(self.conv)
        )

    def _groups(self, image: View, channel: str) -> View:
        return image.rename("c", "g").split("g", channel, image.shape["c"] // self.conv.groups)

    def _kernels(self, parameter: View) -> View:
        """A weight comes with the axes of an image, and a bias with the axis c."""
        named = (
            parameter.rename("nhw", "gij") if "n" in parameter.shape else parameter.rename("c", "g")
        )
        return named.split("g", "k", self.conv.out_channels // self.conv.groups)


@dataclass(kw_only=True)
class PoolStep(Step):
    pool: Pooling
    choices: View | None = field(init=False, default=None)

    def forward(self, frame: Frame) -> None:
        pool, x, y = self._planes(frame.views[self.x], frame.create(self.y))
        if pool.mode != "avg" and self.x in frame.learning:
            dtype, length = choices_layout(pool, True, "choices")
            self.choices = frame.keep({"i": length}, dtype)
        how = record_pooling(pool, x, y, self.choices, channels_last=True, backward=False)
        recorder().barrier()
        frame.notes.append(how)

    def backward(self, frame: Frame, exact: bool) -> None:
        pool, dy, dx = self._planes(frame.gradient(self.y), frame.new_term(self.x))
        record_pooling(pool, dy, dx, self.choices, channels_last=True, backward=True)
        recorder().barrier()

    def _planes(self, source: View, target: View) -> tuple[Pooling, View, View]:
        """With the batch innermost, a block of images is one image with that many more planes."""
        if list(target.shape)[-1] != "n":
            return self.pool, source, target
        source, target = (
            v.merge("c", "n").rename("n", "c").with_axis("n") for v in (source, target)
        )
        return replace(self.pool, batch=1, channels=target.shape["c"]), source, target


@dataclass(kw_only=True)
class MapStep(Step):
    """An addition, an activation, or both."""

    def forward(self, frame: Frame) -> None:
        terms = [frame.views[value] for value in (self.x, self.residual) if value is not None]
        apply_everywhere(With(activate_sum, self.activation), frame.create(self.y), *terms)
        self._describe(frame, "elementwise")

    def saves(self, learning: set[int]) -> set[int]:
        return {self._seen} if self.activation else set()

    def backward(self, frame: Frame, exact: bool) -> None:
        dy = frame.gradient(self.y, self.activation, self._seen)
        for value in (self.x, self.residual):
            frame.pass_on(value, dy, shared=self.residual is not None)

    @property
    def _seen(self) -> int:
        return self.y if slope_follows_from_output(self.activation) else self.x


@dataclass(kw_only=True)
class CopyStep(Step):
    """Brings an input into our layout or, if `flatten`, an image into a row of features."""

    flatten: bool = False

    def forward(self, frame: Frame) -> None:
        copy_everywhere(self._like_x(frame, frame.create(self.y)), frame.views[self.x])

    def backward(self, frame: Frame, exact: bool) -> None:
        dy = frame.gradient(self.y)
        if self.flatten:
            copy_everywhere(frame.new_term(self.x), self._like_x(frame, dy))
        else:
            frame.pass_on(self.x, dy, shared=False)

    def _like_x(self, frame: Frame, y: View) -> View:
        if not self.flatten:
            return y
        shape = {axis: frame.shapes[self.x][axis] for axis in "nchw"}
        return View(y.buffer, y.offset, shape, dense(shape))
