"""Time rival functions in turns, so that a busy or warming machine slows them alike."""

import gc
from collections.abc import Callable, Sequence
from time import perf_counter, process_time, sleep

import torch

FEWEST_ROUNDS = 3
CALLS_BETWEEN_EVENTS = 10
PATIENCE_SECONDS = 3.0
LONG_CALL_SECONDS = 0.1  # beside this, waking threads and filling caches cost nothing


def interleave(
    rivals: Sequence[Callable[[], object]], seconds: float, fewest: int = FEWEST_ROUNDS
) -> list[list[float]]:
    """Call the rivals in turn for about `seconds`, and return each one's list of times."""
    times: list[list[float]] = [[] for _ in rivals]
    deadline = perf_counter() + seconds
    gc.disable()  # a collection would be charged to whichever rival happened to be running
    try:
        while len(times[0]) < fewest or perf_counter() < deadline:
            for rival, own_times in zip(rivals, times, strict=True):
                start = perf_counter()
                rival()
                own_times.append(perf_counter() - start)
    finally:
        gc.enable()
    return times


def interleave_on_gpu(rivals: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Like `interleave`, by CUDA events around a few calls.

    A call's time is its kernels' or, if Python cannot keep the GPU busy, that of starting them.
    """
    times: list[list[float]] = [[] for _ in rivals]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    deadline = perf_counter() + seconds
    while len(times[0]) < FEWEST_ROUNDS or perf_counter() < deadline:
        for rival, own_times in zip(rivals, times, strict=True):
            start.record()
            for _ in range(CALLS_BETWEEN_EVENTS):
                rival()
            end.record()
            end.synchronize()
            own_times.append(start.elapsed_time(end) / 1e3 / CALLS_BETWEEN_EVENTS)
    return times


def timer_for(device: str) -> Callable[..., list[list[float]]]:
    return interleave_on_gpu if device == "cuda" else interleave


def in_bursts(rivals: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Like `interleave`, but each turn is a burst of calls, as a loop over batches would make.

    Rivals may have thread pools of their own, which go on spinning after a call. So a burst starts
    only when the process is quiet, and its first fifth, while its threads wake, is not counted.
    """
    times: list[list[float]] = [[] for _ in rivals]
    burst = seconds / FEWEST_ROUNDS / len(rivals)
    for _ in range(FEWEST_ROUNDS):
        for rival, own_times in zip(rivals, times, strict=True):
            _wait_for_quiet()
            own_times += _burst(rival, burst)
    return times


def _burst(rival: Callable[[], object], seconds: float) -> list[float]:
    [[first]] = interleave([rival], 0, fewest=1)
    if first > LONG_CALL_SECONDS:
        return [first, *interleave([rival], seconds - first, fewest=0)[0]]
    [calls] = interleave([rival], seconds - first, fewest=2)
    return calls[len(calls) // 5 :]


def _wait_for_quiet(pause: float = 0.01) -> None:
    deadline = perf_counter() + PATIENCE_SECONDS
    while perf_counter() < deadline:
        before = process_time()
        sleep(pause)
        if process_time() - before < pause / 10:
            return


def warm_threads(steady_seconds: float = 0.1) -> None:
    """Keep PyTorch's threads busy until the system has given each a core of its own.

    New threads can share a core for a second or two, and meanwhile a parallel call that needs
    microseconds waits for the scheduler's next tick, which is milliseconds away.
    """
    numbers = torch.zeros(torch.get_num_threads() * 2**16)  # enough for every thread to get some
    start = last_stall = now = perf_counter()
    while now - last_stall < steady_seconds and now - start < PATIENCE_SECONDS:
        numbers.add_(1)
        before, now = now, perf_counter()
        if now - before > 1e-3:
            last_stall = now
