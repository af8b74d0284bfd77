import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convpool.geometry import (
    AdaptiveAxis,
    Axis,
    GeometryError,
    fit_convolution,
    fit_transposed,
    slide,
)

small = st.integers(1, 6)


@given(st.integers(1, 40), small, small, small, st.integers(0, 5), st.integers(0, 5))
def test_outputs_count_the_windows_that_fit(size, kernel, stride, dilation, low, high):
    axis = Axis(size, kernel, stride, dilation, low, high)
    fitting = [i for i in range(60) if axis.window(i)[-1] < size + high]
    assert max(axis.outputs, 0) == len(fitting)


@given(st.integers(1, 40), small, small, small)
def test_same_padding_divides_the_size_by_the_stride(size, kernel, stride, dilation):
    axis, _ = slide((size, size), kernel, stride, "same", dilation)
    assert axis.outputs == math.ceil(size / stride)
    assert axis.high - axis.low in (0, 1)


@given(st.integers(1, 40), st.integers(1, 40))
def test_adaptive_windows_cover_the_axis(size, outputs):
    axis = AdaptiveAxis(size, outputs)
    assert {cell for i in range(outputs) for cell in axis.window(i)} == set(range(size))


@given(
    st.integers(6, 20),
    small,
    small,
    small,
    st.sampled_from(["same", 0, 2, ((0, 3), (1, 0))]),
    st.data(),
)
def test_a_transposed_convolution_is_a_convolution_backwards(
    size, kernel, stride, dilation, padding, data
):
    extra = data.draw(st.integers(0, max(stride, dilation) - 1))
    conv = fit_transposed(
        (1, 4, size, size), (4, 3, kernel, kernel), stride, padding, extra, 2, dilation
    )
    assert conv.output_shape == (1, 4, size, size)
    assert conv.weight_shape == (4, 3, kernel, kernel)


@pytest.mark.parametrize("padding", [1, (1,), [1, 1], ((1, 1), 1), [[1, 1], [1, 1]], "same"])
def test_spellings_of_padding_give_one_value(padding):
    conv = fit_convolution((2, 5, 5), (4, 2, 3, 3), padding=padding)
    assert conv.height == conv.width == Axis(5, 3, low=1, high=1)
    assert conv.batch == 1


def test_an_error_names_only_the_outermost_call():
    assert str(GeometryError("too small").during("inner").during("outer")) == "outer: too small"
