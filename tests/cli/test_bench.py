import json
import sys
from statistics import geometric_mean

import pytest
from PIL import Image

from convpool.bench.outcomes import Outcome
from convpool.bench.results import Failure
from convpool.cli import main


def test_json_covers_both_layouts_and_both_passes(capsys):
    shape = ["--shape", "2x3x9x10", "--out-channels", "4", "--kernel", "3x5", "--padding", "1"]
    assert main(["bench", *shape, "--seconds", "0", "--threads", "1", "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    assert (run["threads"], run["dtype"]) == (1, "float32")
    trials = run["trials"]
    assert len({(trial["layout"], trial["pass"]) for trial in trials}) == 4
    for trial in trials:
        assert trial["shape"] == "conv2d 2x3x9x10 to 4 k3x5 p1"
        assert trial["ratio"] == pytest.approx(trial["torch_ms"] / trial["ours_ms"])
        assert trial["share_of_floor"] == pytest.approx(trial["floor_ms"] / trial["ours_ms"])
        assert trial["error"] < 1e-5
    forward = [trial["ratio"] for trial in trials if trial["pass"] == "forward"]
    assert run["families"][0]["geometric_mean"] == pytest.approx(geometric_mean(forward))


def test_a_table_and_a_chart_of_a_listed_case(capsys, tmp_path):
    chosen = ["--case", "laplacian-256", "--layout", "contiguous", "--pass", "forward"]
    assert main(["bench", *chosen, "--seconds", "0", "--chart", str(tmp_path / "c.png")]) == 0
    title, _, _, row, _, _, summary = capsys.readouterr().out.splitlines()
    assert "MALLOC_ settings" in title
    assert row.split()[:3] == ["laplacian-256", "contiguous", "forward"]
    assert summary.split()[:5] == ["filter", "forward", "1", row.split()[5], "15x"]
    with Image.open(tmp_path / "c.png") as chart:
        assert len(chart.convert("RGB").getcolors(2**24)) > 100


def test_a_network_by_name(capsys):
    assert main(["bench", "--networks", "--case", "cifar*", "--seconds", "0", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)["networks"]
    assert (row["case"], row["target"]) == ("cifar-step", 3)
    assert row["ratio"] == pytest.approx(min(row["peers_ms"].values()) / row["ours_ms"])


def test_a_failed_network_fails_the_run(capsys, monkeypatch):
    def failing(workloads, *_):
        return (Outcome(workload, failure="the reason") for workload in workloads)

    monkeypatch.setattr(sys.modules["convpool.cli.bench"], "run_workloads", failing)
    assert main(["bench", "--networks", "lenet", "dcgan"]) == 1
    assert capsys.readouterr().out.count("FAILED  the reason") == 2


def test_without_the_bench_extra_listed_networks_are_left_out(capsys, monkeypatch):
    def timed(workloads, *_):
        return (Outcome(workload, 1, {"torch": 2}) for workload in workloads)

    monkeypatch.setattr(sys.modules["convpool.cli.bench"], "run_workloads", timed)
    for package in ("timm", "torchvision"):
        monkeypatch.setitem(sys.modules, package, None)
    missing = "torchvision is missing; it is in convpool's bench extra"
    assert main(["bench", "--networks", "--case", "*-inference", "--json"]) == 0
    out, err = capsys.readouterr()
    assert [row["case"] for row in json.loads(out)["networks"]] == ["unet-inference"]
    assert missing in err
    for arguments in (["resnet18"], ["vgg11"], ["unet", "resnet18"], ["--case", "resnet18-step"]):
        assert main(["bench", "--networks", *arguments]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert missing in line


@pytest.mark.parametrize(
    ("is_ours", "status", "word"), [(True, 1, "FAILED"), (False, 0, "skipped")]
)
def test_only_our_own_failures_fail_the_run(capsys, monkeypatch, is_ours, status, word):
    def failing(trials, *_):
        return (Failure(trial, "the reason", is_ours) for trial in trials)

    monkeypatch.setattr(sys.modules["convpool.cli.bench"], "run_trials", failing)
    assert main(["bench", "--case", "lenet-1"]) == status
    assert capsys.readouterr().out.count(word) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "lenet"], "choose from laplacian-256"),
        (["--family", "fast"], "'fast' is not one of"),
        (["--kernel", "5"], "--kernel needs --shape"),
        (["--shape", "1x1x8x8", "--family", "thin"], "leave out --family"),
        (["--shape", "1x1x2x2"], "does not fit"),
        (["--networks", "--case", "vgg"], "choose from train-command, lenet-step"),
        (["resnet18"], "the name 'resnet18' needs --networks"),
        (["--memory"], "--memory needs --networks"),
        (["--networks", "keras/vgg"], "choose from torchvision, timm, transformers"),
        (["--networks", "dcgan", "--work", "batch16"], "none of these networks has --work batch16"),
        (["--filters", "--generate", "2"], "--filters takes no --generate"),
        (["--networks", "--pass", "forward"], "--networks takes no --pass"),
        (["--networks", "--dtype", "float64"], "times float32"),
        (["--chart", "chart.doc"], "end its name in .png"),
        (["--chart", "no/such/folder/chart.png"], "there is no folder"),
    ],
)
def test_bad_input_is_refused_before_any_timing(capsys, arguments, message):
    assert main(["bench", *arguments]) != 0
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert message in line
    assert out == ""


def test_filters_meet_the_fastest_opencv_call(capsys):
    case = ["--case", "vga-grey-uint8-gaussian-5", "--seconds", "0"]
    assert main(["bench", "--filters", *case, "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    [row] = run["filters"]
    assert set(row["peers_ms"]) == {"GaussianBlur", "sepFilter2D", "filter2D"}
    assert run["geometric_mean"] == pytest.approx(min(row["peers_ms"].values()) / row["ours_ms"])
    assert row["error"] <= 1
