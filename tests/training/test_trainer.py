from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from idx_files import needs_fashion_mnist, write_dataset
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import convpool
from convpool.models import MODELS, lenet
from convpool.training import idx
from convpool.training.devices import choose_device
from convpool.training.fashion_mnist import DEBIAN_FOLDER
from convpool.training.recipes import RECIPES, Recipe
from convpool.training.trainer import Trainer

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


@pytest.mark.parametrize("source", ["noise", pytest.param("fashion", marks=needs_fashion_mnist)])
def test_ours_follows_its_pytorch_twin_in_lock_step(request, source):
    """The twin is float64, with PyTorch's optimiser; the weights are never copied across."""
    data = request.getfixturevalue(source)
    model, twin = seeded_lenet(), seeded_lenet(backend="torch").double()
    initial = deepcopy(twin.state_dict())
    trainer = Trainer(convpool.accelerate(model), data, Recipe(), CPU)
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


@pytest.mark.parametrize("name", ["lenet-relu", "fast"])
def test_the_modern_recipes_are_pytorchs_adamw_and_one_cycle(noise, name):
    """In float64, because AdamW magnifies the rounding of gradients that are nearly zero."""
    recipe = replace(RECIPES[name], epochs=2, batch_size=50)
    model, twin = MODELS[name]().double(), MODELS[name](backend="torch").double()
    twin.load_state_dict(model.state_dict())
    trainer = Trainer(convpool.accelerate(model), noise, recipe, CPU)
    optimiser = torch.optim.AdamW(twin.parameters(), weight_decay=recipe.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.lr, total_steps=12)
    for _ in range(12):
        images, labels = torch.rand(8, 1, 28, 28).double(), torch.randint(10, (8,))
        optimiser.zero_grad()
        cross_entropy(twin(images), labels, label_smoothing=recipe.label_smoothing).backward()
        optimiser.step()
        schedule.step()
        trainer.step(images, labels)
    assert_close(model.state_dict(), twin.state_dict())


def test_batch_norm_is_up_to_date_after_a_short_epoch(noise):
    model = MODELS["fast"]()
    recipe = replace(RECIPES["fast"], batch_size=300)
    Trainer(convpool.accelerate(model), noise, recipe, CPU).run_epoch()
    with torch.no_grad():
        features = model[:2](noise.train.images / 255).double()
    assert_close(model[2].running_mean, features.mean((0, 2, 3)).float())
    assert_close(model[2].running_var, features.var((0, 2, 3)).float())


def test_small_data_gets_more_steps_and_large_data_the_recipe_itself(noise):
    suited = RECIPES["fast"].suited_to(noise)
    assert suited.epochs * suited.steps_an_epoch(300) >= 300
    many = replace(noise.train, labels=torch.zeros(60_000))
    assert RECIPES["fast"].suited_to(replace(noise, train=many)) == RECIPES["fast"]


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
    trainer = Trainer(convpool.accelerate(seeded_lenet()), fashion, Recipe(), CPU)
    assert fashion.classes[9] == "Ankle boot"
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
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device() == torch.device("cuda", 1)


def test_several_processes_on_a_mac_take_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 1)
    assert choose_device() == torch.device("mps")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert choose_device() == CPU
    with pytest.raises(ValueError, match="cannot train on mps: use --device cpu"):
        choose_device("mps")
