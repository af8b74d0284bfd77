"""Printing lines that may hold a user's own text."""

import typer


def say(text: str, *, err: bool = False) -> None:
    """Print `text` as one line, with control characters spelled out instead of obeyed."""
    line = " ".join(part.strip() for part in text.splitlines())
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), err=err)
