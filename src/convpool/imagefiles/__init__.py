"""Image files to arrays and back, keeping every bit of depth, every page and the alpha channel."""

from convpool.imagefiles.formats import FORMATS, check_writable
from convpool.imagefiles.metadata import Metadata, Stack
from convpool.imagefiles.page import LUMA, MOST_BYTES, Page, are_alike, white
from convpool.imagefiles.read import read_pages
from convpool.imagefiles.write import write_pages

__all__ = [
    "FORMATS",
    "LUMA",
    "MOST_BYTES",
    "Metadata",
    "Page",
    "Stack",
    "are_alike",
    "check_writable",
    "read_pages",
    "white",
    "write_pages",
]
