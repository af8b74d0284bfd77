"""Large kernels, tile by tile. Along a row, correlation is a product of Fourier transforms.

Down the columns it stays a sum, of two multiply-adds a pixel for each row of the kernel. That costs
less than a second transform would.

A transform mixes a whole row of a tile, so its rounding error follows the largest pixel there, and
a NaN would fill it. Tiles in which that could show are done with more care.
"""

import itertools

import numpy as np
import torch

from convpool import ops
from convpool.cpu.image import filtering, image_tiles
from convpool.cpu.image.numpy_programs import ArrayProgram
from convpool.cpu.tiles.axes import ceil_div, even_share
from convpool.simd import host

WIDEST_RANGE = 32  # between a tile's largest pixel and that of its dimmest window
QUICK_WIDTHS = sorted(odd << shift for odd in (1, 3, 5) for shift in range(4, 12))
VALUES_A_TILE = 2**17
DIRECT = ArrayProgram(filtering.correlate)


def cost(rows: int) -> int:
    """How many direct multiply-adds take as long as one pixel does, for a kernel of these rows."""
    return 23 * host().lanes(np.dtype(np.float32)) + 2 * rows


def correlate(kernel: np.ndarray, arrays: tuple[np.ndarray, np.ndarray], border: str) -> None:
    out, image = arrays
    (height, width, channels), (rows, columns) = out.shape, kernel.shape
    tile_width = _tile_width(width, columns)
    # The results that a tile gives.
    down = even_share(height, max(VALUES_A_TILE // (tile_width * channels), 2 * rows))
    across, shape = tile_width - columns + 1, (down + rows - 1, tile_width)
    above = filtering.filter_axis(height, rows, border).low
    before = filtering.filter_axis(width, columns, border).low
    count = torch.get_num_threads()  # each keeps to its own tile, from the first step to the last
    room = np.empty((count, channels, *shape), kernel.dtype)
    tile_filter = TileFilter(kernel, shape, image.dtype, out.dtype)

    for top, left in itertools.product(range(0, height, down), range(0, width, count * across)):
        part = out[top : top + down, left : left + count * across]
        stack = room[: ceil_div(part.shape[1], across)]
        pixels = stack.transpose(0, 2, 3, 1)
        image_tiles.gather(pixels, image, top - above, left - before, across, border)
        results = tile_filter(stack.reshape(-1, *shape)).reshape(*stack.shape[:2], down, -1)
        image_tiles.scatter(part, results.transpose(0, 2, 3, 1), across)


def _tile_width(outputs: int, taps: int) -> int:
    """Narrow tiles are mostly overlap. Wide ones leave the cache, and overhang the image."""

    def work(width: int) -> float:
        return ceil_div(outputs, width - taps + 1) * width * max(width, 256) ** 0.25

    return min((width for width in reversed(QUICK_WIDTHS) if width >= taps), key=work)


class TileFilter:
    """Takes planes of (n, h, w). Their results have fewer rows, and spare columns at the end."""

    def __init__(
        self, kernel: np.ndarray, shape: tuple[int, int], source: np.dtype, result: np.dtype
    ) -> None:
        self.kernel, self.shape, self.limits = kernel, shape, np.finfo(kernel.dtype)
        spectrum = np.fft.rfft(kernel.astype(np.float64), shape[1], norm="forward").conj()
        parts = np.stack([spectrum.real, spectrum.imag]).repeat(2, axis=2)
        self.parts = {kernel.dtype: parts.astype(kernel.dtype), parts.dtype: parts}
        gain = float(np.abs(kernel).sum())
        self.overflowing = float(self.limits.max) / shape[1] / max(gain, 1)
        # Up to this magnitude, rounding to integers hides the transform's error.
        self.harmless = (
            1 / (32 * gain * float(self.limits.eps)) if result.kind != "f" and gain else 0
        )
        self.always_safe = source.kind != "f" and np.iinfo(source).max <= self.harmless

    def __call__(self, planes: np.ndarray) -> np.ndarray:
        (height, width), (rows, columns) = self.shape, self.kernel.shape
        even = np.full(len(planes), True) if self.always_safe else self._are_even(planes)
        if even.any():
            results = self._transform(planes)
        else:
            results = np.empty_like(planes[:, : height - rows + 1])
        for n in np.flatnonzero(~even):
            self._with_care(results[n, :, : width - columns + 1], planes[n])
        return results

    def _transform(self, planes: np.ndarray) -> np.ndarray:
        spectra = torch.fft.rfft(torch.from_numpy(planes)).numpy()
        sums = image_tiles.correlate_spectra(spectra, self.parts[planes.dtype])
        return torch.fft.irfft(torch.from_numpy(sums), norm="forward").numpy()

    def _are_even(self, planes: np.ndarray) -> np.ndarray:
        """Each window holds a whole block of half its size, so the dimmest block bounds all."""
        rows, columns = (ceil_div(taps, 2) for taps in self.kernel.shape)
        bands = image_tiles.band_magnitudes(planes, rows)
        blocks = np.maximum.reduceat(bands, range(0, self.shape[1], columns), axis=2)
        largest = blocks.max(axis=(1, 2)).astype(np.float64)
        dimmest = blocks[:, : self.shape[0] // rows, : self.shape[1] // columns].min(axis=(1, 2))
        close = (largest / WIDEST_RANGE <= dimmest) | (largest <= self.harmless)
        return close & (largest < self.overflowing)

    def _with_care(self, out: np.ndarray, plane: np.ndarray) -> None:
        if self.kernel.size > 4 * cost(len(self.kernel)):
            # In float64 a far wider range is safe. Windows of zeros, or with a NaN, are known.
            magnitudes = torch.from_numpy(np.abs(plane))[None]
            windows = ops.max_pool2d(magnitudes, self.kernel.shape, stride=1)[0].numpy()
            numbers = np.where(np.isnan(plane), np.float64(0), plane)
            largest, dimmest = np.abs(numbers).max(), windows[windows > 0].min(initial=np.inf)
            widest = WIDEST_RANGE * float(self.limits.eps) / np.finfo(np.float64).eps
            if largest < self.overflowing and largest / widest <= dimmest:
                results = self._transform(numbers[None])[0, :, : out.shape[1]]
                out[:] = np.where(windows > 0, results, windows)
                return
        DIRECT((out[..., None], plane[..., None], self.kernel), "valid")
