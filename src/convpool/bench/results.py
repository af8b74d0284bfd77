"""What a benchmark is asked, what it finds, and each family's summary."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean
from textwrap import shorten

from convpool.bench.cases import Case
from convpool.bench.families import (
    LOWEST_RATIO,
    SHORTEST_SECONDS,
    Device,
    Layout,
    Precision,
    TimedPass,
    target,
)


@dataclass(frozen=True)
class Measurement:
    """One case in one layout, pass and precision."""

    case: Case
    layout: Layout = Layout.CONTIGUOUS
    timed: TimedPass = TimedPass.FORWARD
    precision: Precision = Precision.FLOAT32
    device: Device = Device.CPU


@dataclass(frozen=True)
class Timing:
    """A trial whose values were right. Times are in seconds."""

    trial: Measurement
    ours: float
    peer: float
    floor: float
    error: float
    rounds: int

    @property
    def ratio(self) -> float:
        return self.peer / self.ours

    @property
    def share_of_floor(self) -> float:
        return self.floor / self.ours

    @property
    def is_slow(self) -> bool:
        return self.ratio < LOWEST_RATIO and self.peer > SHORTEST_SECONDS


@dataclass(frozen=True)
class Failure:
    """A trial with no time to report: wrong values, an exception or a crash."""

    trial: Measurement
    reason: str
    is_ours: bool = True


Result = Timing | Failure


@dataclass(frozen=True)
class FamilySummary:
    """The timings of one family in one pass."""

    family: str
    timed: TimedPass
    timings: list[Timing]

    @property
    def mean(self) -> float:
        return geometric_mean(timing.ratio for timing in self.timings)

    @property
    def target(self) -> float | None:
        trial = self.worst.trial
        return target(self.family, self.timed, trial.precision, trial.device)

    @property
    def worst(self) -> Timing:
        return min(self.timings, key=lambda timing: timing.ratio)

    @property
    def slow(self) -> int:
        return sum(timing.is_slow for timing in self.timings)


def summarise(results: list[Result]) -> list[FamilySummary]:
    groups = defaultdict(list)
    for result in results:
        if isinstance(result, Timing):
            groups[result.trial.case.family, result.trial.timed].append(result)
    return [FamilySummary(family, timed, timings) for (family, timed), timings in groups.items()]


def one_line(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}", 300, placeholder=" …")
