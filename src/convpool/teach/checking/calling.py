"""Finding out how a learner's function is to be called, from its signature and by trying."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convpool.teach.checking.cases import CheckCase, Exercise, Style

PARAMETERS = {
    "conv2d": ("x", "weight", "bias", "stride", "padding"),
    "corr2d": ("x", "weight", "bias", "stride", "padding"),
    "pool2d": ("x", "window", "mode", "stride", "padding"),
    "max_pool2d": ("x", "window", "stride", "padding"),
    "avg_pool2d": ("x", "window", "stride", "padding"),
}
# The ranks of x and of the weight, likeliest first.
_RANKS = {
    "conv2d": ((4, 4), (3, 4), (2, 2), (3, 3)),
    "corr2d": ((2, 2), (3, 3), (3, 4), (3, 2), (4, 4)),
    "pool2d": ((2, 0), (4, 0), (3, 0)),
    "max_pool2d": ((4, 0), (2, 0), (3, 0)),
    "avg_pool2d": ((4, 0), (2, 0), (3, 0)),
}
_SPELLINGS = {
    "bias": "b|bias(es)?",
    "stride": "s|st|step|strides?",
    "padding": "p|pads?|paddings?|pad_(size|width)",
    "dilation": "dilations?",
    "groups": "groups",
    "mode": "mode|op|kind|method|type|pool(ing)?_(type|mode)",
}
_SIZED = "window", "stride", "padding", "dilation"
_PROBES = (
    CheckCase((4, 4), (2, 2)),
    CheckCase((3, 3), (3, 3)),
    CheckCase((5, 5), (1, 1), has_bias=True),
)


@dataclass(frozen=True)
class Caller:
    function: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]  # by role
    style: Style
    average: str = "avg"  # what the function calls that mode

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def arguments(self, case: CheckCase, problem: Exercise) -> dict[str, Any]:
        """Fresh arguments by role, in the function's own style."""
        style, values = self.style, dict(vars(problem))
        for role in _SIZED:
            if role in style.ints and len(set(values[role])) == 1:
                values[role] = values[role][0]
        values["mode"] = self.average if case.mode == "avg" else case.mode
        values["x"] = self.from_batch(problem.x, style.rank)
        if not style.is_pool:
            values["weight"] = problem.weight[(0,) * (4 - style.weight_rank)]
            bias = problem.bias if case.has_bias else problem.x.new_zeros(len(problem.weight))
            values["bias"] = bias if style.weight_rank == 4 else bias[0]
            if not case.has_bias and "bias" in style.roles:
                values["bias"] = None if self.parameters["bias"].default is None else values["bias"]
        return {role: self._convert(values[role], case) for role in self.parameters}

    def from_batch(self, batch: Tensor, rank: int | None = None) -> Tensor:
        """An input of this rank, or else an output, without the axes that the function lacks."""
        style = self.style
        if style.weight_rank == 2 and style.rank == 3:
            return batch[:, 0]
        return batch[(0,) * (4 - (rank or style.rank - (style.weight_rank == 3)))]

    def call(self, arguments: dict[str, Any]) -> Any:
        by_place, by_name = [], {}
        for role, parameter in self.parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                by_place.append(arguments[role])
            else:
                by_name[parameter.name] = arguments[role]
        result = self.function(*by_place, **by_name)
        return result[0] if isinstance(result, tuple) and result else result  # (output, cache)

    def _convert(self, value: Any, case: CheckCase) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self.style.library == "tensors":
            return value.to(case.dtype, copy=True).requires_grad_(case.gradients)
        return value.tolist() if self.style.library == "lists" else value.numpy().copy()


def as_tensor(result: Any) -> Tensor | None:
    """A result's numbers, if it has any."""
    if isinstance(result, Tensor):
        return result.detach().cpu()
    try:
        array = np.array(result)
        return torch.from_numpy(array) if array.dtype.kind in "iuf" else None
    except (ValueError, RuntimeError):  # ragged lists, or lists of tensors that need gradients
        return None


def find_caller(function: Callable[..., Any], op: str) -> Caller:
    """The first style that the function accepts. Right answers play no part in the choice."""
    parameters = _assign_roles(function, op)
    best = None
    for style in _styles(op, frozenset(parameters)):
        caller = Caller(function, parameters, style)
        welcome = max(_welcome(caller, probe) for probe in _PROBES)
        if welcome == _ACCEPTED:
            return _widen(caller)
        if best is None or welcome > best[0]:
            best = welcome, caller
    assert best
    return best[1]


