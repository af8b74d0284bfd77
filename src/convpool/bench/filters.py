"""`filter2d` beside the fastest OpenCV call for each job."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import torch

import convpool
from convpool.bench.families import LOWEST_RATIO
from convpool.bench.timing import in_bursts, warm_threads

TARGET = 2.0
ROW = "{:<30} {:>9} {:>9} {:>7} {:>6}  {}"
SUMMARY = (
    "\nGeometric mean {geometric_mean:.2f}x, target {target:g}x. Cases under 0.9x: {slow_cases}. "
    "The worst is {worst_case}, at {worst_ratio:.2f}x."
)
SIZES = {"vga": (480, 640), "hd": (1080, 1920), "12mp": (3000, 4000)}
CHANNELS = {"grey": (), "rgb": (3,)}
DTYPES = ("uint8", "uint16", "float32")
KERNELS = {
    **{"laplacian": (3,), "sobel-x": (3,), "gaussian": (3, 5, 13, 31)},
    **{"box": (5, 21), "dense": (5, 7, 15, 21, 31)},
}


class FilterCase(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    kernel: str  # a name, or "dense" for random numbers, which do not separate
    side: int


@dataclass(frozen=True)
class FilterTiming:
    job: FilterCase
    ours: float
    peers: dict[str, float]
    error: float  # in levels for integers, and over the largest value for floats

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours

    @property
    def is_right(self) -> bool:
        return self.error <= (1e-5 if self.job.dtype == "float32" else 1)

    def row(self) -> str:
        best = min(self.peers, key=self.peers.__getitem__)
        times = f"{self.ours * 1e3:.3f}", f"{self.peers[best] * 1e3:.3f}"
        ratio = f"{self.ratio:.2f}x" if self.is_right else "FAILED"
        return ROW.format(self.job.name, *times, ratio, f"{self.error:.1g}", best)

    def data(self) -> dict[str, Any]:
        peers = {name: seconds * 1e3 for name, seconds in self.peers.items()}
        times = {"ours_ms": self.ours * 1e3, "peers_ms": peers}
        return {"case": self.job.name, **times, "ratio": self.ratio, "error": self.error}


def jobs() -> list[FilterCase]:
    kernels = [(name, side) for name, sides in KERNELS.items() for side in sides]
    return [
        FilterCase(
            f"{size}-{colour}-{dtype}-{name}-{side}",
            SIZES[size] + CHANNELS[colour],
            dtype,
            name,
            side,
        )
        for size, colour, dtype, (name, side) in itertools.product(SIZES, CHANNELS, DTYPES, kernels)
    ]


def prepare(threads: int) -> dict[str, str]:
    """Give both sides the same threads, and say which OpenCV this is."""
    try:
        import cv2
    except ImportError:
        raise ValueError("--filters needs OpenCV, which is in convpool's bench extra") from None
    cv2.setNumThreads(threads)
    torch.set_num_threads(threads)
    warm_threads()
    return {"opencv": cv2.__version__}


def time_filter(job: FilterCase, seconds: float) -> FilterTiming:
    random = np.random.default_rng(0)
    white = 1 if job.dtype == "float32" else np.iinfo(job.dtype).max
    image = (random.random(job.shape, np.float32) * white).astype(job.dtype)
    kernel, peers = _rivals(job, image, random)
    ours = partial(convpool.filter2d, image, kernel)
    expected = peers["filter2D"]().astype(np.float32)
    error = np.abs(ours() - expected).max() / (np.abs(expected).max() if white == 1 else 1)
    own_time, *times = map(median, in_bursts([ours, *peers.values()], seconds))
    return FilterTiming(job, own_time, dict(zip(peers, times, strict=True)), float(error))


def _rivals(
    job: FilterCase, image: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, dict[str, Callable[[], np.ndarray]]]:
    """The job's kernel, and every call that applies it."""
    import cv2

    size, calls = (job.side, job.side), {}
    row = column = np.asarray([[1 / job.side]] * job.side, np.float32)
    match job.kernel:
        case "dense":
            kernel = random.random(size, np.float32) * np.float32(2 / job.side**2)
        case "laplacian":
            kernel = np.pad(np.full((1, 1), 8, np.float32), 1, constant_values=-1)
        case "sobel-x":
            row, column = np.asarray(cv2.getDerivKernels(1, 0, job.side), np.float32)
            calls["Sobel"] = partial(cv2.Sobel, image, -1, 1, 0, ksize=job.side)
        case "gaussian":
            row = column = np.asarray(cv2.getGaussianKernel(job.side, 0), np.float32)
            calls["GaussianBlur"] = partial(cv2.GaussianBlur, image, size, 0)
        case "box":
            calls["blur"] = partial(cv2.blur, image, size)
    if calls:
        kernel = column @ row.T
        calls["sepFilter2D"] = partial(cv2.sepFilter2D, image, -1, row, column)
    return kernel, {**calls, "filter2D": partial(cv2.filter2D, image, -1, kernel)}


def heading(run: dict[str, Any]) -> str:
    title = "convpool {convpool} beside OpenCV {opencv}, {machine}, threads: {threads}\n\n"
    columns = ROW.format("case", "ours ms", "OpenCV ms", "ratio", "error", "fastest call")
    return title.format(**run) + columns


def summarise(timings: list[FilterTiming]) -> dict[str, Any]:
    worst = min(timings, key=lambda timing: timing.ratio)
    return {
        "geometric_mean": geometric_mean(timing.ratio for timing in timings),
        "target": TARGET,
        "slow_cases": sum(timing.ratio < LOWEST_RATIO for timing in timings),
        "worst_case": worst.job.name,
        "worst_ratio": worst.ratio,
    }
