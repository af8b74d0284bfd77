"""Printing lines that may hold a user's own text."""

import typer


def say(text: str, *, err: bool = False) -> None:
    """Print `text` as one line, with control characters spelled out instead of obeyed."""
    line = " ".join(part.strip() for part in text.splitlines())
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), err=err)


def complain(problem: Exception | str) -> None:
    """Print one line about something that the user can mend."""
    if isinstance(problem, OSError) and problem.filename:
        problem = f"{problem.filename}: {problem.strerror}"
    say(f"convpool: error: {str(problem) or 'out of memory'}", err=True)
