import os
import sys
from importlib.util import find_spec

import pytest
import torch

from convpool.bench import measure_network, networks, report, runtimes, timing
from convpool.bench.workloads import WORKLOADS, Outcome, Work, Workload

STEP = Workload("step", Work.STEP, networks.MnistNet, (4, 1, 28, 28), 3)
INFERENCE = Workload("inference", Work.INFERENCE, networks.batch_norm_net, (1, 1, 28, 28), 1)


@pytest.mark.parametrize(
    ("build", "count"), [(networks.resnet18, 11_689_512), (networks.mobilenet_v2, 3_504_872)]
)
def test_the_large_networks_have_their_published_sizes(build, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == count


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_each_network_takes_its_input(workload):
    with torch.device("meta"):
        scores = workload.build()(torch.empty(workload.input_shape))
    assert scores.shape in [(workload.input_shape[0], classes) for classes in (10, 1000)]


def test_a_training_step_is_checked_through_its_dropout():
    outcome = measure_network.measure_network(STEP, seconds=0)
    assert set(outcome.peers) == {"torch", "torch channels_last"}
    assert outcome.error < 1e-5 and outcome.gradient_error < 1e-3


def test_inference_meets_every_installed_runtime():
    outcome = measure_network.measure_network(INFERENCE, seconds=0)
    installed = {name for name in ("onnxruntime", "openvino") if find_spec(name)}
    assert set(outcome.peers) == {"torch", "torch channels_last"} | installed
    assert outcome.error < 1e-5


def test_telemetry_is_off_before_a_runtime_can_be_imported(monkeypatch):
    def export(model, images):
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert sys.modules["openvino_telemetry"] is None
        raise StopIteration

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.delitem(sys.modules, "openvino_telemetry", raising=False)
    monkeypatch.setattr(runtimes, "find_spec", lambda name: True)
    monkeypatch.setattr(runtimes, "_as_onnx", export)
    with pytest.raises(StopIteration):
        runtimes.installed_runtimes(None, None)


def test_wrong_scores_and_wrong_gradients_get_no_time(monkeypatch):
    def doubling_a_gradient(model):
        model.hidden.weight.register_hook(lambda gradient: 2 * gradient)
        return model

    monkeypatch.setattr(measure_network, "accelerate", doubling_a_gradient)
    monkeypatch.setattr(measure_network, "freeze", lambda model, _: lambda x: 1.01 * model(x))
    with pytest.raises(ValueError, match="wrong gradients"):
        measure_network.measure_network(STEP, seconds=0)
    with pytest.raises(ValueError, match="wrong scores"):
        measure_network.measure_network(INFERENCE, seconds=0)


def test_the_command_is_compared_batch_for_batch(monkeypatch):
    speeds = {"convpool": 128_000, "torch": 25_600}
    results = {name: {"examples_per_s": speed, "train_loss": 1} for name, speed in speeds.items()}
    monkeypatch.setattr(measure_network, "_train", lambda workload, backend: results[backend])
    outcome = measure_network.measure_network(WORKLOADS[0], seconds=0)
    assert (outcome.ours, outcome.ratio) == pytest.approx((0.002, 5))
    results["torch"]["train_loss"] = 0.5
    with pytest.raises(ValueError, match="wrong training loss"):
        measure_network.measure_network(WORKLOADS[0], seconds=0)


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


def test_the_ratio_is_to_the_fastest_peer():
    outcome = Outcome(STEP, 0.002, {"slow": 0.009, "fast": 0.005}, first_call=1.5)
    words = report.network_row(outcome).split()
    assert words[:7] == ["step", "2.000", "5.000", "2.50x", "3x", "missed", "1.50"]
