"""The picture of a run: loss and accuracy, epoch by epoch."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from convpool.figures import save_figure
from convpool.training.trainer import Epoch


def save_curves(history: Sequence[Epoch], path: Path, title: str) -> None:
    """Draw the training loss beside the training and test accuracy."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(title)
    loss, accuracy = figure.subplots(1, 2)
    numbers = range(1, len(history) + 1)
    for axes, name, values, style, digits in (
        (loss, "train", [epoch.train_loss for epoch in history], "o-", ".3f"),
        (accuracy, "train", [epoch.train_acc for epoch in history], "o-", ".1%"),
        (accuracy, "test", [epoch.test_acc for epoch in history], "s--", ".1%"),
    ):
        axes.plot(numbers, values, style, markersize=4, label=f"{name}: {values[-1]:{digits}}")
    loss.set(ylabel="cross-entropy loss", ylim=(0, None))
    accuracy.set(ylabel="accuracy", ylim=(0, 1.02))
    accuracy.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    for axes in (loss, accuracy):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(title="last epoch")
    save_figure(figure, path, dpi=150)
