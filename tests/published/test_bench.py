"""`convpool bench --networks` with the packages that it takes models from."""

import json

import pytest
import torch

from convpool.bench import published, workloads
from convpool.bench.steps import float_tensors
from convpool.cli import main


def test_a_named_network_meets_every_peer(capsys):
    options = ["--work", "inference", "--seconds", "0", "--json"]
    assert main(["bench", "--networks", "squeezenet1_1", *options]) == 0
    run = json.loads(capsys.readouterr().out)
    [row], [mean] = run["networks"], run["means"]
    assert set(row["peers_ms"]) == {"torch", "torch channels_last", "onnxruntime", "openvino"}
    assert set(row["inexact_peers"]) == {"openvino default"}
    assert mean["geometric_mean"] == pytest.approx(min(row["peers_ms"].values()) / row["ours_ms"])


@pytest.mark.parametrize(
    ("name", "package"),
    [("resnet34", "torchvision"), ("timm/resnet34", "timm"), ("resnet10t", "timm")],
)
def test_a_plain_name_is_torchvisions_first(name, package):
    with torch.device("meta"):
        assert type(published.find(name).build()).__module__.startswith(package)


@pytest.mark.parametrize(
    "name",
    [
        *workloads.TWELVE,
        *("mobilenet", "diffusion", "inception_v3", "timm/vit_tiny_patch16_224"),
        *("deeplabv3_resnet50", "retinanet_resnet50_fpn", "ssdlite320_mobilenet_v3_large"),
        *("transformers/resnet", "transformers/vit"),
    ],
)
def test_a_network_takes_its_input(name):
    workload = workloads.of_name(name)[0]
    network = workload.network
    images = torch.randn(2, *workload.input_shape[1:])
    with torch.no_grad():
        outputs = float_tensors(network.build().train()(images, *network.other_inputs))
    assert outputs and all(len(output) == 2 for output in outputs)


def test_a_seed_draws_the_same_models():
    drawn = published.draw_from_timm(3, seed=1)
    assert len(set(drawn)) == 3
    assert drawn[:2] == published.draw_from_timm(2, seed=1) != published.draw_from_timm(2, seed=2)


def test_an_unknown_name_is_one_line(capsys):
    assert main(["bench", "--networks", "resnet19"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "no network in torchvision or timm is called 'resnet19'; try resnet" in line
