import os
import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import convpool
from convpool.bench import measure_command, network_report, networks, runtimes, timing
from convpool.bench.choose import network_cases
from convpool.bench.measure_network import measure_network
from convpool.bench.memory import PEAK_RESET
from convpool.bench.outcomes import Outcome, means
from convpool.bench.published import PublishedModel
from convpool.bench.runner import run_workloads
from convpool.bench.sides import training_step
from convpool.bench.weights import scatter_constants, settle_statistics
from convpool.bench.workloads import LISTED, Work, Workload

STEP = Workload(
    "step", Work.STEP, PublishedModel(networks.MnistNet), (4, 1, 28, 28), 3, mean_target=4
)
INFERENCE = Workload(
    "inference", Work.INFERENCE, PublishedModel(networks.batch_norm_net), (1, 1, 28, 28), 1
)
OUR_OWN_STEPS = [case for case in LISTED if case.work is Work.STEP and not case.network.package]


@pytest.mark.parametrize("workload", OUR_OWN_STEPS, ids=lambda workload: workload.name)
def test_a_step_changes_every_parameter(workload):
    small = replace(workload, input_shape=(2, *workload.input_shape[1:]))
    model, inputs = small.model_and_inputs()
    before = deepcopy(model.double())
    training_step(small, model, [inputs[0].double()], "torch channels_last")()
    assert not any(map(torch.equal, before.parameters(), model.parameters()))


def test_which_cases_are_chosen():
    def chosen(networks=(), names=(), works=()):
        return [case.name for case in network_cases([*networks], 0, 0, [*names], [*works])]

    assert len(chosen()) == 12 * 3
    assert chosen(["unet", "dcgan", "unet"], works=[Work.STEP]) == ["unet-step", "dcgan-step"]
    assert chosen(["lenet"]) == ["lenet-step"]
    assert chosen(["unet"], ["*16"]) == ["unet-batch16"]
    assert chosen(names=["mobilenet-step", "train-*"]) == ["train-command", "mobilenet-step"]


def test_random_weights_keep_a_deep_network_alive():
    blocks = [(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)) for _ in range(40)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    nn.init.zeros_(model[-1].weight)
    settle_statistics(scatter_constants(model), (1, 4, 8, 8))
    assert 0.01 < model(torch.randn(16, 4, 8, 8)).std(dim=0).mean() < 10


def test_a_training_step_is_checked_through_its_dropout():
    outcome = measure_network(STEP, seconds=0)
    assert set(outcome.peers) == {"torch", "torch channels_last"}
    assert outcome.error < 1e-5 and outcome.gradient_error < 1e-3


def test_inference_meets_every_installed_runtime_and_names_the_others():
    outcome = measure_network(INFERENCE, seconds=0)
    installed = {name for name in ("onnxruntime", "openvino") if find_spec(name)}
    assert set(outcome.peers) == {"torch", "torch channels_last"} | installed
    assert {"onnxruntime", "openvino"} - installed <= set(outcome.absent_peers)
    assert outcome.error < 1e-5


def test_a_peer_with_wrong_values_gets_no_time(monkeypatch):
    monkeypatch.setitem(runtimes.RUNTIMES, "onnxruntime", lambda *_: lambda: [torch.ones(1, 10)])
    outcome = measure_network(INFERENCE, seconds=0)
    assert "onnxruntime" not in outcome.peers
    row = network_report.Table([INFERENCE]).row(outcome)
    assert "without onnxruntime: ValueError: wrong scores" in row


@pytest.mark.parametrize("name", runtimes.RUNTIMES)
def test_telemetry_is_off_before_a_runtime_can_be_imported(monkeypatch, name):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.delitem(sys.modules, "openvino_telemetry", raising=False)
    monkeypatch.setitem(sys.modules, name.split()[0], None)
    with pytest.raises(ImportError):
        runtimes.RUNTIMES[name](None, None)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert sys.modules["openvino_telemetry"] is None


