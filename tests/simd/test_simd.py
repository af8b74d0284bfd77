import operator
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import apply
from convpool.simd import (
    Lanes,
    Recorder,
    cover,
    kernel,
    loop,
    maximum,
    minimum,
    only_if,
    repeat,
    run,
    runs,
    tiles,
)

FLOAT = np.dtype(np.float32)


def argument(recorder, array, axes):
    strides = [stride // array.itemsize for stride in array.strides]
    return recorder.argument(array.dtype, dict(zip(axes, array.shape, strict=True)), strides)


@kernel("hw", fixed="w")
def double(out, x):
    with loop(out.shape[0]) as h, cover(out.shape[1], 4) as w:
        out[h, Lanes(w, 4)] = 2 * x[h, Lanes(w, 4)]


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_workers_share_the_tiles_and_unknown_axes_become_loops(workers):
    x = np.arange(3 * 11 * 7, dtype=FLOAT).reshape(3, 11, 7)
    out = np.zeros_like(x)
    with Recorder(workers) as recorder:
        target, source = argument(recorder, out, "nhw"), argument(recorder, x, "nhw")
        for tile in tiles({"h": runs(11, 2)}, parallel=True):
            run(double, target[tile], source[tile])
        recorder.program()(out.ctypes.data, x.ctypes.data)
    assert (out == 2 * x).all()


def test_steps_can_depend_on_a_flag():
    x, flags = np.ones((3, 4), FLOAT), np.array([1, 0, 1])
    with Recorder(1) as recorder:
        view, flag = argument(recorder, x, "hw"), argument(recorder, flags, "h")
        for tile in tiles({"h": runs(3, 1)}):
            with only_if(flag[tile]):
                run(double, view[tile], view[tile])
        recorder.program()(x.ctypes.data, flags.ctypes.data)
    assert x[:, 0].tolist() == [2, 1, 2]


def test_a_view_past_its_buffer_is_refused_when_it_is_recorded():
    with Recorder(1) as recorder:
        view = recorder.argument(FLOAT, {"h": 4, "w": 4}, [4, 1])
        with pytest.raises(IndexError, match="reaches elements 0 to 19 of a buffer of 16"):
            for tile in tiles({"h": runs(5, 1)}):
                run(double, view[tile], view[tile])


def test_operands_must_agree_on_their_axes():
    with Recorder(1) as recorder:
        view = recorder.argument(FLOAT, {"h": 4, "w": 4}, [4, 1])
        with pytest.raises(ValueError, match="axis 'h' differs"):
            run(double, view, view.part("h", 0, 3))


def copied(x, dtype):
    out = np.empty(x.shape, dtype)
    with Recorder(1) as recorder:
        axes = "abc"[: x.ndim]
        copy(argument(recorder, out, axes), argument(recorder, x, axes))
        recorder.program()(out.ctypes.data, x.ctypes.data)
    return out


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 20), min_size=3, max_size=3),
    st.permutations(range(3)),
    st.sampled_from([np.uint8, np.float32, np.int64]),
)
def test_copy_transposes(shape, order, dtype):
    x = np.random.default_rng(0).integers(0, 256, shape).astype(dtype).transpose(order)
    assert (copied(x, dtype) == x).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_copy_parts_and_joins_a_pixels_channels(channels, dtype):
    pixels = np.random.default_rng(0).integers(1, 256, (2, 70, channels)).astype(dtype)
    planes = copied(pixels.transpose(0, 2, 1), dtype)
    assert (planes == pixels.transpose(0, 2, 1)).all()
    assert (copied(planes.transpose(0, 2, 1), dtype) == pixels).all()


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(np.uint8, [0, 0, 0, 2, 2, 255, 255, 0]), (np.int16, [-32768, -40, 0, 2, 2, 300, 32767, 0])],
)
def test_floats_are_rounded_and_saturated(dtype, expected):
    x = np.array([-np.inf, -40, 0.5, 1.5, 2.5, 300, 1e20, np.nan], FLOAT)
    assert copied(x, dtype).tolist() == expected


def applied(function, dtype, *arrays):
    out = np.empty(len(arrays[0]), dtype)
    with Recorder(1) as recorder:
        apply(function, *(argument(recorder, array, "v") for array in (out, *arrays)))
        recorder.program()(*(array.ctypes.data for array in (out, *arrays)))
    return out


@pytest.mark.parametrize("count", [15, 64, 600])
def test_a_step_takes_any_number_of_operands(count):
    terms = np.arange(count * 5, dtype=FLOAT).reshape(count, 5)
    assert (applied(lambda *x: sum(x), FLOAT, *terms) == terms.sum(0)).all()


def test_loops_nested_too_deep_are_refused_when_they_are_recorded():
    with Recorder(1), pytest.raises(OverflowError, match="65 counters"), ExitStack() as loops:
        for _ in range(40):
            loops.enter_context(repeat([2, 2, 2]))


OPERATIONS = {
    "maximum": (maximum, np.maximum),
    "minimum": (minimum, np.minimum),
    "comparisons": 2 * [lambda a, b: ((a < b) & (a <= 100)) | ((a > b) & (b >= 100))],
    "shift": 2 * [lambda a, b: a >> 3],
    "division": 2 * [lambda a, b: a // 7],
    "negation": 2 * [lambda a, b: -a],
    "inversion": 2 * [lambda a, b: ~a],
    "absolute": 2 * [lambda a, b: abs(a)],
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64, np.int32])
@pytest.mark.parametrize("name", OPERATIONS)
def test_integers_behave_as_numpys_do(name, dtype):
    ours, theirs = OPERATIONS[name]
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 64), dtype)
    assert (applied(ours, dtype, a, b) == theirs(a, b)).all()


@pytest.mark.parametrize(
    ("function", "dtypes", "error", "message"),
    [
        (operator.add, "ee", TypeError, "not float16"),
        (operator.add, "iI", TypeError, "int32 and uint32 do not mix"),
        (operator.truediv, "ii", TypeError, "fdiv is not an operation on int32"),
        (lambda x: maximum(x, 300), "B", OverflowError, "uint8 cannot hold 300"),
        (lambda x: x * 0.5, "i", OverflowError, "int32 cannot hold 0.5"),
    ],
)
def test_what_has_no_instruction_is_refused(function, dtypes, error, message):
    with pytest.raises(error, match=message):
        applied(function, dtypes[0], *(np.ones(4, dtype) for dtype in dtypes))
