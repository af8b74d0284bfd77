"""Run trials in a second process, because PyTorch crashes on a few odd shapes.

We and PyTorch share that process and its threads. A crash costs one row of the table.
"""

import os
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context, parent_process
from threading import Thread

import torch

from convpool.bench.measure import measure, run_peer_alone
from convpool.bench.measure_network import measure_network
from convpool.bench.results import Failure, Result, Trial
from convpool.bench.timing import warm_threads
from convpool.bench.workloads import Outcome, Workload


def run_trials(trials: Iterable[Trial], seconds: float, threads: int) -> Iterator[Result]:
    """Each trial's result, as soon as it is known."""
    worker = _worker(threads)
    try:
        for trial in trials:
            try:
                yield worker.submit(_attempt, trial, seconds).result()
            except BrokenProcessPool:
                yield _blame(trial, seconds, threads)
                worker = _worker(threads)
    finally:
        worker.shutdown()


def run_workloads(workloads: Iterable[Workload], seconds: float, threads: int) -> Iterator[Outcome]:
    """Each gets a new process, so that its first call finds no kernel compiled by another."""
    for workload in workloads:
        with _worker(threads) as worker:
            future = worker.submit(measure_network, workload, seconds)
            error = future.exception()
        yield Outcome(workload, failure=_one_line(error)) if error else future.result()


def _worker(threads: int) -> ProcessPoolExecutor:
    # A forked child would inherit a thread pool whose threads are gone.
    return ProcessPoolExecutor(1, get_context("spawn"), _prepare, (threads,))


def _prepare(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback
    Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    warm_threads()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for trials for ever."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _attempt(trial: Trial, seconds: float) -> Result:
    try:
        return measure(trial, seconds)
    except Exception as error:  # one bad trial should not cost the rest of the run
        return Failure(trial, _one_line(error))


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _blame(trial: Trial, seconds: float, threads: int) -> Failure:
    """A crash counts as ours unless PyTorch also crashes alone."""
    with _worker(threads) as worker:
        outcome = worker.submit(run_peer_alone, trial, seconds).exception()
    if isinstance(outcome, BrokenProcessPool):
        return Failure(trial, "PyTorch crashes on this shape", is_ours=False)
    return Failure(trial, "the process crashed, and PyTorch alone does not")
