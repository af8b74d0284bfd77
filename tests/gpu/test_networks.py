"""Fused blocks, the trainer and the benchmark, on the Triton kernels."""

import copy
import json
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from ops.oracle import channels_last
from torch import nn

import convpool
from convpool.bench.timing import interleave_on_gpu
from convpool.cli import main
from convpool.models import fast, lenet
from convpool.training.data import Dataset, Examples, Preprocessing
from convpool.training.recipes import RECIPES, Recipe
from convpool.training.trainer import Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_same_as_pytorch(model, x, device, second_order=False):
    results = []
    exact = copy.deepcopy(model).double()
    fused = convpool.accelerate(model.to(device), algorithm="triton")
    for net, given in (fused, x.to(device)), (exact, x.double()):
        y, tensors = net(given.requires_grad_()), [given, *net.parameters()]
        upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
        grads = torch.autograd.grad(y, tensors, upstream, create_graph=second_order)
        if second_order:
            grads = torch.autograd.grad(grads[0].square().sum(), tensors)
        with torch.no_grad():
            results.append([t.detach().double().cpu() for t in (y, net(given), *grads)])
    for got, expected in zip(*results, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-5 * max(expected.abs().max(), 1))


@pytest.mark.parametrize(
    "ending",
    [
        [nn.Sigmoid(), nn.AvgPool2d(2)],
        [nn.ReLU(inplace=True), nn.MaxPool2d((2, 3))],
        [nn.Hardtanh(-0.5, 0.3), nn.MaxPool2d(2)],
        [nn.Tanh(), nn.AvgPool2d((3, 1))],
        [nn.SiLU(), nn.MaxPool2d(2)],
        [nn.GELU()],
        [nn.GELU("tanh")],
        [nn.MaxPool2d(2)],
    ],
    ids=str,
)
def test_blocks(device, launches, ending):
    model = nn.Sequential(nn.Conv2d(2, 3, (3, 2), padding=1), *ending)
    assert_same_as_pytorch(model, torch.randn(2, 2, 7, 9), device)
    assert launches[:2] == ["block", "block_grad"] and "pool" not in launches


def test_a_strided_depthwise_block_in_channels_last(device):
    model = nn.Sequential(nn.Conv2d(6, 6, 3, 2, groups=6, bias=False), nn.ReLU6(), nn.AvgPool2d(2))
    assert_same_as_pytorch(model, channels_last(torch.randn(2, 6, 12, 11)), device)


def test_a_block_has_second_derivatives(device):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.AvgPool2d(2))
    assert_same_as_pytorch(model, torch.randn(1, 1, 6, 6), device, second_order=True)


def test_what_a_block_cannot_take_runs_apart(device, launches):
    wide = [nn.Conv2d(20, 20, 1), nn.ReLU()]
    model = nn.Sequential(nn.Conv2d(1, 20, 2), nn.ReLU(), nn.MaxPool2d(3, 2), *wide)
    assert_same_as_pytorch(model, torch.randn(1, 1, 8, 8), device)
    assert launches[:3] == ["convolve", "pool", "pool_grad"]


def noise(count):
    examples = Examples(
        torch.randint(256, (count, 1, 12, 12), dtype=torch.uint8), torch.arange(count) % 3
    )
    return Dataset(examples, examples, ("a", "b", "c"), Preprocessing(1, 12, 12), "noise")


def train(build, data, recipe, device, backend, graph=False):
    torch.manual_seed(0)
    model = build(3, (1, 12, 12), backend=backend)
    model = convpool.accelerate(model, algorithm="triton") if backend == "triton" else model
    trainer = Trainer(model, data, recipe, torch.device(device), graph=graph)
    losses = [trainer.run_epoch().train_loss for _ in range(recipe.epochs)]
    return losses, model.state_dict()


def test_lenet_follows_its_pytorch_twin(device, launches):
    run = lenet, noise(5), Recipe(epochs=1, batch_size=3), device
    torch.testing.assert_close(train(*run, "triton"), train(*run, "torch"), rtol=1e-4, atol=1e-5)
    assert "block" in launches


@pytest.fixture
def graphs(monkeypatch, device):
    """Without a GPU, a stand-in whose replay runs the passes again into the same tensors."""
    if device == "cuda":
        return
    graph = Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    passes, calls = Trainer._passes, []

    def noted(trainer, batch):
        buffers = [buffer.clone() for buffer in trainer.model.buffers()]
        calls.append((trainer, batch, buffers, passes(trainer, batch)))
        return calls[-1][-1]

    @contextmanager
    def record(graph, stream):
        yield
        trainer, batch, buffers, results = calls[-1]
        torch._foreach_copy_(list(trainer.model.buffers()), buffers)  # recording runs nothing
        graph.replay = lambda: torch._foreach_copy_(results, passes(trainer, batch))

    monkeypatch.setattr(Trainer, "_passes", noted)
    monkeypatch.setattr(torch.cuda, "graph", record)


def test_replaying_changes_nothing(graphs, device):
    torch.backends.cudnn.deterministic = True
    recipe = Recipe(2, 1e-3, 4, 0, "adamw", RECIPES["fast"].schedule)
    run = fast, noise(22), recipe, device, "triton" if device == "cuda" else "torch"
    torch.testing.assert_close(train(*run, graph=True), train(*run))


@needs_gpu
@pytest.mark.parametrize("graph", [False, True])
def test_steps_never_wait_for_the_gpu(graph):
    model = convpool.accelerate(lenet(3, (1, 12, 12)), algorithm="triton")
    trainer = Trainer(model, noise(42), Recipe(batch_size=4), torch.device("cuda"), graph=graph)
    trainer.run_epoch()
    order = torch.arange(42, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = trainer._learn(order, lambda size: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert totals.isfinite().all()


def test_the_command_takes_the_backend(device, launches, tmp_path, capsys):
    from PIL import Image

    for number, pixels in enumerate(noise(4).train.images):
        (folder := tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0].numpy()).save(folder / f"{number}.png")
    options = f"--model lenet-relu --epochs 1 --backend triton --device {device} --json".split()
    assert (
        main(["train", "--data", str(tmp_path / "data"), "--out", str(tmp_path / "run"), *options])
        == 0
    )
    assert 0 < json.loads(capsys.readouterr().out.splitlines()[-1])["train_loss"] < 2
    assert "block_grad" in launches
    assert main(["predict", str(tmp_path / "run"), str(folder)]) == 0


def test_events_give_seconds_for_one_call(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "Event", lambda enable_timing: Mock(elapsed_time=lambda end: 20)
    )
    rival = Mock()
    assert interleave_on_gpu([rival], 0) == [[0.002] * 3]
    assert rival.call_count == 30


@needs_gpu
def test_the_benchmark_runs(capsys):
    assert (
        main(["bench", "--device", "cuda", "--case", "lenet-avg", "--seconds", "0", "--json"]) == 0
    )
    assert all(trial["ratio"] > 0 for trial in json.loads(capsys.readouterr().out)["trials"])