def _assign_roles(function: Callable[..., Any], op: str) -> dict[str, inspect.Parameter]:
    """Go by the parameters' names where they are familiar, and otherwise by their order."""
    Parameter, usual = inspect.Parameter, PARAMETERS[op]
    try:
        listed = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # PyTorch's built-in functions have no signature
        listed = []
    if not listed or listed[0].kind is Parameter.VAR_POSITIONAL:
        return {role: Parameter(role, Parameter.POSITIONAL_ONLY) for role in usual}
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(named) < 2:
        raise TypeError(
            f"a function for {op} takes ({', '.join(usual)}), or at least the first two"
        )
    possible = *usual, "dilation", "groups"
    roles = {}
    for parameter in named[2:]:
        matches = (
            r for r in possible if re.fullmatch(_SPELLINGS.get(r, ""), parameter.name.lower())
        )
        # A padding of "same" or "valid" is no number, so it stays as it is.
        if (role := next(matches, None)) and (
            role == "mode" or not isinstance(parameter.default, str)
        ):
            roles[parameter.name] = role
    spare = (role for role in usual if role not in roles.values())
    for place, parameter in enumerate(named):
        if parameter.name not in roles and (place < 2 or parameter.default is parameter.empty):
            roles[parameter.name] = next(spare, "")
            if not roles[parameter.name]:
                raise TypeError(f"{op} has no argument to give for {parameter.name!r}")
    return {roles[p.name]: p for p in named if p.name in roles}


def _styles(op: str, roles: frozenset[str]) -> Iterator[Style]:
    sized = [role for role in _SIZED if role in roles]
    for library, (rank, weight_rank) in product(("tensors", "NumPy arrays", "lists"), _RANKS[op]):
        for choice in product((False, True), repeat=len(sized)):
            pairs = frozenset(role for role, is_pair in zip(sized, choice, strict=True) if is_pair)
            yield Style(op, roles, rank, weight_rank, library, frozenset(sized) - pairs, pairs)


_ACCEPTED = 3, 0


def _probe(caller: Caller, case: CheckCase) -> Any:
    """The function's result, or the exception that it raises."""
    case = case.suited_to(caller.style)
    try:
        return caller.call(caller.arguments(case, case.problem()))
    except Exception as error:
        return error


def _shape(caller: Caller, case: CheckCase) -> tuple[int, ...] | None:
    numbers = as_tensor(_probe(caller, case))
    return None if numbers is None else tuple(numbers.shape)


def _welcome(caller: Caller, case: CheckCase) -> tuple[int, int]:
    """How far a call gets: to a line that raises, to a result, or to one of the right kind."""
    result = _probe(caller, case)
    if isinstance(result, Exception):
        frames = traceback.extract_tb(result.__traceback__)[2:]
        return 0, (frames[0].lineno or 0) if frames else 0
    numbers = as_tensor(result)
    if numbers is None or numbers.dim() != caller.from_batch(torch.empty(1, 1, 1, 1)).dim():
        return 1, 0
    is_foreign = caller.style.library == "tensors" and not isinstance(result, Tensor)
    return (2, 0) if is_foreign else _ACCEPTED


def _widen(caller: Caller) -> Caller:
    """Find what else it takes: pairs beside numbers, and the word "mean" for "avg"."""
    style, probe = caller.style, CheckCase((6, 6), (2, 2), (2, 2), (1, 1), (2, 2))
    if style.is_pool and "stride" not in style.roles:
        tiles = (_shape(caller, CheckCase((6, 6), (3, 3))) or ())[-2:] == (2, 2)
        style = replace(style, tiles=tiles)
    for role in sorted(style.ints):
        paired = replace(style, ints=style.ints - {role}, pairs=style.pairs | {role})
        trying = replace(caller, style=paired)
        if _shape(trying, probe) is None:
            continue
        # numpy.pad takes a pair too, but as the cells before and after.
        uneven = _shape(trying, CheckCase((4, 4), (2, 2), padding=(0, 1))) or ()
        if role != "padding" or uneven[-2:] != (4, 4):
            style = replace(style, pairs=paired.pairs)
    caller = replace(caller, style=style)
    if "mode" not in style.roles:
        return caller
    # An unknown word raises, or gives zeros, or is taken for "max".
    largest = as_tensor(_probe(caller, CheckCase((4, 4), (2, 2), mode="max")))
    for word in ("avg", "mean", "average"):
        found = as_tensor(
            _probe(replace(caller, average=word), CheckCase((4, 4), (2, 2), mode="avg"))
        )
        if found is not None and found.any() and (largest is None or not found.equal(largest)):
            return replace(caller, average=word)
    return caller
