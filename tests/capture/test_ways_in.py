"""The backend for `torch.compile`, and the trainer's way in, which does without Dynamo."""

import copy
import tomllib
from pathlib import Path

import pytest
import torch
from accelerated import assert_same, conv, fused_layers, image
from ops.oracle import run_python
from torch import nn

import convpool
from convpool.capture.backend import lower
from convpool.capture.own_models import accelerate_own
from convpool.models import MODELS


def test_torch_compile_finds_the_backend_by_name(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    target = project["project"]["entry-points"]["torch_dynamo_backends"]["convpool"]
    (installed := tmp_path / "convpool-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: convpool\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nconvpool = {target}\n")
    program = """if True:
        import sys, torch
        sys.path.insert(0, sys.argv[1])
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())
        x = torch.randn(2, 3, 8, 8)
        torch.testing.assert_close(torch.compile(model, backend="convpool")(x), model(x))
        assert "convpool.capture.backend" in sys.modules
    """
    run_python("-c", program, tmp_path)


def test_the_backend_trains_across_graph_breaks_and_sizes():
    class Branching(nn.Sequential):
        def forward(self, x):
            x = self[0](x).relu()
            return self[1](x if x.sum() > 0 else -x)

    model = Branching(conv(), nn.Sequential(convpool.nn.Conv2d(4, 4, 3), convpool.nn.MaxPool2d(2)))
    plain = copy.deepcopy(model).double()
    model.compile(backend=lower, mode="max-autotune")
    for batch in (3, 2, 5):
        assert_same(model, plain, image(batch))


def test_the_backend_names_an_option_that_it_lacks():
    with pytest.raises(Exception, match=r"one option is 'algorithm', but got \['speed'\]"):
        torch.compile(conv(), backend=lower, options={"speed": 11})(image())


@pytest.mark.parametrize("name", MODELS)
def test_the_trainers_models_are_fused_in_every_mode(name):
    model = MODELS[name](3, (1, 12, 12))
    plain, fast = copy.deepcopy(model).double(), accelerate_own(model)
    for training, batch in [(True, 4), (True, 3), (False, 1), (True, 4)]:
        fast.train(training), plain.train(training)
        assert_same(fast, plain, torch.randn(batch, 1, 12, 12))
        assert len(fused_layers(fast)) == 1
    batches = torch.randn(2, 4, 1, 12, 12)
    torch.optim.swa_utils.update_bn(batches, fast)
    torch.optim.swa_utils.update_bn(batches.double(), plain)
    assert_same(fast.eval(), plain.eval(), batches[0])


def test_neither_importing_nor_the_trainers_models_load_dynamo():
    program = """if True:
        import sys, torch, convpool
        from convpool.capture.own_models import accelerate_own
        model = accelerate_own(convpool.models.fast())
        model(torch.rand(2, 1, 28, 28)).sum().backward()
        assert "torch._dynamo" not in sys.modules
    """
    run_python("-c", program)
