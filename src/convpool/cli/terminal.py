"""Printing lines that may hold a user's own text."""

import re
import shlex
import sys
from pathlib import Path

import typer

from convpool.printing import printable


def say(text: str, *, err: bool = False) -> None:
    """Print `text` as one line, with control characters spelled out instead of obeyed."""
    line = " ".join(part.strip() for part in text.splitlines())
    typer.echo(printable(line), err=err)


def complain(problem: Exception | str) -> None:
    """Print one line about something that the user can mend."""
    if isinstance(problem, OSError) and problem.filename:
        problem = f"{problem.filename}: {problem.strerror}"
    say(f"convpool: error: {str(problem) or 'out of memory'}", err=True)


def quoted(path: Path) -> str:
    """Return `path` as it must be typed into the shell."""
    if sys.platform != "win32":
        return shlex.quote(str(path))
    # cmd.exe knows only double quotes, which no name on Windows may hold.
    return str(path) if re.fullmatch(r"[\w.:\\/-]+", str(path)) else f'"{path}"'
