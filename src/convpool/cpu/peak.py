"""Measures the most arithmetic that this machine can do: the floor under every kernel's time."""

import time

import numpy as np
import torch

from convpool.cpu.plans import DTYPES
from convpool.simd import Array, Lanes, Recorder, Variable, kernel, loop, repeat, run

CHAINS, TURNS = 12, 1_000_000


@kernel("cl", fixed="l")
def _multiply_add(numbers: Array, *, width: int) -> None:
    lanes = Lanes(0, width)
    sums = [Variable(numbers[chain, lanes]) for chain in range(CHAINS)]
    factor = numbers[CHAINS, lanes]
    with loop(TURNS):
        for total in sums:
            total.add_product(factor, factor)
    for chain, total in enumerate(sums):
        numbers[chain, lanes] = total.value


def peak_flops(dtype: torch.dtype) -> float:
    """Floating-point operations a second, on all of PyTorch's threads."""
    workers = torch.get_num_threads()
    with Recorder(workers) as recorder:
        width = recorder.machine.lanes(DTYPES[dtype])
        numbers = recorder.table("qcl", np.ones((workers, CHAINS + 1, width), DTYPES[dtype]))
        with repeat([workers], parallel=True) as (worker,):
            run(_multiply_add, numbers.at(q=worker), width=width)
        program = recorder.program()
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        program()
        seconds.append(time.perf_counter() - start)
    return 2 * workers * width * CHAINS * TURNS / min(seconds)
