"""Numbers and vectors inside a kernel. Arithmetic on them writes LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

INT, BOOL = np.dtype(np.int64), np.dtype(np.bool_)
_ELEMENTS = {BOOL: "i1", np.dtype(np.float32): "float", np.dtype(np.float64): "double"}


class Type(NamedTuple):
    dtype: np.dtype
    lanes: int = 0  # 0 for a scalar

    @property
    def element(self) -> str:
        if self.dtype.kind in "iu":
            return f"i{8 * self.dtype.itemsize}"
        if self.dtype not in _ELEMENTS:
            raise TypeError(f"kernels compute in integers, float32 and float64, not {self.dtype}")
        return _ELEMENTS[self.dtype]

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in the name of an intrinsic."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


class Listing:
    """The LLVM text of the function that is being written."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.known: dict[str, str] = {}  # results that can be used again here, by their text
        self.names = 0

    def fresh_name(self) -> str:
        self.names += 1
        return f"v{self.names}"


listing: ContextVar[Listing] = ContextVar("listing")


def statement(text: str) -> None:
    listing.get().lines.append(text)


def instruction(text: str, repeatable: bool = True) -> str:
    """Write one instruction, and return the name of its result.

    One that is written again is not run again, unless it reads memory, which may have changed.
    """
    code = listing.get()
    if text in code.known:
        return code.known[text]
    name = f"%{code.fresh_name()}"
    code.lines.append(f"{name} = {text}")
    if repeatable:
        code.known[text] = name
    return name


