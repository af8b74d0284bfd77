import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from convpool.images.correlate import correlate
from convpool.images.kernels import named_kernel

LAPLACIAN = named_kernel("laplacian")


def laplacian_by_loops(pixels):
    """In Python's own integers, with the border reflected by index."""

    def reflect(index, size):
        return min(abs(index), abs(2 * (size - 1) - index), size - 1)

    height, width, _ = pixels.shape
    limits, result = np.iinfo(pixels.dtype), np.empty_like(pixels)
    for y, x, c in np.ndindex(pixels.shape):
        rows = [reflect(y + step, height) for step in (-1, 0, 1)]
        columns = [reflect(x + step, width) for step in (-1, 0, 1)]
        window = sum(int(pixels[row, column, c]) for row in rows for column in columns)
        result[y, x, c] = min(max(9 * int(pixels[y, x, c]) - window, limits.min), limits.max)
    return result


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    arrays(
        st.sampled_from(["uint8", "uint16", "int16", "int32", "uint32"]),
        st.tuples(st.integers(1, 9), st.integers(1, 20), st.sampled_from([1, 3])),
    )
)
def test_integer_images_match_the_loops_exactly(pixels):
    result = correlate(pixels, LAPLACIAN)
    np.testing.assert_array_equal(result, laplacian_by_loops(pixels), strict=True)


def test_a_response_is_rounded_and_saturated_once():
    row = np.array([[[150], [3], [1]]], np.uint8)
    assert correlate(row, np.array([[2.0]])).ravel().tolist() == [255, 6, 2]
    assert correlate(row, np.array([[-1.0]])).ravel().tolist() == [0, 0, 0]
    assert correlate(row, np.array([[0.6]])).ravel().tolist() == [90, 2, 1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_keep_their_sign_and_a_nan_stays_local(dtype):
    pixels = np.zeros((9, 12, 1), dtype)
    pixels[2, 2], pixels[6, 8] = 0.5, np.nan
    expected = np.zeros_like(pixels)
    expected[1:4, 1:4, 0], expected[5:8, 7:10] = LAPLACIAN / 2, np.nan
    np.testing.assert_array_equal(correlate(pixels, LAPLACIAN), expected, strict=True)
