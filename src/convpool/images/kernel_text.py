"""Reads a kernel as people type it or save it."""

import csv
import os
import re
import unicodedata
from pathlib import Path

import charset_normalizer
import numpy as np

from convpool.images.kernels import NAMES

MOST_BYTES = 128 << 20
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_DECIMAL_COMMA = r"[-+]?\d+,\d+(e[-+]?\d+)?"


def read_kernel(given: str) -> str | np.ndarray:
    """The numbers in a file or typed inline, or else `given` itself, as a name."""
    path = Path(os.path.expanduser(given))
    if given not in NAMES and os.path.isfile(path):  # many a folder has a file called log
        return _read_file(path)
    if re.fullmatch(r"\s*[a-zA-Z][\w-]*\s*", given):
        return given
    if not re.match(r"\s*[\[({\s]*[-+−–]?\.?\d", given) or re.search(r"\.[a-zA-Z]{3}$", given):
        raise ValueError(f"--kernel {given!r} is no name, no rows of numbers and no file")
    return _parse(_plain(given).replace(";", "\n"), "--kernel", titled=False)


def _read_file(path: Path) -> np.ndarray:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, too large for a kernel")
    if path.suffix.lower() == ".npy":
        try:  # mapped, so that a header's claim of a huge shape allocates nothing
            return np.atleast_2d(np.lib.format.open_memmap(path, "r"))
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of plain numbers: {error}") from error
    # Comments and code fences go. A spreadsheet's #DIV/0! stays, to be reported.
    text = re.sub(r"(?m)^\s*(%|//|```).*|#(?![A-Z/0]+[!?,;\t]|N/A).*", "", _plain(_read_text(path)))
    # In one line of several numbers a cell, semicolons end rows. Otherwise they are a CSV file's.
    if re.fullmatch(r"\s*[^\n\r]*;\s*[^\s;]+,?[ \t]+[^\s;][^\n\r]*\s*", text):
        text = text.replace(";", "\n")
    return _parse(text, str(path), titled=True)


def _read_text(path: Path) -> str:
    """Bytes that are valid UTF-8 are that, though a lone minus sign also reads well as Thai."""
    readings = charset_normalizer.from_path(path, threshold=1)
    if not readings:
        raise ValueError(f"{path} is neither text nor named .npy")
    return str(
        next((each for each in readings if "utf_8" in each.could_be_from_charset), readings[0])
    )


def _plain(text: str) -> str:
    """One spelling for digits, minus signs and brackets. Spreadsheets may write -4 as (4)."""
    text = re.sub(r"(?<!\w)\((\d+[.]?\d*)\)", r"-\1", unicodedata.normalize("NFKC", text))
    return text.translate(str.maketrans("−–⁄(){}", "--/[][]"))


def _parse(text: str, source: str, titled: bool) -> np.ndarray:
    text = re.sub(r"\][ \t,;]*\[", "\n", text)  # a nested list
    lines = re.sub(r"[\[\]\ufeff]|(?im:^\w+\s*=\s*(np\.)?(array)?)", "", text).splitlines()
    numbered = [(n, line) for n, line in enumerate(lines, 1) if re.search(r'[^\s,;"]', line)]
    rows = [(n, _cells(line)) for n, line in numbered]
    while titled and rows and _is_title(rows[0][1], width=len(rows[-1][1])):
        del rows[0]
    if not rows:
        raise ValueError(f"{source} holds no rows of numbers")
    if titled:
        rows = _without_labels(rows, source)
    for n, cells in rows:
        if len(cells) != len(rows[0][1]):
            raise ValueError(
                f"{source}: row {n} has {len(cells)} numbers, and row {rows[0][0]} "
                f"has {len(rows[0][1])}"
            )
    if all(re.fullmatch(r"\s*[-+]?0,\d\d+\s*", line) for _, line in numbered):
        raise ValueError(
            f"{source}: {numbered[0][1].strip()} may be one number or two: use a point"
        )
    return np.array([[_number(cell, f"{source}, row {n}") for cell in cells] for n, cells in rows])


def _cells(line: str) -> list[str]:
    """A comma is a decimal comma only where something else parts the cells."""
    line = line.strip(" ").rstrip(",; \t")
    words = line.replace('"', "").split()
    spaced = all("," not in word or re.fullmatch(_DECIMAL_COMMA, word, re.I) for word in words)
    if ";" in line or ("\t" in line.strip() and spaced):
        delimiter = ";" if ";" in line else "\t"
    elif "," in line and not (spaced and len(words) > 1):
        delimiter = ","
    else:
        return [""] * line.startswith("\t") + words
    [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _is_title(cells: list[str], width: int) -> bool:
    """A row of the kernel with a slip in one cell, or with NaNs, must be reported instead."""
    filled = list(filter(None, cells))
    words = [cell for cell in filled if re.match(r"(?i)\W*(?!nan$|inf$)[^\W\d]", cell)]
    other_shape = width not in (len(filled), len(filled) - len(words))
    return 2 * len(words) > len(filled) or (filled[0] in words and other_shape)


def _without_labels(rows: list[tuple[int, list[str]]], source: str) -> list[tuple[int, list[str]]]:
    """Drop empty margins, and the row and column numbers that pandas saves by default."""
    while all(cells[0] == "" for _, cells in rows):
        rows = [(n, cells[1:]) for n, cells in rows]
    (_, first), *others = rows
    counting = [str(index) for index in range(len(first))]
    if others and first == ["", *counting[:-1]]:
        return [(n, cells[1:]) for n, cells in others]
    if first == counting and len(others) == len(first) > 1:
        raise ValueError(
            f"{source} starts with {','.join(first)}, which may be column numbers: "
            "delete that row, or write 0.0 if it belongs to the kernel"
        )
    return rows


def _value(cell: str) -> float | None:
    """A number, or a fraction such as 1/9."""
    parts = cell.replace(",", ".").lower().split("/")
    if len(parts) > 2 or not all(re.fullmatch(_NUMBER, part.strip()) for part in parts):
        return None
    numerator, denominator, *_ = *map(float, parts), 1
    return numerator / denominator if denominator else None


def _number(cell: str, place: str) -> float:
    if (value := _value(cell)) is None:
        raise ValueError(f"{place}: {repr(cell[:40]) if cell else 'an empty cell'} is not a number")
    return value
