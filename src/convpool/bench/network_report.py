"""Whole networks' outcomes as lines of a table, or as plain data for JSON."""

from typing import Any

from convpool.bench.outcomes import OURS, Mean, Outcome, means
from convpool.bench.workloads import Workload

COLUMNS = "{:>9} {:>9} {:>7} {:>6} {:<6} {:>7} {:>5} {:>5}  {}"
MEAN_ROW = "{:<9} {:>8} {:>7} {:>6} {:<6} {:>7} {:>6} {:<6}  {}"
MEAN_HEADING = MEAN_ROW.format("work", "networks", "mean", "target", "", "worst", "target", "", "")


class Table:
    """Its widths are known beforehand, so each row can be printed as soon as it is measured."""

    def __init__(self, workloads: list[Workload]) -> None:
        self.name_width = max(len(workload.name) for workload in workloads)

    def heading(self) -> str:
        titles = "ours ms", "peer ms", "ratio", "target", "", "first s", "error", "grad"
        return f"{'case':<{self.name_width}} {COLUMNS.format(*titles, 'peers, ms')}"

    def row(self, outcome: Outcome) -> str:
        name = outcome.workload.name.ljust(self.name_width)
        if outcome.failure:
            return f"{name} {'FAILED':>9}  {outcome.failure}"
        columns = COLUMNS.format(
            f"{outcome.ours * 1e3:.3f}",
            f"{min(outcome.peers.values()) * 1e3:.3f}",
            *_verdict(outcome.ratio, outcome.workload.target),
            "-" if outcome.first_call is None else f"{outcome.first_call:.2f}",
            f"{outcome.error:.0e}",
            "-" if outcome.gradient_error is None else f"{outcome.gradient_error:.0e}",
            _peers(outcome),
        )
        return "\n  ".join([f"{name} {columns}", *_notes(outcome)])


def _verdict(ratio: float, target: float) -> tuple[str, str, str]:
    return f"{ratio:.2f}x", f"{target:g}x", "met" if ratio >= target else "missed"


def _peers(outcome: Outcome) -> str:
    fastest_first = sorted(outcome.peers.items(), key=lambda peer: peer[1])
    words = [f"{name} {time * 1e3:.2f}" for name, time in fastest_first]
    for name, (time, error) in outcome.inexact_peers.items():
        words.append(f"({name} {time * 1e3:.2f}, error {error:.0e})")
    return ", ".join(words)


def _notes(outcome: Outcome) -> list[str]:
    notes = [f"without {name}: {reason}" for name, reason in outcome.absent_peers.items()]
    if peaks := outcome.peak_bytes:
        sizes = ", ".join(f"{side} {peak / 1e6:.0f}" for side, peak in peaks.items())
        verdict = "met" if peaks[OURS] <= outcome.least_peer_bytes else "missed"
        notes.append(f"peak memory, MB: {sizes}; {verdict}")
    return notes


def summary(outcomes: list[Outcome]) -> str:
    groups = means(outcomes)
    if not groups:
        return ""
    by_peer = [f"{mean.work}, beside each peer alone: {_ratios_by_peer(mean)}" for mean in groups]
    return "\n".join([MEAN_HEADING.rstrip(), *map(_mean_row, groups), "", *by_peer])


def _mean_row(mean: Mean) -> str:
    worst = mean.worst
    verdicts = *_verdict(mean.ratio, mean.target), *_verdict(worst.ratio, worst.workload.target)
    return MEAN_ROW.format(mean.work, len(mean.outcomes), *verdicts, worst.workload.name)


def _ratios_by_peer(mean: Mean) -> str:
    return ", ".join(f"{name} {ratio:.2f}x" for name, ratio in mean.ratios_by_peer().items())


def as_data(outcomes: list[Outcome]) -> dict[str, Any]:
    return {
        "networks": [_outcome_data(outcome) for outcome in outcomes],
        "means": [_mean_data(mean) for mean in means(outcomes)],
    }


def _outcome_data(outcome: Outcome) -> dict[str, Any]:
    workload = outcome.workload
    names = {"case": workload.name, "work": workload.work, "input": workload.input_shape}
    if outcome.failure:
        return names | {"failure": outcome.failure}
    return names | {
        "ours_ms": outcome.ours * 1e3,
        "peers_ms": {name: time * 1e3 for name, time in outcome.peers.items()},
        "ratio": outcome.ratio,
        "target": workload.target,
        "first_call_s": outcome.first_call,
        "error": outcome.error,
        "gradient_error": outcome.gradient_error,
        "inexact_peers": {
            name: {"ms": time * 1e3, "error": error}
            for name, (time, error) in outcome.inexact_peers.items()
        },
        "absent_peers": outcome.absent_peers,
        "peak_bytes": outcome.peak_bytes,
    }


def _mean_data(mean: Mean) -> dict[str, Any]:
    return {
        "work": mean.work,
        "networks": len(mean.outcomes),
        "geometric_mean": mean.ratio,
        "target": mean.target,
        "by_peer": mean.ratios_by_peer(),
        "worst": _outcome_data(mean.worst),
    }
