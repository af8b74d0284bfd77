from copy import deepcopy

import pytest
import torch
from idx_files import needs_fashion_mnist, write_dataset
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import convpool
from convpool.models import lenet
from convpool.training import idx
from convpool.training.devices import choose_device
from convpool.training.fashion_mnist import DEBIAN_FOLDER
from convpool.training.trainer import Recipe, Trainer

CPU = torch.device("cpu")


@pytest.fixture
def noise(tmp_path):
    write_dataset(tmp_path, train=300, test=50)
    return idx.load(tmp_path)


@pytest.fixture
def fashion():
    return idx.load(DEBIAN_FOLDER)


def seeded_lenet(**options):
    torch.manual_seed(0)
    return lenet(**options)


def test_the_twins_differ_in_their_layers_alone():
    ours, twin = seeded_lenet(), seeded_lenet(backend="torch")
    assert [type(ours[i]) for i in (0, 2, 3, 5)] == [convpool.nn.Conv2d, convpool.nn.AvgPool2d] * 2
    assert all(type(layer).__module__.startswith("torch.") for layer in twin)
    assert_close(ours.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layer", "fans"), [(0, 25 + 150), (3, 150 + 400), (7, 400 + 120), (9, 120 + 84), (11, 84 + 10)]
)
def test_weights_fill_xaviers_range(layer, fans):
    bound = (6 / fans) ** 0.5
    assert 0.95 * bound < seeded_lenet()[layer].weight.abs().max() <= bound


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="convpool, torch, not 'jax'"):
        lenet(backend="jax")


@pytest.mark.parametrize("source", ["noise", pytest.param("fashion", marks=needs_fashion_mnist)])
def test_ours_follows_its_pytorch_twin_in_lock_step(request, source):
    """The twin is float64, with PyTorch's optimiser; the weights are never copied across."""
    data = request.getfixturevalue(source)
    model, twin = seeded_lenet(), seeded_lenet(backend="torch").double()
    initial = deepcopy(twin.state_dict())
    trainer = Trainer(model, data, Recipe(), CPU)
    optimiser = torch.optim.SGD(twin.parameters(), lr=0.9)
    for size in [256, 256, 96, 1, 37] + [256] * 15:
        indices = torch.randperm(len(data.train))[:size]
        expected = twin(data.train.images[indices].double() / 255)
        optimiser.zero_grad()
        cross_entropy(expected, data.train.labels[indices]).backward()
        optimiser.step()
        scores = trainer.step(*data.train.batch(indices))
        assert_close(scores.double(), expected, rtol=1e-4, atol=1e-4)
    # Behind four sigmoids the first layers barely move, so compare how far each weight went.
    for name, weight in model.state_dict().items():
        moved = twin.state_dict()[name] - initial[name]
        assert (weight - initial[name] - moved).norm() < 1e-3 * moved.norm(), name


def test_figures_weigh_a_short_last_batch_rightly(noise):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
    epoch = Trainer(model, noise, Recipe(lr=1e-30, batch_size=299), CPU).run_epoch()
    exact = deepcopy(model).double()
    train, test = (exact(split.images.double() / 255) for split in (noise.train, noise.test))
    assert epoch.train_loss == pytest.approx(cross_entropy(train, noise.train.labels).item())
    assert epoch.train_acc == (train.argmax(1) == noise.train.labels).sum().item() / 300
    assert epoch.test_acc == (test.argmax(1) == noise.test.labels).sum().item() / 50


def test_each_epoch_sees_every_image_once_in_a_new_order(noise):
    model, seen = lenet(backend="torch"), []
    model.register_forward_pre_hook(lambda m, x: seen.extend(x) if m.training else None)
    trainer = Trainer(model, noise, Recipe(batch_size=64), CPU)
    trainer.run_epoch()
    trainer.run_epoch()
    first, second = torch.cat(seen).split(300)
    assert not torch.equal(first, second)
    for images in (first, second):
        assert torch.equal(images.unique(dim=0), (noise.train.images / 255).unique(dim=0))


@needs_fashion_mnist
def test_lenet_learns_fashion_mnist(fashion):
    trainer = Trainer(seeded_lenet(), fashion, Recipe(), CPU)
    for _ in range(3):
        epoch = trainer.run_epoch()
    assert epoch.train_loss < 1.2
    assert epoch.train_acc > 0.55
    assert epoch.test_acc > 0.5


def test_a_gpu_is_the_default_where_there_is_one(monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)
    assert choose_device() == torch.device("cuda")
    assert choose_device("cuda:1") == torch.device("cuda", 1)
    assert choose_device("CPU") == CPU
    with pytest.raises(ValueError, match=r"'cuda:2'.*cpu, cuda, cuda:0, cuda:1$"):
        choose_device("cuda:2")
