"""The `convpool` command: a file a subcommand, and here the one place that reports bad input."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated

import torch
import typer

from convpool.cli.bench import bench
from convpool.cli.explain import explain
from convpool.cli.filter import filter_images
from convpool.cli.predict import predict
from convpool.cli.terminal import complain, say
from convpool.cli.train import train
from convpool.printing import SPELL_OUT

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command("train")(train)
app.command("predict")(predict)
app.command("filter")(filter_images)
app.command("explain")(explain)
app.command("bench")(bench)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"convpool {version('convpool')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Readable 2-D convolution and pooling, compiled from Python to vector code."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for bad input, 2 for bad usage.

    Commands raise ValueError or OSError for what the user can mend, and that becomes one line.
    Anything else is a bug, and keeps its traceback.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors=SPELL_OUT)
    if not (sys.argv[1:] if arguments is None else arguments):
        arguments = ["--help"]
    command = typer.main.get_command(app)
    try:
        # Only when it reads sys.argv itself does Typer expand *.png, which Windows's shells do not.
        return command.main(arguments, "convpool", standalone_mode=False) or 0
    except typer.TyperException as error:
        complain(error.format_message())
        return error.exit_code
    except (ValueError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        complain(error)
        return 1
