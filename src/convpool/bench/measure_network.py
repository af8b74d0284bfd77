"""Run one whole-network workload: check our values, then time us beside every peer."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from convpool.bench.measure import relative_error
from convpool.bench.runtimes import installed_runtimes
from convpool.bench.timing import in_bursts
from convpool.bench.workloads import Outcome, Work, Workload
from convpool.capture import accelerate, freeze

# Rounding grows from layer to layer. It also moves a few values across a ReLU's corner, which
# changes their gradients outright: PyTorch's own two layouts differ by a part in a hundred.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2

COMMAND_EPOCHS = 3
TORCH_LAYOUTS: dict[str, Any] = {
    "torch": torch.contiguous_format,
    "torch channels_last": torch.channels_last,
}


def measure_network(workload: Workload, seconds: float) -> Outcome:
    if workload.work is Work.COMMAND:
        return _measure_command(workload)
    torch.manual_seed(0)
    model, images = workload.build(), torch.randn(workload.input_shape)
    measure = _measure_step if workload.work is Work.STEP else _measure_inference
    return measure(workload, model, images, seconds)


class TrainingStep:
    """The body of a user's loop, on one batch."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.model, self.images = model, images
        self.labels = torch.arange(len(images)) % 10
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def __call__(self) -> Tensor:
        self.optimizer.zero_grad()
        scores = self.model(self.images)
        F.cross_entropy(scores, self.labels).backward()
        self.optimizer.step()
        return scores

    def seeded(self) -> tuple[Tensor, Tensor]:
        """The scores and all the gradients of a step whose dropout is always the same."""
        torch.manual_seed(0)
        scores = self()
        gradients = [p.grad.contiguous() for p in self.model.parameters() if p.grad is not None]
        return scores, parameters_to_vector(gradients)


def _measure_step(workload: Workload, model: nn.Module, images: Tensor, seconds: float) -> Outcome:
    peers = {name: TrainingStep(*pair) for name, pair in _in_both_layouts(model, images).items()}
    expected_scores, expected_gradient = peers["torch"].seeded()
    start = perf_counter()
    ours = TrainingStep(accelerate(model), images)
    scores, gradient = ours.seeded()
    first_call = perf_counter() - start
    error = _checked("scores", relative_error([scores], [expected_scores]), OUTPUT_TOLERANCE)
    distance = float((gradient - expected_gradient).norm() / expected_gradient.norm())
    distance = _checked("gradients", distance, GRADIENT_TOLERANCE)
    return Outcome(workload, *_race(ours, peers, seconds), first_call, error, distance)


@torch.no_grad()
def _measure_inference(
    workload: Workload, model: nn.Module, images: Tensor, seconds: float
) -> Outcome:
    # With its initial statistics a deep network's output hardly depends on its input.
    torch.optim.swa_utils.update_bn([torch.randn(4, *images.shape[1:])], model)
    expected = model.eval()(images)
    start = perf_counter()
    ours = partial(freeze(model, images), images)
    scores = ours()
    first_call = perf_counter() - start
    error = _checked("scores", relative_error([scores], [expected]), OUTPUT_TOLERANCE)
    peers: dict[str, Callable[[], Tensor]] = {
        name: partial(twin, x) for name, (twin, x) in _in_both_layouts(model, images).items()
    }
    peers |= installed_runtimes(model, images)
    for name, peer in peers.items():
        _checked(f"scores from {name}", relative_error([peer()], [expected]), OUTPUT_TOLERANCE)
    return Outcome(workload, *_race(ours, peers, seconds), first_call, error)


def _in_both_layouts(model: nn.Module, images: Tensor) -> dict[str, tuple[nn.Module, Tensor]]:
    anything: Any = model  # PyTorch's annotations of `Module.to` leave out memory_format
    return {
        name: (deepcopy(anything).to(memory_format=layout), images.to(memory_format=layout))
        for name, layout in TORCH_LAYOUTS.items()
    }


def _checked(what: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:  # a NaN fails too
        raise ValueError(f"wrong {what}: relative error {error:.1e}")
    return error


def _race(
    ours: Callable[[], object], peers: dict[str, Any], seconds: float
) -> tuple[float, dict[str, float]]:
    our_time, *peer_times = map(median, in_bursts([ours, *peers.values()], seconds))
    return our_time, dict(zip(peers, peer_times, strict=True))


def _measure_command(workload: Workload) -> Outcome:
    """The times are those of one batch, averaged over the run, compiling included."""
    batch = workload.input_shape[0]
    ours = _train(workload, "triton" if workload.device == "cuda" else "convpool")
    peer = _train(workload, "torch", *workload.peer_options)
    error = abs(ours["train_loss"] / peer["train_loss"] - 1)
    error = _checked("training loss", error, GRADIENT_TOLERANCE)
    peers = {"torch": batch / peer["examples_per_s"]}
    return Outcome(workload, batch / ours["examples_per_s"], peers, error=error)


def _train(workload: Workload, backend: str, *others: str) -> dict[str, float]:
    options = (
        f"--backend {backend} --batch-size {workload.input_shape[0]} --epochs {COMMAND_EPOCHS}"
    )
    command = [sys.executable, "-m", "convpool", "train", *options.split(), *others, "--json"]
    command += ["--device", workload.device]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with TemporaryDirectory() as folder:
        command += ["--out", os.path.join(folder, "run")]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        last_words = run.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"`convpool train --backend {backend}` failed: {last_words}")
    results = json.loads(run.stdout.splitlines()[-1])
    if workload.device == "cuda":  # a whole run is shorter than its start, so take the last epoch
        last_rate = re.findall(r"(?m)^Epoch .* ([\d,]+) examples/s$", run.stdout)[-1]
        results["examples_per_s"] = int(last_rate.replace(",", ""))
    return results
