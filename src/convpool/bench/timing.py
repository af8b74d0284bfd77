"""Time rival functions in turns, so that a busy or warming machine slows them alike."""

import gc
from collections.abc import Callable, Sequence
from time import perf_counter

FEWEST_ROUNDS = 3


def interleave(rivals: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Call the rivals in turn for about `seconds`, and return each one's list of times."""
    times: list[list[float]] = [[] for _ in rivals]
    deadline = perf_counter() + seconds
    gc.disable()  # a collection would be charged to whichever rival happened to be running
    try:
        while len(times[0]) < FEWEST_ROUNDS or perf_counter() < deadline:
            for rival, own_times in zip(rivals, times, strict=True):
                start = perf_counter()
                rival()
                own_times.append(perf_counter() - start)
    finally:
        gc.enable()
    return times
