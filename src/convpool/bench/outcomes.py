"""What timing a whole network finds, and the means over networks."""

from dataclasses import dataclass, field
from statistics import geometric_mean

from convpool.bench.workloads import Work, Workload

OURS = "convpool"


@dataclass(frozen=True)
class Outcome:
    """A workload's median times in seconds, or else the reason why it has none."""

    workload: Workload
    ours: float = 0.0
    peers: dict[str, float] = field(default_factory=dict)
    first_call: float | None = None  # capturing, compiling and running once
    error: float = 0.0
    gradient_error: float | None = None
    # Peers that may lower the precision do not count. Each has its time and its error.
    inexact_peers: dict[str, tuple[float, float]] = field(default_factory=dict)
    absent_peers: dict[str, str] = field(default_factory=dict)  # and why
    peak_bytes: dict[str, int] = field(default_factory=dict)  # ours, and each peer's
    failure: str = ""

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours

    @property
    def least_peer_bytes(self) -> int:
        return min(peak for side, peak in self.peak_bytes.items() if side != OURS)


@dataclass(frozen=True)
class Mean:
    """One kind of work, over several networks."""

    work: Work
    target: float
    outcomes: list[Outcome]

    @property
    def ratio(self) -> float:
        return geometric_mean(outcome.ratio for outcome in self.outcomes)

    @property
    def worst(self) -> Outcome:
        return min(self.outcomes, key=lambda outcome: outcome.ratio)

    def ratios_by_peer(self) -> dict[str, float]:
        """The geometric mean beside each peer alone, if it ran every network."""
        times = [
            outcome.peers | {name: time for name, (time, _) in outcome.inexact_peers.items()}
            for outcome in self.outcomes
        ]
        ours = geometric_mean(outcome.ours for outcome in self.outcomes)
        everywhere = [name for name in times[0] if all(name in each for each in times)]
        return {name: geometric_mean(each[name] for each in times) / ours for name in everywhere}


def means(outcomes: list[Outcome]) -> list[Mean]:
    groups: dict[tuple[Work, float], list[Outcome]] = {}
    for outcome in outcomes:
        if (target := outcome.workload.mean_target) and not outcome.failure:
            groups.setdefault((outcome.workload.work, target), []).append(outcome)
    return [Mean(*key, group) for key, group in groups.items()]


def checked(what: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:  # a NaN fails too
        raise ValueError(f"wrong {what}: relative error {error:.1e}")
    return error
