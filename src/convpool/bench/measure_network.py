"""Run one whole-network workload: check our values, then time us beside every peer."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from statistics import median
from time import perf_counter

import torch
from torch import Tensor, nn

import convpool
from convpool.bench.measure import relative_error
from convpool.bench.measure_command import measure_command
from convpool.bench.outcomes import OURS, Outcome, checked
from convpool.bench.results import one_line
from convpool.bench.runtimes import INEXACT_RUNTIMES, RUNTIMES, Predictor, exporter
from convpool.bench.sides import TORCH_LAYOUTS, in_layout, training_step
from convpool.bench.steps import float_tensors
from convpool.bench.timing import in_bursts
from convpool.bench.weights import settle_statistics
from convpool.bench.workloads import Work, Workload

# Rounding grows from layer to layer. It also moves a few values across a ReLU's corner, which
# changes their gradients outright: PyTorch's own two layouts differ by a part in a hundred.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2
# In the deepest networks PyTorch's float32 itself misses those. Then float64 decides, and we may be
# this many times as far from it as PyTorch is.
TIMES_TORCHS_ERROR = 4

Tensors = Sequence[Tensor]


def measure_network(workload: Workload, seconds: float) -> Outcome:
    if workload.work is Work.COMMAND:
        return measure_command(workload)
    measure = _measure_step if workload.work is Work.STEP else _measure_inference
    return measure(workload, *workload.model_and_inputs(), seconds)


def _measure_step(workload: Workload, model: nn.Module, inputs: Tensors, seconds: float) -> Outcome:
    def first_step(
        model: nn.Module, inputs: Tensors, side: str
    ) -> tuple[Predictor, Tensors, Tensors]:
        step = training_step(workload, model, inputs, side)
        torch.manual_seed(0)  # so that every side drops the same cells
        outputs = [output.detach() for output in step()]
        return step, outputs, [p.grad for p in model.parameters() if p.grad is not None]

    peers = {side: first_step(deepcopy(model), inputs, side) for side in TORCH_LAYOUTS}
    _, expected_outputs, expected_gradients = peers["torch"]
    start = perf_counter()
    ours, outputs, gradients = first_step(model, inputs, OURS)
    first_call = perf_counter() - start

    exact = cache(lambda: first_step(*_in_float64(*workload.model_and_inputs()), "torch"))
    error = _checked_outputs(outputs, expected_outputs, lambda: exact()[1])
    gradient_error = _checked_gradients(gradients, expected_gradients, lambda: exact()[2])
    times = _race({OURS: ours} | {side: step for side, (step, *_) in peers.items()}, seconds)
    return Outcome(workload, times.pop(OURS), times, first_call, error, gradient_error)


@torch.no_grad()
def _measure_inference(
    workload: Workload, model: nn.Module, inputs: Tensors, seconds: float
) -> Outcome:
    settle_statistics(model, workload.input_shape)
    expected = _predict(model, inputs)
    exact = cache(lambda: _predict(*_in_float64(deepcopy(model), inputs)))
    start = perf_counter()
    ours = partial(_predict, convpool.freeze(model, tuple(inputs)), inputs)
    outputs = ours()
    first_call = perf_counter() - start
    error = _checked_outputs(outputs, expected, exact)

    peers, inexact_errors, absent = {}, {}, {}
    for name, load in _inference_peers(model, inputs).items():
        try:
            peer = load()
            if name in INEXACT_RUNTIMES:
                inexact_errors[name] = _worst_error(peer(), expected)
            else:
                _checked_outputs(peer(), expected, exact)
            peers[name] = peer
        except Exception as failure:  # a peer that cannot run this network is no fault of ours
            absent[name] = one_line(failure)
    times = _race({OURS: ours} | peers, seconds)
    inexact = {name: (times.pop(name), error) for name, error in inexact_errors.items()}
    return Outcome(workload, times.pop(OURS), times, first_call, error, None, inexact, absent)


def _inference_peers(model: nn.Module, inputs: Tensors) -> dict[str, Callable[[], Predictor]]:
    """How to load each one."""

    def load_torch(side: str) -> Predictor:
        return partial(_predict, *in_layout(deepcopy(model), inputs, side))

    export = exporter(model, inputs)
    runtimes = {name: partial(load, export, inputs) for name, load in RUNTIMES.items()}
    return {**{side: partial(load_torch, side) for side in TORCH_LAYOUTS}, **runtimes}


def _predict(model: nn.Module, inputs: Tensors) -> list[Tensor]:
    return float_tensors(model(*inputs))


def _in_float64(model: nn.Module, inputs: Tensors) -> tuple[nn.Module, Tensors]:
    return model.double(), [x.double() if x.is_floating_point() else x for x in inputs]


def _worst_error(actual: Tensors, expected: Tensors) -> float:
    return max(relative_error([x], [y]) for x, y in zip(actual, expected, strict=True))


def _distance(actual: Tensors, expected: Tensors) -> float:
    """Between all the numbers of each as one vector, over the expected one's length."""
    differences = torch.stack([(x - y).norm() for x, y in zip(actual, expected, strict=True)])
    return float(differences.norm() / torch.stack([y.norm() for y in expected]).norm())


def _checked_values(
    what: str,
    error_of: Callable[[Tensors, Tensors], float],
    tolerance: float,
    actual: Tensors,
    torchs: Tensors,
    exact: Callable[[], Tensors],
) -> float:
    if (error := error_of(actual, torchs)) <= tolerance:
        return error
    if not all(tensor.isfinite().all() for tensor in torchs):
        raise ValueError(f"PyTorch's own {what} are not finite with random weights")
    return checked(what, error_of(actual, exact()), TIMES_TORCHS_ERROR * error_of(torchs, exact()))


_checked_outputs = partial(_checked_values, "scores", _worst_error, OUTPUT_TOLERANCE)
_checked_gradients = partial(_checked_values, "gradients", _distance, GRADIENT_TOLERANCE)


def _race(rivals: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    return dict(zip(rivals, map(median, in_bursts(list(rivals.values()), seconds)), strict=True))
