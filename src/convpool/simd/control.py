"""Loops, branches and variables inside a kernel.

A Python `for` runs while the kernel is being written, so it unrolls. A `with loop(...)` runs
when the kernel does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from convpool.simd.values import (
    Number,
    Value,
    constant,
    fma,
    instruction,
    like,
    listing,
    minimum,
    statement,
)


class Variable:
    """A value that may change from one turn of a loop to the next. It lives in a register."""

    def __init__(self, start: Number) -> None:
        start = start if isinstance(start, Value) else constant(start)
        self.type = start.type
        self.place = f"%{listing.get().fresh_name()}"
        listing.get().variables.append(f"{self.place} = alloca {self.type}")
        self.value = start

    @property
    def value(self) -> Value:
        return Value(
            self.type, instruction(f"load {self.type}, ptr {self.place}", repeatable=False)
        )

    @value.setter
    def value(self, new: Value) -> None:
        statement(f"store {like(Value(self.type, ''), new)}, ptr {self.place}")

    def add_product(self, a: Value, b: Value) -> None:
        self.value = fma(a, b, self.value) if self.type.dtype.kind == "f" else self.value + a * b


@contextmanager
def _scope() -> Iterator[None]:
    """Code that may not run, so that nothing after it can count on its results."""
    known = dict(listing.get().known)
    yield
    listing.get().known = known


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Like `if`."""
    body, after = listing.get().fresh_name(), listing.get().fresh_name()
    statement(f"br {condition}, label %{body}, label %{after}\n{body}:")
    with _scope():
        yield
    statement(f"br label %{after}\n{after}:")


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """Like `while`."""
    top, body, after = (listing.get().fresh_name() for _ in range(3))
    statement(f"br label %{top}\n{top}:")
    statement(f"br {condition()}, label %{body}, label %{after}\n{body}:")
    with _scope():
        yield
    statement(f"br label %{top}\n{after}:")


@contextmanager
def loop(stop: Number, start: Number = 0, step: int = 1) -> Iterator[Value]:
    """Like `for index in range(start, stop, step)`."""
    index = Variable(start)
    with as_long_as(lambda: index.value < stop):
        yield index.value
        index.value += step


@contextmanager
def cover(size: Number, block: int) -> Iterator[Value]:
    """Loop over the starts of whole blocks that cover `range(size)`, for `size` ≥ `block`.

    The last block steps back to overlap its neighbour. Computing a few results twice is
    cheaper, and much simpler, than a second copy of the code for a partial block.
    """
    with loop(size, step=block) as start:
        yield start if block == 1 else minimum(start, size - block)