def test_wrong_scores_and_wrong_gradients_get_no_time(monkeypatch):
    def doubling_a_gradient(model):
        model.hidden.weight.register_hook(lambda gradient: 2 * gradient)
        return model

    monkeypatch.setattr(convpool, "accelerate", doubling_a_gradient)
    monkeypatch.setattr(convpool, "freeze", lambda model, _: lambda x: 1.01 * model(x))
    with pytest.raises(ValueError, match="wrong gradients"):
        measure_network(STEP, seconds=0)
    with pytest.raises(ValueError, match="wrong scores"):
        measure_network(INFERENCE, seconds=0)


@pytest.mark.skipif(not PEAK_RESET.exists(), reason="needs Linux")
def test_peak_memory_counts_activations_that_are_gone_by_the_end():
    widening = PublishedModel(partial(nn.Conv2d, 1, 64, 1))
    workload = replace(STEP, network=widening, input_shape=(1, 1, 400, 400))
    [outcome] = run_workloads([workload], 0, 1, with_memory=True)
    widest_map = 64 * 400 * 400 * 4
    assert set(outcome.peak_bytes) == {"convpool", "torch", "torch channels_last"}
    assert 2 * widest_map < outcome.least_peer_bytes < 12 * widest_map


def test_the_command_is_compared_batch_for_batch(monkeypatch):
    speeds = {"convpool": 128_000, "torch": 25_600}
    results = {name: {"examples_per_s": speed, "train_loss": 1} for name, speed in speeds.items()}
    monkeypatch.setattr(measure_command, "_train", lambda workload, backend: results[backend])
    outcome = measure_network(LISTED[0], seconds=0)
    assert (outcome.ours, outcome.ratio) == pytest.approx((0.002, 5))
    results["torch"]["train_loss"] = 0.5
    with pytest.raises(ValueError, match="wrong training loss"):
        measure_network(LISTED[0], seconds=0)


def test_a_burst_waits_for_a_rivals_spinning_thread(monkeypatch):
    clock = {"spinning": 0, "used": 0.0}

    def pause(seconds):
        clock["used"] += seconds if clock["spinning"] else 0
        clock["spinning"] = max(clock["spinning"] - 1, 0)

    monkeypatch.setattr(timing, "sleep", pause)
    monkeypatch.setattr(timing, "process_time", lambda: clock["used"])
    seen = []
    timing.in_bursts([lambda: clock.update(spinning=4), lambda: seen.append(clock["spinning"])], 0)
    assert seen == [0] * 9


def test_a_long_call_is_a_burst_by_itself(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "perf_counter", lambda: float(len(calls)))
    monkeypatch.setattr(timing, "_wait_for_quiet", lambda: None)
    assert timing.in_bursts([lambda: calls.append(1)], 0) == [[1, 1, 1]]


def test_the_ratio_is_to_the_fastest_exact_peer():
    peers, inexact = {"slow": 0.009, "fast": 0.005}, {"rough": (0.001, 1e-2)}
    outcome = Outcome(STEP, 0.002, peers, first_call=1.5, inexact_peers=inexact)
    row = network_report.Table([STEP]).row(outcome)
    assert row.split()[:7] == ["step", "2.000", "5.000", "2.50x", "3x", "missed", "1.50"]
    assert row.endswith("fast 5.00, slow 9.00, (rough 1.00, error 1e-02)")


def test_the_mean_is_geometric_and_names_the_worst():
    outcomes = [
        Outcome(STEP, 1, {"torch": 16, "other": 8}),
        Outcome(replace(STEP, name="poor"), 2, {"torch": 4}),
        Outcome(STEP, failure="wrong"),
        Outcome(INFERENCE, 1, {"torch": 100}),
    ]
    [mean] = means(outcomes)
    assert mean.ratios_by_peer() == {"torch": pytest.approx(32**0.5)}
    words = network_report.summary(outcomes).splitlines()[1].split()
    assert words[:3] + words[5:] == ["step", "2", "4.00x", "2.00x", "3x", "missed", "poor"]
