"""Saving matplotlib figures."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from convpool.files import atomic_path


def check_figure_path(path: Path) -> None:
    """Refuse now, rather than after all the work."""
    if path.suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw a figure as {path}: end its name in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


def save_figure(figure: Figure, path: Path, dpi: int = 130) -> None:
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=dpi)
