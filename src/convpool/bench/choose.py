"""Turn what a user typed into cases."""

import re
from fnmatch import fnmatchcase
from typing import TypeVar

from convpool.bench import published, workloads
from convpool.bench.cases import Case, Pair, TimedOperator, listed_cases
from convpool.bench.families import Family
from convpool.bench.filters import FilterCase
from convpool.bench.generate import generated_cases
from convpool.bench.workloads import Work, Workload

Named = TypeVar("Named", Case, Workload, FilterCase)

# A trial holds several copies of its tensors: ours, PyTorch's, the gradients and their differences.
MOST_ELEMENTS = 250_000_000


def family_cases(families: list[Family], names: list[str], generate: int, seed: int) -> list[Case]:
    """The listed cases, or `generate` new ones a family. `names` may hold wildcards."""
    families = list(dict.fromkeys(families or Family))
    if generate:
        cases = [case for family in families for case in generated_cases(family, generate, seed)]
    else:
        cases = [case for case in listed_cases() if case.family in families]
    return named(cases, names)


def network_cases(
    networks: list[str], draw: int, seed: int, names: list[str], works: list[Work]
) -> list[Workload]:
    """The workloads of these networks and of `draw` more from timm, or else the listed ones."""
    networks = networks + (published.draw_from_timm(draw, seed) if draw else [])
    if networks:
        cases = [case for name in dict.fromkeys(networks) for case in workloads.of_name(name)]
    else:
        cases = workloads.LISTED if names else workloads.STANDARD
    cases = [case for case in named(cases, names) if case.work in (works or Work)]
    if not cases:
        raise ValueError(f"none of these networks has --work {' or '.join(works)}")
    return cases


def named(cases: list[Named], names: list[str]) -> list[Named]:
    """The cases that match any of `names`, or all of them if there is no name."""
    for name in names:
        if not any(fnmatchcase(case.name, name) for case in cases):
            known = ", ".join(case.name for case in cases[:60]) + ", …" * (len(cases) > 60)
            raise ValueError(f"no case is called {name!r}; choose from {known}")
    return [case for case in cases if any(fnmatchcase(case.name, name) for name in names or ["*"])]


def custom_case(
    shape: str,
    operator: TimedOperator = TimedOperator.CONV,
    out_channels: int | None = None,
    kernel: str = "3",
    stride: str | None = None,
    padding: str = "0",
    dilation: str = "1",
    groups: int = 1,
) -> Case:
    """One case from a command's options. As in PyTorch, a pool's stride defaults to its size."""
    input_shape = _numbers("--shape", shape, counts=(4,), example="8x64x56x56 (N, C, H, W)")
    if stride is None:
        stride = kernel if operator in (TimedOperator.MAX, TimedOperator.AVG) else "1"
    case = Case(
        operator,
        input_shape,
        out_channels or input_shape[1],
        _pair("--kernel", kernel),
        _pair("--stride", stride),
        _pair("--padding", padding, lowest=0),
        _pair("--dilation", dilation),
        groups,
    )
    _check_options(case)
    _check_size(case)
    return case


def _numbers(
    option: str, text: str, counts: tuple[int, ...], example: str, lowest: int = 1
) -> tuple[int, ...]:
    words = re.split(r"[\sxX×,]+", text.strip("()[], "))
    if len(words) not in counts or not all(w.isdecimal() and int(w) >= lowest for w in words):
        raise ValueError(
            f"{option} takes whole numbers from {lowest}, like {example}, not {text!r}"
        )
    return tuple(map(int, words))


def _pair(option: str, text: str, lowest: int = 1) -> Pair:
    numbers = _numbers(option, text, counts=(1, 2), example="3 or 3x5", lowest=lowest)
    return numbers[0], numbers[-1]


def _check_options(case: Case) -> None:
    """An option that the operator lacks must not be dropped in silence."""
    given = {
        "stride": case.stride != (1, 1),
        "padding": case.padding != (0, 0),
        "dilation": case.dilation != (1, 1),
        "groups": case.groups != 1,
    }
    for name, is_given in given.items():
        if is_given and name not in case.options:
            raise ValueError(f"{case.operator} takes no --{name}")
    channels = case.input_shape[1], case.out_channels
    if not case.operator.has_weights and channels[0] != channels[1]:
        raise ValueError(f"{case.operator} takes no --out-channels")
    if any(count % case.groups for count in channels):
        raise ValueError(f"--groups {case.groups} must divide the channels in and out, {channels}")


def _check_size(case: Case) -> None:
    if min(case.output_shape) < 1:
        raise ValueError(f"{case} has no output: the window does not fit the padded input")
    if case.elements > MOST_ELEMENTS:
        raise ValueError(f"{case} holds {case.elements:,} numbers; the limit is {MOST_ELEMENTS:,}")
