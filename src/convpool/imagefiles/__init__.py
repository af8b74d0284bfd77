"""Image files to arrays and back, keeping every bit of depth, every page and the alpha channel."""

from convpool.imagefiles.formats import FORMATS, check_writable
from convpool.imagefiles.page import LUMA, Page, are_alike, white
from convpool.imagefiles.read import read_pages
from convpool.imagefiles.write import write_pages

__all__ = [
    "FORMATS",
    "LUMA",
    "Page",
    "are_alike",
    "check_writable",
    "read_pages",
    "white",
    "write_pages",
]
