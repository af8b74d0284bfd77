"""Naming the mistake. A cause is given only if an experiment bears it out on every case."""

import dis
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from convpool.teach.checking import slips
from convpool.teach.checking.calling import Caller, find_caller
from convpool.teach.checking.cases import PAIRS, CheckCase, Exercise, make_cases
from convpool.teach.checking.trials import Trial, agree, attempt, given_dtype

_MOST_PAIRS = 30  # of guesses at outside variables, each of which reruns the function
_OUTPUT_SIZE = "Each side is (size + 2 * padding - kernel) // stride + 1."
_SIMPLER: dict[str, dict[str, Any]] = {
    "no bias": {"has_bias": False},
    "no padding": {"padding": (0, 0)},
    "stride 1": {"stride": (1, 1)},
    "dilation 1": {"dilation": (1, 1)},
    "one group": {"groups": 1},
    "one example in the batch": {"batch": 1},
    "one input channel": {"channels": 1},
    "one output channel": {"kernels": 1},
    "positive whole numbers": {"numbers": "positive"},
}


def find_cause(caller: Caller, smallest: Trial, trials: list[Trial]) -> str | None:
    if smallest.case.gradients:
        return _gradient_cause(caller, smallest)
    if smallest.fault == "mutates":
        name = caller.parameters[smallest.role].name
        return f"It changes its argument {name} in place. Work on a copy."
    if smallest.fault == "nothing":
        return "It returns no array of numbers. Is a `return` missing?"
    return (
        _lost_dtype(caller, smallest, trials)
        or _outside_variable(caller)
        or _slips(caller, smallest, trials)
        or _mixed_axes(caller, [trial for trial in trials if trial.fault])
        or _output_size(smallest, trials)
    )


def find_clue(caller: Caller, failures: list[Trial]) -> str | None:
    """What can be said when the cause is unknown."""
    cures = [
        cure
        for cure, changes in _SIMPLER.items()
        if _passes(caller, [replace(trial.case, **changes) for trial in failures])
    ]
    return f"The cases that fail all pass with {', or with '.join(cures)}." if cures else None


def _passes(caller: Caller, cases: list[CheckCase]) -> bool:
    """Whether the function passes those of the cases that it can be given."""
    suited = dict.fromkeys(case.suited_to(caller.style) for case in cases)
    valid = [case for case in suited if case.is_valid]
    return bool(valid) and not any(attempt(caller, case).fault for case in valid)


def _gradient_cause(caller: Caller, trial: Trial) -> str | None:
    ways = "as by .detach(), .data, .item(), float(), torch.tensor(...), no_grad or NumPy"
    if trial.fault == "gradient" and trial.actual is None:
        return f"The gradient is cut: none reaches {caller.parameters[trial.role].name}, {ways}."
    if "numpy()" in str(trial.error):
        return "The gradient is cut: a tensor passes through NumPy, which autograd cannot follow."
    if "in-place" in str(trial.error) or "inplace" in str(trial.error):
        return "A tensor that autograd needs is changed in place."
    return None


def _lost_dtype(caller: Caller, trial: Trial, trials: list[Trial]) -> str | None:
    given, advice = given_dtype(caller, trial.case), "Make new arrays with dtype=x.dtype."
    if trial.actual is not None and trial.actual.dtype != given:
        is_cut_short = not trial.actual.is_floating_point() and all(
            each.actual.shape == each.expected.shape
            and (each.actual - each.expected).abs().max() <= 1
            for each in trials
            if each.actual is not None and not each.role
        )
        if trial.fault == "dtype" or is_cut_short:
            names = [str(dtype).removeprefix("torch.") for dtype in (given, trial.actual.dtype)]
            return f"The dtype is lost: {names[0]} goes in, and {names[1]} comes out. {advice}"
    if trial.fault == "dtype":
        return f"The dtype is lost on the way: the result has only float32's precision. {advice}"
    if trial.case.dtype == torch.float64 and _passes(
        caller, [replace(trial.case, dtype=torch.float32)]
    ):
        return f"The dtype is lost: the same case passes in float32. {advice}"
    return None


