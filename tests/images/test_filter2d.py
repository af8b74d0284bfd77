import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal

from convpool import filter2d
from convpool.images import fourier
from convpool.images.factors import factorise
from convpool.images.filtering import BORDERS, DTYPES

PADDING = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}
random = np.random.default_rng(0)


def noise(shape, dtype):
    if np.dtype(dtype).kind == "f":
        return random.normal(size=shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def exact(image, kernel, border="reflect"):
    """SciPy's direct sum in float64, on NumPy's padding."""
    if image.ndim == 3:
        return np.dstack([exact(plane, kernel, border) for plane in image.transpose(2, 0, 1)])
    if border != "valid":
        widths = [(side // 2, (side - 1) // 2) for side in kernel.shape]
        image = np.pad(image, widths, PADDING.get(border, border))
    return signal.correlate2d(image.astype(float), kernel.astype(float), "valid")


def check(image, kernel, border="reflect", dtype=None):
    result, expected = filter2d(image, kernel, border, dtype=dtype), exact(image, kernel, border)
    assert result.dtype == (dtype or image.dtype.name) and result.shape == expected.shape
    eps = np.finfo(np.result_type(image.dtype, result.dtype, np.float32)).eps
    error = 4 * eps * np.abs(kernel).sum() * np.abs(image.astype(float)).max()
    if result.dtype.kind != "f":
        expected = expected.clip(np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
        error += 0.5
    assert_allclose(result, expected, rtol=0, atol=error)


def kernel_of(kind, rows, columns):
    if kind == "integers":
        return random.integers(-3, 4, (rows, columns)) / 4
    rank = {"separable": 1, "two terms": 2, "dense": max(rows, columns)}[kind]
    kernel = random.normal(size=(rows, rank)) @ random.normal(size=(rank, columns))
    return 2 * kernel / np.abs(kernel).sum()


@settings(max_examples=50)
@given(
    size=st.tuples(st.integers(1, 90), st.integers(1, 260)),
    channels=st.sampled_from([(), (1,), (2,), (3,), (4,), (7,)]),
    sides=st.tuples(st.integers(1, 13), st.integers(1, 13)),
    kind=st.sampled_from(["integers", "separable", "two terms", "dense"]),
    dtype=st.sampled_from(DTYPES),
    border=st.sampled_from(BORDERS),
)
def test_any_image_kernel_and_border(size, channels, sides, kind, dtype, border):
    sides = np.minimum(sides, size) if border == "valid" else sides
    check(noise(size + channels, dtype), kernel_of(kind, *sides), border)


@pytest.mark.parametrize(("kind", "side"), [("integers", 3), ("two terms", 14), ("dense", 24)])
def test_on_other_machines_with_many_tiles(machine, kind, side):
    check(noise((83, 301, 3), "uint8"), kernel_of(kind, side, side))


@pytest.mark.parametrize("border", BORDERS)
def test_fourier_tiles_join_up(monkeypatch, border):
    monkeypatch.setattr(fourier, "QUICK_WIDTHS", [48, 64])
    monkeypatch.setattr(fourier, "VALUES_A_TILE", 2**13)
    check(noise((530, 170), "float32"), kernel_of("dense", 21, 24), border)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1, ::-1, ::-1],
        lambda a: a[..., :3],
        lambda a: a[::2, ::3, 1],
        lambda a: a.transpose(1, 0, 2),
        lambda a: a.transpose(2, 0, 1).copy().transpose(1, 2, 0),
        lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
        lambda a: a.astype(">u2"),
        lambda a: np.rec.fromarrays([a.astype("u1"), a])["f1"],
    ],
)
def test_any_strides(view):
    image = view(noise((50, 140, 4), "uint16"))
    check(image, kernel_of("separable", 5, 5))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32", "float64"])
@pytest.mark.parametrize("sides", [(3, 3), (4, 2), (1, 6)])
def test_it_is_opencvs_filter2d(dtype, sides):
    image = (random.random((40, 130, 3)) * 255).round().astype(dtype)
    kernel = kernel_of("integers", *sides)  # exact sums, many of them halves to be rounded
    assert_array_equal(filter2d(image, kernel), cv2.filter2D(image, -1, kernel), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_result_may_have_another_type(dtype):
    check(noise((9, 70), "uint8"), kernel_of("integers", 3, 3), dtype=dtype)
    check(noise((9, 70), "float32") * 1e5, kernel_of("dense", 3, 3), dtype=dtype)


def test_saturation_happens_once():
    row = np.array([[150, 0, 40, 0]], np.uint8)
    assert filter2d(row, [[2, -1]], "valid").tolist() == [[255, 0, 80]]
    assert filter2d(row, [[2, -1]], "valid", dtype=np.int16).tolist() == [[300, -40, 80]]
    odd = np.array([[np.nan, np.inf, -np.inf, 2.5, 3.5]], np.float32)
    assert filter2d(odd, [[1]], dtype=np.int8).tolist() == [[0, 127, -128, 2, 4]]


def log(x, sigma):
    """SciPy's, less what that makes of a flat image."""
    leak = ndimage.gaussian_laplace(np.ones((1, 1)), sigma)
    blurred = ndimage.gaussian_filter(x, sigma, mode="mirror")
    return ndimage.gaussian_laplace(x, sigma, mode="mirror") - leak * blurred


NAMED = {
    "laplacian": lambda x: 9 * x - cv2.boxFilter(x, -1, (3, 3), normalize=False),
    "laplacian4": lambda x: -cv2.Laplacian(x, -1),
    "sharpen": lambda x: x - cv2.Laplacian(x, -1),
    "emboss": lambda x: ndimage.correlate(x, [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], mode="mirror"),
    "sobel-x": lambda x: cv2.Sobel(x, -1, 1, 0),
    "Sobel_Y": lambda x: cv2.Sobel(x, -1, 0, 1),
    "sobel": lambda x: np.hypot(cv2.Sobel(x, -1, 1, 0), cv2.Sobel(x, -1, 0, 1)),
    "scharr": lambda x: np.hypot(cv2.Scharr(x, -1, 1, 0), cv2.Scharr(x, -1, 0, 1)),
    "prewitt": lambda x: ndimage.generic_gradient_magnitude(x, ndimage.prewitt, mode="mirror"),
    "roberts": lambda x: np.hypot(exact(x, np.diag([1, -1])), exact(x, np.diag([1, -1])[:, ::-1])),
    "gaussian": lambda x: ndimage.gaussian_filter(x, 1, mode="mirror"),
    "log": lambda x: log(x, 1),
    "box": lambda x: cv2.blur(x, (3, 3)),
}


@pytest.mark.parametrize("name", NAMED)
def test_named_kernels(name):
    image = noise((45, 70), "float64")
    assert_allclose(filter2d(image, name), NAMED[name](image), rtol=0, atol=1e-13)


def test_sizes_and_sigmas():
    x = noise((45, 70), "float64")
    for ours, theirs in [
        (filter2d(x, "gaussian", sigma=2), cv2.GaussianBlur(x, (0, 0), 2)),
        (filter2d(x, "gaussian", size=13), cv2.GaussianBlur(x, (13, 13), 0)),
        (filter2d(x, "log", sigma=2.3), log(x, 2.3)),
        (filter2d(x, "box", size=8), cv2.blur(x, (8, 8))),
    ]:
        assert_allclose(ours, theirs, rtol=0, atol=1e-13)


@pytest.mark.parametrize("size", [3, 5, 7, None])
@pytest.mark.parametrize("sigma", [0.4, 3, None])
def test_a_flat_image_has_no_curvature(size, sigma):
    flat = np.full((9, 9), 200.0)
    assert_allclose(filter2d(flat, "log", size=size, sigma=sigma), 0, atol=1e-11)


@pytest.mark.parametrize(("dtype", "hidden"), [("int16", -9999), ("float32", np.nan)])
def test_a_blur_leaves_masked_cells_out(dtype, hidden):
    image = np.ma.MaskedArray(np.full((5, 6), 10, dtype), fill_value=hidden)
    image[2, 2] = hidden
    image[2, 2] = np.ma.masked
    result = filter2d(image, "box")
    assert_allclose(result.data, 10, rtol=1e-6)
    assert_array_equal(result.mask, image.mask)
    assert_array_equal(result.filled()[2, 2], image.data[2, 2], strict=True)


@pytest.mark.parametrize("border", BORDERS)
def test_a_masked_blur_is_a_weighted_mean_of_the_rest(border):
    values, kernel = noise((9, 12, 2), "float64"), random.random((3, 4))
    mask = random.random(values.shape) < 0.2
    result = filter2d(np.ma.MaskedArray(np.where(mask, 1e30, values), mask), kernel, border)
    share = 1 - exact(mask, kernel, border) / kernel.sum()
    expected = exact(values * ~mask, kernel, border) / share
    assert_array_equal(result.mask, mask[1:-1, 2:-1] if border == "valid" else mask)
    assert_allclose(result.data, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("name", "reach"), [("laplacian4", 1), ("sobel", 2)])
def test_a_difference_that_needs_a_masked_cell_is_masked(name, reach):
    values, mask = noise((7, 8), "float64"), np.zeros((7, 8), bool)
    mask[3, 3] = True
    result = filter2d(np.ma.MaskedArray(np.where(mask, np.nan, values), mask), name)
    reached = ndimage.binary_dilation(mask, ndimage.generate_binary_structure(2, reach))
    assert_array_equal(result.mask, reached)
    assert_allclose(result.compressed(), NAMED[name](values)[~reached], rtol=0, atol=1e-13)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_magnitude_neither_overflows_nor_vanishes(scale):
    image = noise((20, 40), "float32") * np.float32(scale)
    expected = NAMED["sobel"](image.astype(float))
    assert_allclose(filter2d(image, "sobel"), expected, rtol=0, atol=3e-6 * scale)


def test_factors_are_found_only_where_they_are_exact():
    single = np.dtype(np.float32)
    bell = cv2.getGaussianKernel(31, 5, ktype=cv2.CV_32F)
    assert len(factorise((bell @ bell.T).astype(float), 4, single)[0]) == 1
    assert len(factorise(kernel_of("two terms", 15, 15), 4, single)[0]) == 2
    assert not factorise(np.ones((9, 9)) + 1e-4 * np.eye(9), 4, single)


@pytest.mark.parametrize(("kind", "side"), [("separable", 31), ("dense", 31), ("dense", 45)])
@pytest.mark.parametrize("stranger", [np.nan, np.inf, 1e30, 1e6, 0])
def test_an_output_depends_on_its_own_window_alone(kind, side, stranger):
    image, kernel = noise((120, 130), "float32"), kernel_of(kind, side, side)
    image[60:, 60:] = 0
    clean = exact(image, kernel, "valid")
    image[50, 20] = stranger or image[50, 20]
    result = filter2d(image, kernel, "valid")
    reached = np.zeros(result.shape, bool)
    reached[51 - side : 51, :21] = True
    assert_allclose(result[~reached], clean[~reached], rtol=0, atol=1e-6)
    assert not result[60:, 60:].any()
    assert_array_equal(np.isfinite(result), ~reached | np.isfinite(stranger))


def test_a_kernel_edited_in_place_is_a_new_kernel():
    image, kernel = np.ones((4, 4), np.float32), np.ones((3, 3))
    assert filter2d(image, kernel)[0, 0] == 9
    kernel[0, 0] = 3
    assert filter2d(image, kernel)[0, 0] == 11


@pytest.mark.parametrize("kernel", ["sobel", "gaussian", kernel_of("dense", 31, 31)])
def test_no_float_copy_of_the_image_is_made(kernel):
    image = np.full((3000, 4000), 7, np.uint8)
    filter2d(image, kernel)
    tracemalloc.start()
    with ThreadPoolExecutor(1) as pool:  # a new thread, which has no scratch yet
        pool.submit(filter2d, image, kernel).result()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * image.nbytes


def test_an_empty_image_stays_empty():
    assert filter2d(np.empty((0, 5, 3), np.uint8), "box").shape == (0, 5, 3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.ones(4), "box"), {}, r"not \(4,\)"),
        ((np.ones((4, 4), int), "box"), {}, "convert int64"),
        ((np.ones((4, 4)), "box"), {"dtype": bool}, "convert bool"),
        ((np.ones((4, 4)), "box", "mirror"), {}, "reflect, symmetric"),
        ((np.ones((4, 9)), "box", "valid"), {"size": 5}, "5 rows .* 4 rows"),
        ((np.ones((4, 4)), "box-x"), {}, "no kernel called"),
        ((np.ones((4, 4)), "sobel"), {"size": 5}, "takes no size"),
        ((np.ones((4, 4)), "gaussian"), {"size": 4}, "must be odd"),
        ((np.ones((4, 4)), "gaussian"), {"sigma": np.nan}, "sigma is from"),
        ((np.ones((4, 4)), "box"), {"size": 10**6}, "from 1 to 2047"),
        ((np.ones((4, 4)), [1, 2, 1]), {}, r"kernel\[None\] is a row"),
        ((np.ones((4, 4)), [[np.nan]]), {}, "NaN"),
        ((np.ones((4, 4)), [[1j]]), {}, "real numbers"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        filter2d(*arguments, **options)
