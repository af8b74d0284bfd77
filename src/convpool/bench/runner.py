"""Run trials in a second process, because PyTorch crashes on a few odd shapes.

We and PyTorch share that process and its threads. A crash costs one row of the table.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from multiprocessing import get_context, parent_process
from multiprocessing.context import BaseContext
from threading import Thread
from typing import Any

import torch

from convpool.bench.measure import measure, run_peer_alone
from convpool.bench.measure_network import measure_network
from convpool.bench.memory import peak_bytes
from convpool.bench.outcomes import Outcome
from convpool.bench.results import Failure, Measurement, Result, one_line
from convpool.bench.sides import SIDES
from convpool.bench.timing import warm_threads
from convpool.bench.workloads import Work, Workload

SPAWN = get_context("spawn")  # a plain fork would inherit a thread pool whose threads are gone


def run_trials(trials: Iterable[Measurement], seconds: float, threads: int) -> Iterator[Result]:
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


def run_workloads(
    workloads: Sequence[Workload], seconds: float, threads: int, with_memory: bool = False
) -> Iterator[Outcome]:
    """Each gets a new process, which finds no kernel compiled and leaves no memory behind."""
    context = _having_imported({workload.network.package for workload in workloads})

    def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
        with _worker(threads, context) as worker:
            return worker.submit(function, *arguments).result()

    for workload in workloads:
        try:
            outcome = in_new_process(measure_network, workload, seconds)
            if with_memory and workload.work is Work.STEP:
                peaks = {side: in_new_process(peak_bytes, workload, side) for side in SIDES}
                outcome = replace(outcome, peak_bytes=peaks)
        except Exception as error:  # one bad network should not cost the rest of the run
            outcome = Outcome(workload, failure=one_line(error))
        yield outcome


def _having_imported(packages: set[str]) -> BaseContext:
    """Imports take seconds, so workers are forked from a server that has done nothing else."""
    if sys.platform != "linux":
        return SPAWN
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", *packages - {""}])
    return context


def _worker(threads: int, context: BaseContext = SPAWN) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, context, _prepare, (threads,))


def _prepare(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback
    os.dup2(2, 1)  # what a peer prints must not land in the table or the JSON
    Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    warm_threads()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for trials for ever."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _attempt(trial: Measurement, seconds: float) -> Result:
    try:
        return measure(trial, seconds)
    except Exception as error:  # one bad trial should not cost the rest of the run
        return Failure(trial, one_line(error))


def _blame(trial: Measurement, seconds: float, threads: int) -> Failure:
    """A crash counts as ours unless PyTorch also crashes alone."""
    with _worker(threads) as worker:
        outcome = worker.submit(run_peer_alone, trial, seconds).exception()
    if isinstance(outcome, BrokenProcessPool):
        return Failure(trial, "PyTorch crashes on this shape", is_ours=False)
    return Failure(trial, "the process crashed, and PyTorch alone does not")
