"""A picture of every ratio, family by family."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from convpool.bench.families import Layout, TimedPass
from convpool.bench.results import FamilySummary
from convpool.figures import save_figure

PASS_TITLES = {TimedPass.FORWARD: "Forward", TimedPass.BACKWARD: "Forward and backward"}
# Each layout's colour, and its distance from the family's line.
LAYOUT_STYLES = {Layout.CONTIGUOUS: ("#0072b2", -0.13), Layout.CHANNELS_LAST: ("#e69f00", 0.13)}


def draw_chart(summaries: list[FamilySummary], title: str, path: Path) -> None:
    families = list(dict.fromkeys(summary.family for summary in summaries))
    passes = list(dict.fromkeys(summary.timed for summary in summaries))
    figure = Figure(figsize=(11, 1.9 + 0.5 * len(families)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for summary in summaries:
        _draw_family(panels[passes.index(summary.timed)], summary, families.index(summary.family))
    for panel, timed in zip(panels, passes, strict=True):
        _label(panel, families, PASS_TITLES[timed])
    handles, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))  # every family repeats the same labels
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title, fontsize="small", color="dimgrey", parse_math=False)
    save_figure(figure, path)


def _draw_family(panel: Axes, summary: FamilySummary, line: int) -> None:
    for layout, (colour, offset) in LAYOUT_STYLES.items():
        if ratios := [each.ratio for each in summary.timings if each.trial.layout is layout]:
            heights = [line + offset] * len(ratios)
            panel.scatter(ratios, heights, 22, colour, alpha=0.7, linewidths=0, label=layout.value)
    ends = line - 0.32, line + 0.32
    panel.vlines(summary.mean, *ends, "black", linewidth=2.5, label="geometric mean")
    if summary.target is not None:
        panel.vlines(summary.target, *ends, "#009e73", linestyles=":", linewidth=2, label="target")
    beside = panel.get_yaxis_transform()
    panel.text(1.01, line, f"{summary.mean:.1f}×", transform=beside, va="center", weight="bold")


def _label(panel: Axes, families: list[str], title: str) -> None:
    panel.set(title=title, xscale="log", xlabel="PyTorch's time over ours (right of 1× is a win)")
    panel.set_yticks(range(len(families)), families)
    panel.set_ylim(len(families) - 0.5, -0.5)
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.axvline(1, color="grey", linewidth=1, zorder=0)
    panel.grid(axis="x", alpha=0.2)
    panel.spines[["top", "right"]].set_visible(False)
