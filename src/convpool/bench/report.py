"""Results as lines of a table, or as plain data for JSON."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from convpool.bench.families import LOWEST_RATIO, Precision
from convpool.bench.results import Failure, FamilySummary, Measurement, Result, summarise

MALLOC_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
ISA_SETTINGS = ("CONVPOOL_ISA", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY")

# Fixed widths let each row be printed as soon as it is measured.
ROW = "{:<18} {:<13} {:<7} {:>9} {:>9} {:>7} {:>5} {:>5}  {}"
SUMMARY_ROW = "{:<10} {:<7} {:>6} {:>7} {:>6} {:<6} {:>6} {:>7}  {}"
HEADING = ROW.format(
    "case", "layout", "pass", "ours ms", "torch ms", "ratio", "floor", "error", "shape"
)
SUMMARY_HEADING = SUMMARY_ROW.format(
    "family", "pass", "trials", "mean", "target", "", f"<{LOWEST_RATIO}x", "worst", ""
).rstrip()


def conditions(precision: Precision, threads: int, device: str = "cpu") -> dict[str, Any]:
    """What a reader must know to repeat the run."""
    settings = (*MALLOC_SETTINGS, *ISA_SETTINGS)
    machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "convpool": _our_version(),
        "torch": torch.__version__,
        "machine": torch.cuda.get_device_name() if device == "cuda" else machine,
        "threads": threads,
        "dtype": precision,
        "malloc_settings": all(name in os.environ for name in MALLOC_SETTINGS),
        "environment": {name: os.environ[name] for name in settings if name in os.environ},
    }


def _our_version() -> str:
    try:
        return version("convpool")
    except PackageNotFoundError:  # a checkout on PYTHONPATH, beside some other PyTorch
        return "(not installed)"


def title(run: dict[str, Any]) -> str:
    line = "convpool {convpool} beside PyTorch {torch}, {machine}, {dtype}, threads: {threads}"
    malloc = "MALLOC_ settings " + ("on" if run["malloc_settings"] else "off")
    isa = [f"{name}={value}" for name, value in run["environment"].items() if name in ISA_SETTINGS]
    return ", ".join([line.format(**run), malloc, *isa])


def row(result: Result) -> str:
    trial = result.trial
    names = trial.case.name, trial.layout, trial.timed.label
    if isinstance(result, Failure):
        verdict = "FAILED" if result.is_ours else "skipped"
        return ROW.format(*names, verdict, "", "", "", "", f"{trial.case}: {result.reason}")
    times = f"{result.ours * 1e3:.3f}", f"{result.peer * 1e3:.3f}"
    marks = f"{result.ratio:.2f}x", f"{result.share_of_floor:.0%}", f"{result.error:.0e}"
    return ROW.format(*names, *times, *marks, trial.case)


def summary_row(summary: FamilySummary) -> str:
    target = ["-", ""]
    if summary.target is not None:
        target = [f"{summary.target:g}x", "met" if summary.mean >= summary.target else "missed"]
    worst = summary.worst.trial
    return SUMMARY_ROW.format(
        summary.family,
        summary.timed.label,
        len(summary.timings),
        f"{summary.mean:.2f}x",
        *target,
        summary.slow,
        f"{summary.worst.ratio:.2f}x",
        f"{worst.case.name}, {worst.layout}",
    )


def as_data(run: dict[str, Any], results: list[Result]) -> dict[str, Any]:
    return run | {
        "trials": [_result_data(result) for result in results],
        "families": [_summary_data(summary) for summary in summarise(results)],
    }


def _trial_data(trial: Measurement) -> dict[str, Any]:
    case = trial.case
    names = {"family": case.family, "case": case.name, "shape": str(case)}
    return names | {"layout": trial.layout, "pass": trial.timed}


def _result_data(result: Result) -> dict[str, Any]:
    if isinstance(result, Failure):
        return _trial_data(result.trial) | {"failure": result.reason}
    return _trial_data(result.trial) | {
        "ours_ms": result.ours * 1e3,
        "torch_ms": result.peer * 1e3,
        "ratio": result.ratio,
        "floor_ms": result.floor * 1e3,
        "share_of_floor": result.share_of_floor,
        "error": result.error,
        "rounds": result.rounds,
    }


def _summary_data(summary: FamilySummary) -> dict[str, Any]:
    return {
        "family": summary.family,
        "pass": summary.timed,
        "trials": len(summary.timings),
        "geometric_mean": summary.mean,
        "target": summary.target,
        "slow_trials": summary.slow,
        "worst": _result_data(summary.worst),
    }