class Value:
    """A scalar or a vector that exists only while the kernel runs."""

    def __init__(self, type: Type, name: str) -> None:
        self.type = type
        self.name = name
        # Known for an index such as i + 1, so that neighbouring addresses can share their base.
        self.as_sum: tuple[Value, int] | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `when` or `select`, not `if`")

    def _combine(self, other: Number, floats: str, signed: str, unsigned: str = "") -> Value:
        """LLVM's integers have no sign: it is the instruction that reads them one way or other."""
        a, b = _alike(self, other)
        operation = {"f": floats, "i": signed}.get(a.type.dtype.kind, unsigned or signed)
        if not operation:
            raise TypeError(f"{floats or signed} is not an operation on {a.type.dtype}")
        result = Type(BOOL, a.type.lanes) if "cmp" in operation else a.type
        return Value(result, instruction(f"{operation} {a}, {b.name}"))

    def __add__(self, other: Number) -> Value:
        result = self._combine(other, "fadd", "add")
        if isinstance(other, int) and self.type == Type(INT):
            base, offset = self.as_sum or (self, 0)
            result.as_sum = base, offset + other
        return result

    def __sub__(self, other: Number) -> Value:
        return self._combine(other, "fsub", "sub")

    def __rsub__(self, other: Number) -> Value:
        return like(self, other) - self

    def __mul__(self, other: Number) -> Value:
        return self._combine(other, "fmul", "mul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Number) -> Value:
        return self._combine(other, "fdiv", "")

    def __rtruediv__(self, other: Number) -> Value:
        return like(self, other) / self

    def __floordiv__(self, other: Number) -> Value:
        """For a positive divisor. Rounds down, as Python does."""
        if self.type.dtype.kind != "i":
            return self._combine(other, "", "udiv")
        # a // b == ~(~a // b), so a negative number is inverted before and after.
        signs = self >> (8 * self.type.dtype.itemsize - 1)
        return (self ^ signs)._combine(other, "", "udiv") ^ signs

    def __neg__(self) -> Value:
        is_float = self.type.dtype.kind == "f"
        return Value(self.type, instruction(f"fneg {self}")) if is_float else 0 - self

    def __abs__(self) -> Value:
        is_float = self.type.dtype.kind == "f"
        return intrinsic("fabs", self) if is_float else select(self < 0, -self, self)

    def __lshift__(self, other: Number) -> Value:
        return self._combine(other, "", "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._combine(other, "", "ashr", "lshr")

    def __and__(self, other: Number) -> Value:
        return self._combine(other, "", "and")

    def __or__(self, other: Number) -> Value:
        return self._combine(other, "", "or")

    def __xor__(self, other: Number) -> Value:
        return self._combine(other, "", "xor")

    def __invert__(self) -> Value:
        return self ^ int(~self.type.dtype.type(0))

    def __lt__(self, other: Number) -> Value:
        return self._combine(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Number) -> Value:
        return self._combine(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Number) -> Value:
        return self._combine(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Number) -> Value:
        return self._combine(other, "fcmp oge", "icmp sge", "icmp uge")

    def equals(self, other: Number) -> Value:
        return self._combine(other, "fcmp oeq", "icmp eq")

    def is_nan(self) -> Value:
        return self._combine(self, "fcmp uno", "")

    def lane(self, index: int) -> Value:
        return Value(Type(self.type.dtype), instruction(f"extractelement {self}, i32 {index}"))

    def splat(self, lanes: int) -> Value:
        """A vector with this scalar in every lane."""
        return shuffle([vector([self])], [0] * lanes)

    def reinterpret(self, dtype: np.dtype) -> Value:
        """The same bits, read as another type of the same size."""
        return self._cast("bitcast", dtype)

    def to(self, dtype: np.dtype) -> Value:
        """Convert. A float that becomes an integer is rounded, half to even, and saturated."""
        own = self.type.dtype
        wider = dtype.itemsize > own.itemsize
        if own == dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        if own.kind == dtype.kind == "f":
            return self._cast("fpext" if wider else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._cast("sitofp" if own.kind == "i" else "uitofp", dtype)
        if own.kind == "f":
            limits = np.iinfo(dtype)
            number = select(self.is_nan(), 0, self) if limits.min else self
            clamped = minimum(limits.max, maximum(number, limits.min))
            # Adding 1.5 × 2²³ (2⁵² in float64) rounds, and leaves the integer in the last bits.
            assert dtype.itemsize < own.itemsize, f"{own} cannot hold every {dtype}"
            shifted = clamped + 1.5 * 2 ** np.finfo(own).nmant
            return shifted.reinterpret(np.dtype(f"i{own.itemsize}")).to(dtype)
        if wider or own == BOOL:
            return self._cast("sext" if own.kind == "i" else "zext", dtype)
        return self._cast("trunc" if dtype.itemsize < own.itemsize else "bitcast", dtype)

    def _cast(self, operation: str, dtype: np.dtype) -> Value:
        result = Type(dtype, self.type.lanes)
        return Value(result, instruction(f"{operation} {self} to {result}"))


Number = Value | int | float


def constant(number: float, dtype: np.dtype = INT, lanes: int = 0) -> Value:
    if dtype.kind == "f":
        text = "0x" + struct.pack(">d", dtype.type(number)).hex()
    elif np.array(number).astype(dtype).item() == number:
        text = str(int(number))
    else:
        raise OverflowError(f"{dtype} cannot hold {number}")
    return Value(Type(dtype, lanes), f"splat ({Type(dtype)} {text})" if lanes else text)


def like(model: Value, number: Number) -> Value:
    """`number`, made into a constant or a vector as needed to go with `model`."""
    if not isinstance(number, Value):
        return constant(number, *model.type)
    return number.splat(model.type.lanes) if model.type.lanes > number.type.lanes else number


def _alike(*numbers: Number) -> list[Value]:
    values = [number for number in numbers if isinstance(number, Value)] or [constant(0)]
    first, last = values[0].type.dtype, values[-1].type.dtype
    if first != last:
        raise TypeError(f"{first} and {last} do not mix: convert one of them with `to`")
    widest = max(values, key=lambda value: value.type.lanes)
    return [like(widest, number) for number in numbers]


def intrinsic(name: str, *operands: Number) -> Value:
    """One of LLVM's built-in functions, such as `sqrt`."""
    values = _alike(*operands)
    type = values[0].type
    function = f"{type} @llvm.{name}.{type.suffix}"
    listing.get().declarations[f"declare {function}({', '.join([str(type)] * len(values))})"] = None
    return Value(type, instruction(f"call {function}({', '.join(map(str, values))})"))


def fma(a: Number, b: Number, c: Number) -> Value:
    """a × b + c: one instruction with one rounding or, on a processor that has none, two."""
    return intrinsic("fmuladd", a, b, c)


def select(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = (like(condition, value) for value in _alike(if_true, if_false))
    return Value(a.type, instruction(f"select {condition}, {a}, {b}"))


def maximum(a: Number, b: Number) -> Value:
    """The larger one; `b` if either is NaN. That makes it a single instruction on x86."""
    a, b = _alike(a, b)
    return select(a > b, a, b)


def minimum(a: Number, b: Number) -> Value:
    """The smaller one; `b` if either is NaN."""
    a, b = _alike(a, b)
    return select(a < b, a, b)


def vector(scalars: Sequence[Value]) -> Value:
    type, name = Type(scalars[0].type.dtype, len(scalars)), "poison"
    for index, scalar in enumerate(scalars):
        name = instruction(f"insertelement {type} {name}, {scalar}, i32 {index}")
    return Value(type, name)


def shuffle(vectors: Sequence[Value], lanes: Iterable[int]) -> Value:
    """Pick lanes from equally long vectors, numbered as if they lay end to end."""
    if len(vectors) > 2:
        pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
        return shuffle([shuffle(pair, range(2 * pair[0].type.lanes)) for pair in pairs], lanes)
    picks = [f"i32 {lane}" for lane in lanes]
    mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
    name = instruction(f"shufflevector {vectors[0]}, {vectors[-1]}, {mask}")
    return Value(Type(vectors[0].type.dtype, len(picks)), name)


def join(vectors: Sequence[Value]) -> Value:
    """Vectors laid end to end, as one."""
    return shuffle(vectors, range(len(vectors) * vectors[0].type.lanes))


def resize(vector: Value, lanes: int) -> Value:
    """The first so many lanes. If there are too few, the last one repeats."""
    have = vector.type.lanes
    return vector if have == lanes else shuffle([vector], (min(i, have - 1) for i in range(lanes)))


def reduce_lanes(function: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Fold a vector, a power of two long, in half until a scalar is left."""
    while half := vector.type.lanes // 2:
        vector = function(shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
    return vector.lane(0)
