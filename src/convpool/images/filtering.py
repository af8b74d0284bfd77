"""`filter2d`: checks its arguments, and picks the cheapest way to apply the kernel."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convpool.cpu.image import filtering
from convpool.cpu.image.image_tiles import gather
from convpool.cpu.image.numpy_programs import ArrayProgram, is_addressable
from convpool.geometry import GeometryError
from convpool.images import fourier
from convpool.images.factors import factorise, fixed_point
from convpool.images.kernels import make_kernels
from convpool.images.masked import filter_known

BORDERS = ("reflect", "symmetric", "replicate", "circular", "zeros", "valid")
DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# The type that pixels are summed in. float32 cannot hold every 32-bit integer.
PRECISIONS = {np.dtype(name): np.result_type(name, FLOAT32) for name in DTYPES}

Method = Callable[[tuple[np.ndarray, np.ndarray], str], None]  # ((out, image), border)


def filter2d(
    image: ArrayLike,
    kernel: str | ArrayLike,
    border: str = "reflect",
    *,
    dtype: DTypeLike | None = None,
    size: int | None = None,
    sigma: float | None = None,
) -> np.ndarray:
    """Slide a kernel over each channel of an (H, W) or (H, W, C) image, as `cv2.filter2D` does.

    `kernel` is an array or a name, such as "sobel" or "gaussian", which takes `size` and `sigma`.
    The result has the image's dtype, unless given another, and is rounded and saturated once.
    A masked array gives a masked array, which no masked value has reached.

    >>> filter2d(np.array([[0, 0, 90, 0]], np.uint8), [[-1, 3, -1]])
    array([[  0,   0, 255,   0]], dtype=uint8)
    >>> filter2d(np.array([[0, 0, 90, 0]], np.uint8), [[-1, 3, -1]], "valid", dtype=np.int16)
    array([[-90, 270]], dtype=int16)
    """
    kernels = make_kernels(kernel, size, sigma)
    if isinstance(image, np.ma.MaskedArray):
        return _filter_masked(image, kernels, border, dtype)
    return apply_kernels(np.asarray(image), kernels, border, dtype)


def _filter_masked(
    image: np.ma.MaskedArray, kernels: np.ndarray, border: str, dtype: DTypeLike | None
) -> np.ma.MaskedArray:
    if not np.ma.is_masked(image):
        return np.ma.MaskedArray(apply_kernels(image.data, kernels, border, dtype))
    own = image.dtype.newbyteorder("=")
    dtype = own if dtype is None else np.dtype(dtype)
    shape = filtered_shape(image.shape, kernels, border)
    values = _padded(image.data.astype(precision_for(own, dtype)), kernels, border)
    missing = _padded(np.ma.getmaskarray(image).astype(np.uint8), kernels, border) != 0
    response, missing = filter_known(values, missing, kernels, correlate_inside)
    fill = image.fill_value if dtype == own else None
    return np.ma.MaskedArray(rounded(response, dtype), missing, fill_value=fill).reshape(shape)


def _padded(image: np.ndarray, kernels: np.ndarray, border: str) -> np.ndarray:
    image, (_, rows, columns) = np.atleast_3d(image), kernels.shape
    if border == "valid":
        return image
    height, width, channels = image.shape
    padded = np.empty((height + rows - 1, width + columns - 1, channels), image.dtype)
    gather(padded[None], image, -(rows // 2), -(columns // 2), 0, border)
    return padded


def correlate_inside(padded: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    return apply_kernels(padded, kernels, "valid")


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats as pixels of `dtype`: integers are rounded and saturated, and NaN becomes 0."""
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    return np.nan_to_num(values.clip(limits.min, limits.max), copy=False).round().astype(dtype)


def apply_kernels(
    image: np.ndarray, kernels: np.ndarray, border: str, dtype: DTypeLike | None = None
) -> np.ndarray:
    if not is_addressable(image):
        image = image.astype(image.dtype.newbyteorder("="))
    dtype = image.dtype if dtype is None else np.dtype(dtype)
    # The key holds the kernel's values, so a kernel that was edited in place is a new one.
    find = _method if kernels.size <= 128**2 else _method.__wrapped__
    method = find(kernels.tobytes(), kernels.dtype, kernels.shape, image.dtype, dtype)
    out = np.empty(filtered_shape(image.shape, kernels, border), dtype)
    if out.size:
        method((out, image) if image.ndim == 3 else (out[..., None], image[..., None]), border)
    return out


def precision_for(source: np.dtype, result: np.dtype) -> np.dtype:
    for dtype in source, result:
        if dtype not in PRECISIONS:
            raise TypeError(f"pixels are {', '.join(DTYPES)}; convert {dtype} with astype")
    return max(PRECISIONS[source], PRECISIONS[result])


def filtered_shape(shape: tuple[int, ...], kernels: np.ndarray, border: str) -> tuple[int, ...]:
    if len(shape) not in (2, 3):
        raise GeometryError(f"an image has the shape (H, W) or (H, W, C), not {shape}")
    if border not in BORDERS:
        raise ValueError(f"border is one of {', '.join(BORDERS)}, not {border!r}")
    if border != "valid":
        return shape
    (height, width), (_, rows, columns) = shape[:2], kernels.shape
    if rows > height or columns > width:
        raise GeometryError(
            f"a kernel of {rows} rows and {columns} columns does not fit inside an image of "
            f"{height} rows and {width} columns: choose a border other than valid"
        )
    return height - rows + 1, width - columns + 1, *shape[2:]


@lru_cache(64)
def _method(
    values: bytes, dtype: np.dtype, shape: tuple[int, ...], source: np.dtype, result: np.dtype
) -> Method:
    precision = precision_for(source, result)
    kernels = np.frombuffer(values, dtype).astype(FLOAT64).reshape(shape)
    largest = np.abs(kernels).max()
    if not np.isfinite(largest):
        raise ValueError("the kernel holds a NaN or an infinity")
    if largest and not 1e-25 < largest < 1e25:  # its sums might leave float32's range
        precision = FLOAT64
    if len(kernels) == 2:
        return ArrayProgram(filtering.gradient_magnitude, kernels.astype(precision))

    # Costs are in multiply-adds a pixel. A pass along rows loads a number for each, and is slower.
    [kernel], (_, rows, columns) = kernels, shape
    direct, transform, term = kernel.size, fourier.cost(rows), rows + 1.5 * columns + 8
    most_terms = max(min(direct, transform) // term, direct > term)
    if factors := factorise(kernel, int(most_terms), precision):
        return ArrayProgram(filtering.correlate_factors, *factors)
    if direct > transform:
        return partial(fourier.correlate, kernel.astype(precision))
    if source == np.uint8 and result.kind != "f" and (found := fixed_point(kernel)):
        integers, shift = found  # twice as many of these fit in a vector
        return ArrayProgram(_shifted(shift), integers)
    return ArrayProgram(filtering.correlate, kernel.astype(precision))


@cache
def _shifted(shift: int) -> Callable[..., None]:
    """Plans are cached by their function, so kernels with one shift must share it."""
    return partial(filtering.correlate, shift=shift)
