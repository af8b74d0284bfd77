"""Slide a kernel over each channel of an image, as OpenCV's `filter2D` does by default."""

import numpy as np
import torch

import convpool


def correlate(pixels: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Filter (H, W, C) pixels into the same shape and dtype.

    The border is reflected about the outermost pixel. Integers are rounded and clipped once.
    """
    result = np.empty(pixels.shape, pixels.dtype)
    for channel in range(pixels.shape[2]):
        result[..., channel] = _saturate(_response(pixels[..., channel], kernel), pixels.dtype)
    return result


def _response(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    exact = np.result_type(plane.dtype, np.float32)  # float32 cannot hold every 32-bit integer
    border = [(size // 2, (size - 1) // 2) for size in kernel.shape]
    padded = torch.from_numpy(np.pad(plane, border, mode="reflect").astype(exact, copy=False))
    weight = torch.from_numpy(kernel.astype(exact))
    return convpool.conv2d(padded[None, None], weight[None, None])[0, 0].numpy()


def _saturate(response: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return response
    limits = np.iinfo(dtype)
    return np.rint(response, out=response).clip(limits.min, limits.max, out=response)
