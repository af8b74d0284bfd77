"""The peak memory of training, as the operating system sees it.

PyTorch's own counters would miss our buffers, our compiled code and the compiler itself.
"""

import re
from pathlib import Path

from convpool.bench.sides import training_step
from convpool.bench.workloads import Workload

STEPS = 3  # the first compiles, and the later ones show what it left behind
STATUS, PEAK_RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def check_memory_is_measurable() -> None:
    if not PEAK_RESET.exists():
        raise ValueError(f"--memory needs Linux's {PEAK_RESET}")


def peak_bytes(workload: Workload, side: str) -> int:
    """How far a few steps raise the resident memory of a new process that holds the model."""
    model, inputs = workload.model_and_inputs()
    PEAK_RESET.write_text("5")  # the peak starts again from the present size
    before = _peak_resident_bytes()
    step = training_step(workload, model, inputs, side)
    for _ in range(STEPS):
        step()
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+) kB", STATUS.read_text())
    return int(kilobytes) * 1024
