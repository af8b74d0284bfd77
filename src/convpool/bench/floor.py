"""The time that a trial would take if only arithmetic or only memory held it back."""

from functools import cache
from math import prod

import torch

from convpool import cpu
from convpool.bench.families import TimedPass
from convpool.bench.results import Measurement
from convpool.bench.timing import timer_for

COPY_SECONDS = 0.02
GPU_MATRIX_SIDE = 4096  # a product this large runs near a GPU's peak


def floor_seconds(trial: Measurement) -> float:
    dtype, threads = getattr(torch, trial.precision), torch.get_num_threads()
    flops, moved, held = work(trial)
    arithmetic = flops / peak_flops(dtype, threads, trial.device)
    memory = moved * dtype.itemsize / bandwidth(held * dtype.itemsize, threads, trial.device)
    return max(arithmetic, memory)


def work(trial: Measurement) -> tuple[int, int, int]:
    """A trial's FLOPs, the numbers that it must move, and the numbers that it holds at once."""
    case = trial.case
    if trial.timed is TimedPass.FORWARD:
        return case.flops, case.elements, case.elements
    # Each tensor has a gradient of its own size, and a convolution reads its operands again.
    read_again = prod(case.input_shape) + case.weights if case.operator.has_weights else 0
    return 3 * case.flops, 2 * case.elements + read_again, 2 * case.elements


@cache
def peak_flops(dtype: torch.dtype, threads: int, device: str) -> float:
    """Measured once for each thread count, which is here only as part of the cache's key."""
    if device == "cpu":
        return cpu.peak_flops(dtype)
    square = torch.rand(GPU_MATRIX_SIDE, GPU_MATRIX_SIDE, dtype=dtype, device=device)
    [times] = timer_for(device)([lambda: square @ square], 0)
    return 2 * GPU_MATRIX_SIDE**3 / min(times)


@cache
def bandwidth(working_set: int, threads: int, device: str) -> float:
    """Bytes read and written a second by a copy that touches `working_set` bytes in all."""
    source = torch.ones(max(working_set // 8, 1), dtype=torch.float32, device=device)
    copy = torch.zeros_like(source)
    [times] = timer_for(device)([lambda: copy.copy_(source)], COPY_SECONDS)
    return 2 * source.nbytes / min(times)
