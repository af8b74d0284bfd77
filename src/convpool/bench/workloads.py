"""The whole-network cases, and the speed that each one aims for."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import torch
from torch import Tensor, nn

from convpool.bench import networks, published
from convpool.bench.cases import Shape
from convpool.bench.published import PublishedModel, from_timm, from_torchvision
from convpool.bench.steps import AdversarialStep, TrainingStep
from convpool.bench.weights import scatter_constants


class Work(StrEnum):
    STEP = "step"  # a training step in a user's own loop, through `accelerate`
    INFERENCE = "inference"  # a call of the snapshot that `freeze` returns, on one image
    BATCH = "batch16"  # the same, on sixteen
    COMMAND = "command"  # `convpool train`


@dataclass(frozen=True)
class Workload:
    name: str
    work: Work
    network: PublishedModel
    input_shape: Shape
    target: float  # the fastest peer's time over ours
    mean_target: float | None = None  # if it counts towards a mean over networks
    step: type[TrainingStep | AdversarialStep] = TrainingStep
    device: str = "cpu"
    peer_options: tuple[str, ...] = ()  # for `convpool train --backend torch`

    def model_and_inputs(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """The same ones in every process."""
        torch.manual_seed(0)
        model = scatter_constants(self.network.build()).train()
        return model, (torch.randn(self.input_shape), *self.network.other_inputs)


# The batch, the images' side, the target for each network, and that for their mean.
WORKS = {
    Work.STEP: (8, 128, 1.5, 2.3),
    Work.INFERENCE: (1, 224, 1.0, 1.4),
    Work.BATCH: (16, 224, 1.0, 1.4),
}


def of_network(name: str, network: PublishedModel) -> list[Workload]:
    cases = []
    for work, (batch, usual_side, target, mean_target) in WORKS.items():
        shape = batch, 3, network.side or usual_side, network.side or usual_side
        cases.append(Workload(f"{name}-{work}", work, network, shape, target, mean_target))
    return cases


def of_name(name: str) -> list[Workload]:
    """The workloads of a network that is listed here, or else published."""
    listed = [case for case in LISTED if case.name == f"{name}-{case.work}"]
    if listed and listed[0].network.package:
        published.imported(listed[0].network.package)  # it was asked for, so is not just left out
    return listed or of_network(name, published.find(name))


def _small(name: str, build: Callable[[], nn.Module], shape: Shape) -> Workload:
    return Workload(f"{name}-step", Work.STEP, PublishedModel(build), shape, 3)


_command = partial(
    Workload,
    work=Work.COMMAND,
    network=PublishedModel(networks.lenet),
    input_shape=(256, 1, 28, 28),
)
_generative = partial(Workload, work=Work.STEP, target=1.8)

TWELVE = {
    "resnet18": from_torchvision("resnet18"),
    "resnet50": from_torchvision("resnet50"),
    "densenet121": from_torchvision("densenet121"),
    "efficientnet_b0": from_torchvision("efficientnet_b0"),
    "mobilenet_v3_large": from_torchvision("mobilenet_v3_large"),
    "mobilenetv4_conv_small": from_timm("mobilenetv4_conv_small"),
    "shufflenet_v2_x1_0": from_torchvision("shufflenet_v2_x1_0"),
    "regnet_y_800mf": from_torchvision("regnet_y_800mf"),
    "squeezenet1_1": from_torchvision("squeezenet1_1"),
    "convnext_tiny": from_torchvision("convnext_tiny"),
    "cspdarknet53": from_timm("cspdarknet53"),
    "unet": PublishedModel(networks.UNet),
}
STANDARD = [case for name, network in TWELVE.items() for case in of_network(name, network)]
LISTED = [
    _command("train-command", target=4.5),
    _small("lenet", networks.lenet, (256, 1, 28, 28)),
    _small("lenet-relu", networks.lenet_relu, (256, 1, 28, 28)),
    _small("mnist", networks.MnistNet, (64, 1, 28, 28)),
    _small("cifar", networks.CifarNet, (128, 3, 32, 32)),
    _small("batch-norm", networks.batch_norm_net, (100, 1, 28, 28)),
    _generative(
        "dcgan-step",
        network=PublishedModel(networks.dcgan),
        input_shape=(32, 3, 64, 64),
        step=AdversarialStep,
    ),
    _generative("diffusion-step", network=published.DIFFUSION_UNET, input_shape=(8, 3, 64, 64)),
    *STANDARD,
    *of_network("mobilenet", from_torchvision("mobilenet_v2")),
]
CUDA_WORKLOADS = [
    _command("train-eager", target=5, device="cuda"),
    _command("train-graph", target=1.5, device="cuda", peer_options=("--graph",)),
]
