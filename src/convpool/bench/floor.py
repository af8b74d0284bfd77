"""The time that a trial would take if only arithmetic or only memory held it back."""

from functools import cache
from math import prod

import torch

from convpool import cpu
from convpool.bench.families import Pass
from convpool.bench.results import Trial
from convpool.bench.timing import interleave

COPY_SECONDS = 0.02


def floor_seconds(trial: Trial) -> float:
    dtype, threads = getattr(torch, trial.precision), torch.get_num_threads()
    flops, moved, held = work(trial)
    arithmetic = flops / peak_flops(dtype, threads)
    memory = moved * dtype.itemsize / bandwidth(held * dtype.itemsize, threads)
    return max(arithmetic, memory)


def work(trial: Trial) -> tuple[int, int, int]:
    """A trial's FLOPs, the numbers that it must move, and the numbers that it holds at once."""
    case = trial.case
    if trial.timed is Pass.FORWARD:
        return case.flops, case.elements, case.elements
    # Each tensor has a gradient of its own size, and a convolution reads its operands again.
    read_again = prod(case.input_shape) + case.weights if case.operator.has_weights else 0
    return 3 * case.flops, 2 * case.elements + read_again, 2 * case.elements


@cache
def peak_flops(dtype: torch.dtype, threads: int) -> float:
    """Measured once for each thread count, which is here only as part of the cache's key."""
    return cpu.peak_flops(dtype)


@cache
def bandwidth(working_set: int, threads: int) -> float:
    """Bytes read and written a second by a copy that touches `working_set` bytes in all."""
    source = torch.ones(max(working_set // 8, 1), dtype=torch.float32)
    copy = torch.zeros_like(source)
    [times] = interleave([lambda: copy.copy_(source)], COPY_SECONDS)
    return 2 * source.nbytes / min(times)
