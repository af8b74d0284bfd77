"""Filter images with the same kernels as the neural-network operators."""

from pathlib import Path

from convpool.images.filtering import filter2d

SAMPLE = Path(__file__).with_name("camera.png")  # camera.txt has its credit

__all__ = ["SAMPLE", "filter2d"]
