"""Run one trial: make its data, check our values, then time us beside PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import convpool
from convpool.bench.cases import Shape
from convpool.bench.families import Device, Layout, Precision, TimedPass
from convpool.bench.floor import floor_seconds
from convpool.bench.results import Failure, Measurement, Result, Timing
from convpool.bench.timing import interleave, timer_for

# Relative to a result's largest value. Rounding stays well below; a misplaced tap is far above.
TOLERANCE = {Precision.FLOAT32: 5e-5, Precision.FLOAT64: 1e-11}

MEMORY_FORMATS = {
    Layout.CONTIGUOUS: torch.contiguous_format,
    Layout.CHANNELS_LAST: torch.channels_last,
}

Outputs = Sequence[Tensor]


@dataclass(frozen=True)
class Data:
    operands: list[Tensor]  # the input, then any weight and bias
    upstream: Tensor | None  # the output's gradient, if gradients are wanted

    def exact(self) -> "Data":
        """The same numbers in contiguous float64, where PyTorch is at its most dependable."""

        def widen(tensor: Tensor) -> Tensor:
            copy = tensor.new_empty(tensor.shape, dtype=torch.float64).copy_(tensor.detach())
            return copy.requires_grad_(tensor.requires_grad)

        upstream = None if self.upstream is None else widen(self.upstream)
        return Data([widen(operand) for operand in self.operands], upstream)


def random_data(trial: Measurement) -> Data:
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Shape) -> Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, trial.precision))
        if len(shape) == 4:
            tensor = tensor.to(memory_format=MEMORY_FORMATS[trial.layout])
        return tensor.uniform_(-1, 1, generator=generator).to(trial.device)

    case = trial.case
    shapes = [case.input_shape]
    if case.operator.has_weights:
        shapes += [case.weight_shape, (case.out_channels,)]
    backward = trial.timed is TimedPass.BACKWARD
    operands = [draw(shape).requires_grad_(backward) for shape in shapes]
    return Data(operands, draw(case.output_shape) if backward else None)


def _options(library: ModuleType, trial: Measurement) -> dict[str, Any]:
    on_triton = library is convpool and trial.device is Device.CUDA
    return trial.case.options | ({"algorithm": "triton"} if on_triton else {})


def contender(library: ModuleType, trial: Measurement, data: Data) -> Callable[[], Outputs]:
    """The work to be timed: a call of the public function, then any gradients."""
    forward = partial(
        getattr(library, trial.case.operator), *data.operands, **_options(library, trial)
    )

    def run() -> Outputs:
        output = forward()
        if data.upstream is None:
            return [output]
        return [output, *torch.autograd.grad(output, data.operands, data.upstream)]

    return run


@torch.no_grad()
def relative_error(actual: Outputs, expected: Outputs) -> float:
    """The worst difference, over the largest expected value of its tensor. A NaN is infinite."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return float("inf")
    pairs = zip(actual, expected, strict=True)
    differences = torch.tensor([(ours - theirs).abs_().amax().item() for ours, theirs in pairs])
    scales = torch.tensor([tensor.abs().amax().item() for tensor in expected])
    if len(scales) > 2:
        # A lone bias gradient may cancel to nearly zero. It is a sum like the weight gradient's,
        # so the two share a scale.
        scales[2:] = scales[2:].max()
    errors = differences / scales.clamp(min=torch.finfo().tiny)
    return errors.nan_to_num(nan=float("inf"), posinf=float("inf")).max().item()


def measure(trial: Measurement, seconds: float, library: ModuleType = convpool) -> Result:
    """Check `library` against PyTorch, and time both for about `seconds` if it is right."""
    data, tolerance = random_data(trial), TOLERANCE[trial.precision]
    if trial.device is Device.CUDA:
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        function = getattr(convpool, trial.case.operator)
        plan = convpool.plan(function, *data.operands, **_options(convpool, trial))
        if plan.backend != "convpool":
            return Failure(trial, plan.summary, is_ours=False)
    ours, peer = contender(library, trial, data), contender(functional, trial, data)
    error = relative_error(ours(), peer())  # these first calls also compile and warm up
    if error > tolerance:
        # PyTorch's own float32 sums drift on large planes, so float64 has the last word.
        error = relative_error(ours(), contender(functional, trial, data.exact())())
    if error > tolerance:
        return Failure(trial, f"wrong values: relative error {error:.1e}")
    # While the heap is still growing, whoever goes first pays for the fresh pages.
    timer_for(trial.device)([ours, peer], 0)
    our_times, peer_times = timer_for(trial.device)([ours, peer], seconds)
    floor = floor_seconds(trial)
    return Timing(trial, median(our_times), median(peer_times), floor, error, len(our_times))


def run_peer_alone(trial: Measurement, seconds: float) -> None:
    """Repeat a trial without us, to learn whether a crash was PyTorch's."""
    interleave([contender(functional, trial, random_data(trial))], seconds)
