"""Running a function on one case, and shrinking a case that fails."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from convpool.teach.checking.calling import Caller, as_tensor
from convpool.teach.checking.cases import CheckCase

_TENSORS = "x", "weight", "bias"


@dataclass(frozen=True)
class Trial:
    """`fault` is "raises", "nothing", "mutates", "shape", "values", "dtype", "gradient" or empty.

    `expected` and `actual` are outputs, unless `role` names an argument: then they are its
    gradients, or its values before and after the call.
    """

    case: CheckCase
    fault: str
    expected: Tensor
    actual: Tensor | None = None
    role: str = ""
    error: Exception | None = None


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether the two differ by no more than rounding in `dtype`, in any order of summing."""
    if actual.shape != expected.shape:
        return False
    scale = 1 + float(expected.abs().max()) if expected.numel() else 1
    tolerance = (1e-11 if dtype == torch.float64 else 1e-5) * scale
    return bool(((actual.double() - expected).abs() <= tolerance).all())


def output_gradient(shape: torch.Size) -> Tensor:
    """Unequal weights for the outputs, since a plain sum would hide a misplaced gradient."""
    return (torch.arange(shape.numel(), dtype=torch.float64) % 11 + 1).view(shape)


def attempt(caller: Caller, case: CheckCase) -> Trial:
    problem, expected = case.problem(), caller.from_batch(_answer(case))
    arguments, untouched = caller.arguments(case, problem), caller.arguments(case, problem)
    try:
        result = caller.call(arguments)
    except Exception as error:
        return Trial(case, "raises", expected, error=error)
    for role in _TENSORS:
        before, after = as_tensor(untouched.get(role)), as_tensor(arguments.get(role))
        if before is not None and (after is None or not before.equal(after)):
            return Trial(case, "mutates", before, after, role)
    actual = as_tensor(result)
    if actual is None:
        return Trial(case, "nothing", expected)
    trial = Trial(case, "", expected, actual)
    if actual.shape != expected.shape:
        return replace(trial, fault="shape")
    if not agree(actual, expected):
        return replace(trial, fault="values")
    has_other_dtype = isinstance(result, Tensor) and result.dtype != given_dtype(caller, case)
    if has_other_dtype or not agree(actual, expected, case.dtype):
        return replace(trial, fault="dtype")
    return _differentiate(trial, result, arguments) if case.gradients else trial


def given_dtype(caller: Caller, case: CheckCase) -> torch.dtype:
    return case.dtype if caller.style.library == "tensors" else torch.float64


def shrink(caller: Caller, trial: Trial) -> Trial:
    """Simplify a failing case for as long as it fails in the same way."""
    for smaller in trial.case.smaller():
        case = smaller.suited_to(caller.style)
        is_step = case != trial.case and case.cost <= trial.case.cost
        if is_step and case.is_valid and (found := attempt(caller, case)).fault == trial.fault:
            return shrink(caller, found)
    return trial


@lru_cache(1024)
def _answer(case: CheckCase) -> Tensor:
    return case.problem().solve()


@lru_cache(256)
def _gradients(case: CheckCase) -> dict[str, Tensor]:
    problem = vars(case.problem())
    leaves = {
        role: problem[role].requires_grad_() for role in _TENSORS if problem[role] is not None
    }
    y = replace(case.problem(), **leaves).solve()
    gradients = torch.autograd.grad(y, list(leaves.values()), output_gradient(y.shape))
    return dict(zip(leaves, gradients, strict=True))


def _differentiate(trial: Trial, result: Any, arguments: dict[str, Any]) -> Trial:
    """Compare each gradient. One that never arrives is None."""
    case, wanted = trial.case, _gradients(trial.case)
    found: Any = [None] * len(wanted)
    if isinstance(result, Tensor) and result.requires_grad:
        leaves, weights = [arguments[role] for role in wanted], output_gradient(result.shape)
        try:
            found = torch.autograd.grad(result, leaves, weights.to(result), allow_unused=True)
        except Exception as error:
            return Trial(case, "raises", trial.expected, error=error)
    for (role, expected), actual in zip(wanted.items(), found, strict=True):
        expected = expected.reshape(arguments[role].shape)
        if actual is None or not agree(actual, expected):
            return Trial(case, "gradient", expected, actual, role)
    return trial
