"""`convpool bench`: our operators, networks and filters beside their peers."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track

from convpool.bench import filters as filter_bench
from convpool.bench import network_report, report
from convpool.bench.cases import TimedOperator
from convpool.bench.choose import custom_case, family_cases, named, network_cases
from convpool.bench.families import CUDA_FAMILIES, Device, Family, Layout, Precision, TimedPass
from convpool.bench.memory import check_memory_is_measurable
from convpool.bench.published import imported
from convpool.bench.results import Failure, Measurement, Result, summarise
from convpool.bench.runner import run_trials, run_workloads
from convpool.bench.workloads import CUDA_WORKLOADS, Work, Workload
from convpool.gpu.families import has_triton

TRIAL_SECONDS, NETWORK_SECONDS = 0.15, 2.0


def _cases(*names: str, help: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Families of shapes", **options)


def _shape(help: str, **options: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="One shape of your own", **options)


def _networks(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Whole networks")


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="For --networks: models of torchvision, timm or transformers."),
    ] = None,
    family: Annotated[list[Family] | None, _cases(help="Only this family. Repeatable.")] = None,
    case: Annotated[
        list[str] | None, _cases(help="Only this case; wildcards work. Repeatable.")
    ] = None,
    generate: Annotated[
        int,
        _cases(help="Draw this many shapes a family, or networks from timm.", min=0, max=10_000),
    ] = 0,
    seed: Annotated[int, _cases(help="What --generate draws.")] = 0,
    networks: Annotated[
        bool, _networks("--networks", help="Time the named networks, or twelve well-known ones.")
    ] = False,
    work: Annotated[list[Work] | None, _networks(help="Only this workload. Repeatable.")] = None,
    memory: Annotated[
        bool, _networks("--memory", help="Measure each training step's peak memory too.")
    ] = False,
    filters: Annotated[
        bool, typer.Option("--filters", help="Time filter2d beside OpenCV; --case picks some.")
    ] = False,
    shape: Annotated[str | None, _shape("The input, such as 8x64x56x56.")] = None,
    operator: Annotated[TimedOperator | None, _shape("conv2d unless given.")] = None,
    out_channels: Annotated[int | None, _shape("The input's unless given.", min=1)] = None,
    kernel: Annotated[
        str | None, _shape("3 unless given; or 1x7. For adaptive pooling, the output's size.")
    ] = None,
    stride: Annotated[str | None, _shape("1 unless given; for pooling, the kernel's size.")] = None,
    padding: Annotated[str | None, _shape("0 unless given.")] = None,
    dilation: Annotated[str | None, _shape("1 unless given.")] = None,
    groups: Annotated[int | None, _shape("1 unless given.", min=1)] = None,
    layout: Annotated[Layout | None, typer.Option(help="Only this layout.")] = None,
    timed: Annotated[
        TimedPass | None, typer.Option("--pass", help="Only this pass; backward includes forward.")
    ] = None,
    dtype: Annotated[Precision, typer.Option(help="The tensors' type.")] = Precision.FLOAT32,
    device: Annotated[
        Device, typer.Option(help="cuda times the Triton kernels beside cuDNN.")
    ] = Device.CPU,
    threads: Annotated[
        int | None, typer.Option(help="For both sides. PyTorch's default.", min=1, max=1024)
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            help=f"Timing for each row: {TRIAL_SECONDS:g}, or {NETWORK_SECONDS:g} for a network.",
            min=0,
            max=3600,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    chart: Annotated[Path | None, typer.Option(help="Draw the ratios in this file.")] = None,
) -> None:
    """Time convolution and pooling beside PyTorch's, and check the values."""
    layer = _given(operator=operator, out_channels=out_channels, groups=groups)
    layer |= _given(kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    threads = threads or torch.get_num_threads()
    if device is Device.CUDA:
        _check_cuda(filters)
    if not networks and (names or work or memory):
        stray = f"the name {names[0]!r}" if names else "--work" if work else "--memory"
        raise ValueError(f"{stray} needs --networks")
    if networks or filters:
        suite = "--networks" if networks else "--filters"
        others = layer | _given(family=family or None, shape=shape)
        others |= _given(generate=(filters and generate) or None)
        others |= _given(layout=layout, chart=chart, filters=(networks and filters) or None)
        others |= _given(**{"pass": timed})
        if others:
            raise ValueError(f"{suite} takes no --{next(iter(others)).replace('_', '-')}")
        if dtype is not Precision.FLOAT32:
            types = "float32" if networks else ", ".join(filter_bench.DTYPES)
            raise ValueError(f"{suite} times {types}, not {dtype}")
    if seconds is None:
        seconds = NETWORK_SECONDS if networks else TRIAL_SECONDS
    if filters:
        return _bench_filters(case or [], seconds, threads, as_json)
    if networks and device is Device.CUDA:
        if names or generate or work or memory:
            raise ValueError("--networks on cuda times the trainer, and takes only --case")
        return _bench_networks(named(CUDA_WORKLOADS, case or []), seconds, threads, False, as_json)
    if networks:
        if memory:
            check_memory_is_measurable()
        workloads = _runnable(network_cases(names or [], generate, seed, case or [], work or []))
        return _bench_networks(workloads, seconds, threads, memory, as_json)
    if shape is None and layer:
        raise ValueError(f"--{next(iter(layer)).replace('_', '-')} needs --shape")
    if shape is None:
        usual_families = CUDA_FAMILIES if device is Device.CUDA and not case else []
        cases = family_cases(family or usual_families, case or [], generate, seed)
    elif family or case or generate:
        raise ValueError("--shape times one shape: leave out --family, --case and --generate")
    else:
        cases = [custom_case(shape, **layer)]
    if chart:
        from convpool.bench.chart import draw_chart  # late: matplotlib loads slowly
        from convpool.figures import check_figure_path

        check_figure_path(chart)

    choices = product(cases, [layout] if layout else Layout, [timed] if timed else TimedPass)
    trials = [Measurement(*choice, dtype, device) for choice in choices]
    run = report.conditions(dtype, threads, device)
    pending = run_trials(trials, seconds, threads)
    results = _print_json(run, pending, len(trials)) if as_json else _print_table(run, pending)
    if chart and (summaries := summarise(results)):
        draw_chart(summaries, report.title(run), chart)
    _raise_failures(results)


def _check_cuda(filters: bool) -> None:
    if filters:
        raise ValueError("--filters runs on the CPU: leave out --device")
    if not torch.cuda.is_available():
        raise ValueError(
            f"--device cuda needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none"
        )
    if not has_triton():
        raise ValueError("--device cuda needs Triton, which is in convpool's gpu extra")


def _runnable(workloads: list[Workload]) -> list[Workload]:
    """Leave out, and say so, the listed networks whose package is missing."""
    for package in sorted({workload.network.package for workload in workloads} - {""}):
        try:
            imported(package)
        except ValueError as error:
            workloads = [each for each in workloads if each.network.package != package]
            if not workloads:
                raise
            typer.echo(f"Leaving out some cases: {error}", err=True)
    return workloads


def _bench_networks(
    workloads: list[Workload], seconds: float, threads: int, with_memory: bool, as_json: bool
) -> None:
    run = report.conditions(Precision.FLOAT32, threads, workloads[0].device)
    table = network_report.Table(workloads)
    if not as_json:
        typer.echo(f"{report.title(run)}\n\n{table.heading()}")
    outcomes = []
    for outcome in run_workloads(workloads, seconds, threads, with_memory):
        outcomes.append(outcome)
        if not as_json:
            typer.echo(table.row(outcome))
    if as_json:
        typer.echo(json.dumps(run | network_report.as_data(outcomes)))
    elif summary := network_report.summary(outcomes):
        typer.echo(f"\n{summary}")
    if failed := [each for each in outcomes if each.failure]:
        first = f"{failed[0].workload.name}: {failed[0].failure}"
        raise ValueError(f"{len(failed)} of {len(outcomes)} networks failed; the first was {first}")


def _bench_filters(names: list[str], seconds: float, threads: int, as_json: bool) -> None:
    chosen = named(filter_bench.jobs(), names)
    run = report.conditions(Precision.FLOAT32, threads) | filter_bench.prepare(threads)
    del run["dtype"]
    if not as_json:
        typer.echo(filter_bench.heading(run))
    timings = []
    for job in chosen:
        timings.append(filter_bench.time_filter(job, seconds))
        if not as_json:
            typer.echo(timings[-1].row())
    if wrong := [timing.job.name for timing in timings if not timing.is_right]:
        raise ValueError(f"{len(wrong)} results differ from OpenCV's; the first was {wrong[0]}")
    summary = filter_bench.summarise(timings)
    data = run | summary | {"filters": [timing.data() for timing in timings]}
    typer.echo(json.dumps(data) if as_json else filter_bench.SUMMARY.format(**summary))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _print_table(run: dict[str, Any], pending: Iterator[Result]) -> list[Result]:
    typer.echo(f"{report.title(run)}\n\n{report.HEADING}")
    results = []
    for result in pending:
        typer.echo(report.row(result))
        results.append(result)
    if summaries := summarise(results):
        typer.echo("\n".join(["", report.SUMMARY_HEADING, *map(report.summary_row, summaries)]))
    return results


def _print_json(run: dict[str, Any], pending: Iterator[Result], total: int) -> list[Result]:
    console = Console(stderr=True)
    quiet = not console.is_terminal
    # No refreshing thread: it would take a core from the kernels being timed.
    results = list(
        track(pending, "Timing", total, auto_refresh=False, console=console, disable=quiet)
    )
    typer.echo(json.dumps(report.as_data(run, results)))
    return results


def _raise_failures(results: list[Result]) -> None:
    if failures := [each for each in results if isinstance(each, Failure) and each.is_ours]:
        first = f"{failures[0].trial.case}: {failures[0].reason}"
        raise ValueError(f"{len(failures)} of {len(results)} trials failed; the first was {first}")
