"""Filters image files into others."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from convpool.imagefiles import read_pages, write_pages
from convpool.images.effects import Effect
from convpool.images.preparing import Resize, to_grey

# Decoding and encoding take most of the time, on one core each. Each worker holds a whole image.
WORKERS = min(4, os.cpu_count() or 1)


@dataclass(frozen=True)
class Job:
    effect: Effect
    grey: bool = False
    resize: Resize | None = None
    figure: Path | None = None
    caption: str = ""

    def run(self, source: Path, target: Path) -> str:
        """Write one file, and describe it."""
        pages = read_pages(source)
        try:
            pages = list(map(to_grey, pages)) if self.grey else pages
            pages = list(map(self.resize, pages)) if self.resize else pages
            results = self.effect(pages)
        except ValueError as error:
            raise ValueError(f"cannot filter {source}: {error}") from error
        write_pages(target, results)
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
