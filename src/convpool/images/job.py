"""Filters image files into others."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from convpool.imagefiles import Page, read_pages, write_pages

# Decoding and encoding take most of the time, on one core each. Each worker holds a whole image.
WORKERS = min(4, os.cpu_count() or 1)

# A step sees all of a file's pages, whose metadata says how they are stacked.
PageStep = Callable[[list[Page]], list[Page]]


@dataclass(frozen=True)
class FilterJob:
    preparations: list[PageStep]  # a figure shows the input after these
    effects: list[PageStep]
    keep_location: bool = False
    figure: Path | None = None
    caption: str = ""

    def run(self, source: Path, target: Path) -> str:
        """Write one file, and describe it."""
        pages = read_pages(source)
        try:
            pages = _in_turn(self.preparations, pages)
            results = _in_turn(self.effects, pages)
        except ValueError as error:
            raise ValueError(f"cannot filter {source}: {error}") from error
        write_pages(target, results, keep_location=self.keep_location)
        if self.figure:
            from convpool.images.comparison import save_comparison  # late: matplotlib is slow

            save_comparison(pages[0], results[0], self.caption, self.figure)
        height, width, _ = results[0].colour.shape
        size = f"{width}×{height}" if len(results) == 1 else f"{len(results)} pages"
        return f"{size}, {results[0].colour.dtype}"

    def run_all(self, pairs: dict[Path, Path]) -> Iterator[str | Exception]:
        """Each file's description, or what is wrong with it, in order."""

        def attempt(source: Path, target: Path) -> str | Exception:
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                return self.run(source, target)
            except (ValueError, OSError, MemoryError) as error:
                return error

        with ThreadPoolExecutor(WORKERS) as pool:
            yield from pool.map(attempt, pairs, pairs.values())


def _in_turn(steps: list[PageStep], pages: list[Page]) -> list[Page]:
    for step in steps:
        pages = step(pages)
    return pages
