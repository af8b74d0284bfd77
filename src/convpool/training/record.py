"""The record of a run, which a checkpoint keeps in its header."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Self

import torch
from pydantic import TypeAdapter, ValidationError

from convpool.models import MODELS, Backend, ModelName
from convpool.models.twins import check_shape
from convpool.training.data import Preprocessing
from convpool.training.recipes import Recipe
from convpool.training.trainer import Epoch

Header = dict[str, str]  # each value is a JSON text


@dataclass(frozen=True)
class Source:
    """How to find a run's data again, and how to know that it has not changed."""

    folder: str | None  # None for Fashion-MNIST, wherever that is kept
    validation: float | None  # the share of a folder's images held out, if the user chose it
    checksum: int


@dataclass(frozen=True)
class Platform:
    """What decides the order of sums, and so the last bits of the weights."""

    backend: Backend
    device: str
    threads: int
    processes: int

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in asdict(self).items())


@dataclass(frozen=True)
class Record:
    """All that a checkpoint says besides its tensors. Each field is one key of the header."""

    model: ModelName
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    recipe: Recipe
    data: Source
    platform: Platform
    history: tuple[Epoch, ...] = ()

    def __post_init__(self) -> None:
        check_shape(self.preprocessing.shape)
        if not self.classes:
            raise ValueError("a model needs at least one class")

    def new_model(self, backend: Backend) -> torch.nn.Sequential:
        return MODELS[self.model](len(self.classes), self.preprocessing.shape, backend=backend)

    def as_header(self) -> Header:
        return {name: json.dumps(value) for name, value in asdict(self).items()}

    @classmethod
    def keys_in(cls, header: Header) -> list[str]:
        """The header's keys that belong to a record, in alphabetical order."""
        return sorted(field.name for field in fields(cls) if field.name in header)

    @classmethod
    def from_header(cls, header: Header) -> Self:
        values = {}
        for name in cls.keys_in(header):
            try:
                values[name] = json.loads(header[name])
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(f"has a damaged header: {name} is not JSON") from error
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "record"
            problem = first["msg"].removeprefix("Value error, ")
            raise ValueError(f"has a damaged header: {place}: {problem}") from error
