"""Which input file becomes which output file."""

import os
import unicodedata
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path

from convpool.folders import find_images


def pair_up(inputs: list[Path], folder: Path, suffix_for: Callable[[str], str]) -> dict[Path, Path]:
    """Each image's place in `folder`. It keeps its name, with a number if that is taken."""
    wanted: dict[Path, Path] = {}
    seen: set[str] = set()
    for given in inputs:
        for source, name in _images(given, folder):
            if (real := os.path.realpath(source)) not in seen:
                seen.add(real)
                wanted[source] = folder / name.with_suffix(suffix_for(name.suffix))

    pairs, taken, reserved = {}, set(), set(map(_folded, wanted.values()))
    for source, target in wanted.items():
        if _folded(target) in taken:
            numbered = (target.with_stem(f"{wanted[source].stem}-{n}") for n in count(2))
            target = next(path for path in numbered if _folded(path) not in reserved)
            reserved.add(_folded(target))
        taken.add(_folded(target))
        pairs[source] = target
    return pairs


def _images(given: Path, results: Path) -> list[tuple[Path, Path]]:
    """Each image and its name, which for one in a folder includes its subfolders."""
    if not given.is_dir():
        return [(given, Path(given.name))]
    images, _ = find_images(
        given, skips=lambda folder: results.is_dir() and folder.samefile(results)
    )
    if not images:
        raise ValueError(f"{given} holds no images")
    return [(given.joinpath(*parts), Path(*parts)) for parts in images]


def _folded(path: Path) -> str:
    """Many file systems take names that differ in case, or in how an accent is spelled, as one."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def check_spared(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse to write over an input, under any of its names."""
    identities = {_identity(path) for path in inputs if os.path.exists(path)}
    for path in outputs:
        if path.exists() and _identity(path) in identities:
            raise ValueError(f"cannot write {path}: it is an input; choose another name or folder")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
