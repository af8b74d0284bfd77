"""TIFF, through tifffile, as microscopy and mapping use it."""

from convpool.imagefiles.tiff.read import read_tiff
from convpool.imagefiles.tiff.write import encode_tiff

__all__ = ["encode_tiff", "read_tiff"]
