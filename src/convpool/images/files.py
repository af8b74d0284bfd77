"""Filter an image file into another."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from convpool.imagefiles import Page, check_writable, read_pages, write_pages
from convpool.images.correlate import correlate


def filter_file(source: Path, target: Path, kernel: np.ndarray) -> list[Page]:
    """Filter the colour of every page, keep its alpha, and return the pages written."""
    if target.exists() and target.samefile(source):
        raise ValueError(f"cannot write {target}: it is the input; choose another name")
    pages = read_pages(source)
    check_writable(target, pages)  # the result has the input's size and depth, so refuse early
    filtered = [replace(page, colour=correlate(page.colour, kernel)) for page in pages]
    write_pages(target, filtered)
    return filtered
