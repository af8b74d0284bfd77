import os
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from convpool.bench import floor, report, runner
from convpool.bench.cases import Case, TimedOperator
from convpool.bench.families import Family, Layout, Precision, TimedPass
from convpool.bench.measure import measure, random_data
from convpool.bench.results import Failure, Measurement, Timing, summarise
from convpool.bench.timing import interleave

CONV = Case(TimedOperator.CONV, (2, 3, 9, 8), 4, (3, 3), padding=(1, 1), family=Family.THIN)


@pytest.mark.parametrize("operator", TimedOperator)
@pytest.mark.parametrize("precision", Precision)
def test_every_operator_is_checked_and_timed(operator, precision):
    case = Case(operator, (2, 3, 9, 8), 3, (3, 2))
    result = measure(
        Measurement(case, Layout.CHANNELS_LAST, TimedPass.BACKWARD, precision), seconds=0
    )
    assert isinstance(result, Timing), result
    assert result.rounds == 3
    assert result.ratio == result.peer / result.ours


def shifted(x, *operands, **options):
    return functional.conv2d(x.roll(1, -1), *operands, **options)


def with_a_nan(*operands, **options):
    output = functional.conv2d(*operands, **options)
    output[0, 0, 0, 0] = torch.nan
    return output


def with_a_wrong_bias_gradient(x, weight, bias, **options):
    return functional.conv2d(x, weight, 1.01 * bias - 0.01 * bias.detach(), **options)


def cropped(*operands, **options):
    return functional.conv2d(*operands, **options)[:1]


@pytest.mark.parametrize(
    ("faulty", "timed"),
    [
        (shifted, TimedPass.FORWARD),
        (with_a_nan, TimedPass.FORWARD),
        (cropped, TimedPass.FORWARD),
        (with_a_wrong_bias_gradient, TimedPass.BACKWARD),
    ],
)
def test_wrong_values_get_no_time(faulty, timed):
    result = measure(Measurement(CONV, timed=timed), 0, library=SimpleNamespace(conv2d=faulty))
    assert isinstance(result, Failure)
    assert "wrong values" in result.reason


def test_data_has_the_layout_and_a_random_upstream_gradient():
    data = random_data(Measurement(CONV, Layout.CHANNELS_LAST, TimedPass.BACKWARD))
    for tensor in (*data.operands[:2], data.upstream):
        assert tensor.is_contiguous(memory_format=torch.channels_last)
        assert not tensor.is_contiguous()
        assert tensor.std() > 0.4
    assert all(operand.requires_grad for operand in data.operands)


def test_rivals_take_turns():
    calls = []
    interleave([lambda: calls.append("a"), lambda: calls.append("b")], seconds=0)
    assert "".join(calls) == "ababab"


@pytest.mark.parametrize(
    ("peak", "bandwidth", "expected"),
    [(1.0, 1e9, 2 * (2 * 4 * 9 * 8) * (3 * 3 * 3)), (1e9, 1.0, 4 * (432 + 108 + 576))],
)
def test_the_floor_is_the_slower_of_arithmetic_and_memory(monkeypatch, peak, bandwidth, expected):
    monkeypatch.setattr(floor, "peak_flops", lambda *_: peak)
    monkeypatch.setattr(floor, "bandwidth", lambda *_: bandwidth)
    assert floor.floor_seconds(Measurement(CONV)) == expected


def test_a_summary_has_the_geometric_mean_and_the_worst_case():
    times = [(1e-3, 16e-3), (2e-3, 1e-3), (2e-5, 1e-5)]
    timings = [Timing(Measurement(CONV), ours, peer, 0, 0, 3) for ours, peer in times]
    [summary] = summarise([*timings, Failure(Measurement(CONV), "crashed")])
    assert summary.mean == pytest.approx(4 ** (1 / 3))
    assert summary.worst.ratio == 0.5
    assert summary.slow == 1  # the last is too short to count
    assert report.summary_row(summary).split()[:6] == [
        "thin",
        "forward",
        "3",
        "1.59x",
        "1.5x",
        "met",
    ]


def test_the_title_says_whether_the_malloc_settings_are_on(monkeypatch):
    for name, value in report.MALLOC_SETTINGS.items():
        monkeypatch.setenv(name, value)
    assert "MALLOC_ settings on" in report.title(report.conditions(Precision.FLOAT32, 1))
    monkeypatch.delenv("MALLOC_MMAP_MAX_")
    assert "MALLOC_ settings off" in report.title(report.conditions(Precision.FLOAT32, 1))


class Crashing(Case):
    """Ends the worker process as a segmentation fault would, whoever runs it."""

    @property
    def options(self):
        os._exit(1)


def test_a_crash_or_an_exception_costs_one_trial():
    crashing = Crashing(TimedOperator.CONV, (1, 1, 4, 4), 1, (3, 3))
    too_small = Case(TimedOperator.CONV, (1, 1, 2, 2), 1, (3, 3))
    trials = [Measurement(case) for case in (crashing, too_small, CONV)]
    crash, error, timing = runner.run_trials(trials, seconds=0, threads=1)
    assert (crash.reason, crash.is_ours) == ("PyTorch crashes on this shape", False)
    assert error.is_ours and "Error" in error.reason
    assert isinstance(timing, Timing)