def _outside_variable(caller: Caller) -> str | None:
    """See whether the function comes right when a variable outside it is given an argument."""
    function = inspect.unwrap(caller.function)
    if not isinstance(function, FunctionType):
        return None
    guesses = [
        (name, parameter.name)
        for name, value in _outside_values(function).items()
        for role, parameter in caller.parameters.items()
        if _is_array(value) == (role in ("x", "weight", "bias"))
    ]
    for swaps in map(dict, [*zip(guesses), *islice(combinations(guesses, 2), _MOST_PAIRS)]):
        mended = find_caller(_rebound(function, swaps), caller.style.op)
        if all(attempt(mended, c).fault in ("", "dtype") for c in next(make_cases(mended.style))):
            reads = (f"variable {k} in place of its argument {v}" for k, v in swaps.items())
            return f"It reads the global {', and the global '.join(reads)}."
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | list)


def _outside_values(function: FunctionType) -> dict[str, Any]:
    names = {name for name in _global_names(function.__code__) if name in function.__globals__}
    values = {name: function.__globals__[name] for name in sorted(names)}
    values |= inspect.getclosurevars(function).nonlocals
    return {k: v for k, v in values.items() if _is_array(v) or isinstance(v, int | tuple | str)}


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _rebound(function: FunctionType, swaps: dict[str, str]) -> Callable[..., Any]:
    """A copy of the function, in which some outside variables stand for its arguments."""
    code, signature = function.__code__, inspect.signature(function)

    def mended(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = {name: bound.arguments[argument] for name, argument in swaps.items()}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells)
        copy = FunctionType(code, function.__globals__ | values, closure=closure)
        return copy(*bound.args, **bound.kwargs)

    mended.__signature__ = signature  # type: ignore[attr-defined]
    return mended


def _slips(caller: Caller, smallest: Trial, trials: list[Trial]) -> str | None:
    """One known slip, or else two, that give every result that the function gave."""
    wrong = [trial for trial in trials if trial.fault in ("shape", "values")]
    if smallest.fault not in ("shape", "values") or len({trial.case for trial in wrong}) < 2:
        return None
    answered = [t for t in trials if t.fault in ("", "dtype")]
    evidence = [(trial.case.problem(), trial.actual) for trial in wrong + answered]
    known = slips.POOLING if caller.style.is_pool else slips.CONVOLUTION
    for count in (1, 2):
        for names in combinations(known, count):
            solve: Any = partial(Exercise.solve, library=F)  # no compiling for answers never shown
            for name in names:
                solve = partial(known[name], solve)
            if all(_gives(caller, solve, *each) for each in evidence):
                return " ".join(names)
    return None


def _gives(caller: Caller, solve: slips.Solve, problem: Exercise, actual: Any) -> bool:
    try:
        imitation = solve(problem)
    except RuntimeError:  # the slip leaves no window, where loops return an empty result
        return actual.numel() == 0
    return agree(actual, caller.from_batch(imitation))


def _output_size(smallest: Trial, trials: list[Trial]) -> str | None:
    """The values are right as far as they go, but there are too few or too many."""
    if smallest.fault != "shape":
        return None
    pairs = [(t.actual, t.expected) for t in trials if t.actual is not None and not t.role]
    if all(agree(actual.squeeze(), expected.squeeze()) for actual, expected in pairs):
        return "The values are right, but an axis of size 1 is lost or added, as by squeeze()."
    gaps, compared = set(), 0
    for actual, expected in pairs:
        if actual.dim() != expected.dim() or actual.shape[:-2] != expected.shape[:-2]:
            return None
        height, width = map(min, actual.shape[-2:], expected.shape[-2:])
        if not agree(actual[..., :height, :width], expected[..., :height, :width]):
            return None
        gaps |= {abs(actual.shape[axis] - expected.shape[axis]) for axis in (-2, -1)}
        compared += height * width * (actual.shape != expected.shape)
    if not compared:
        return None
    return f"The output size is {'off by one' if max(gaps) == 1 else 'wrong'}. {_OUTPUT_SIZE}"


def _mixed_axes(caller: Caller, failures: list[Trial]) -> str | None:
    """Every failing case passes once its heights are used for its widths, and the other way."""
    squares = []
    for trial in failures:
        for axis in (0, 1):
            changes: Any = {name: (getattr(trial.case, name)[axis],) * 2 for name in PAIRS}
            squares.append(replace(trial.case, **changes))
    if not _passes(caller, squares):
        return None
    return "Height and width are swapped, or one is used for both: square cases pass."
