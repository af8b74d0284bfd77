"""The whole-network cases, the speed that each one aims for, and what timing one finds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from torch import nn

from convpool.bench import networks
from convpool.bench.cases import Shape


class Work(StrEnum):
    STEP = "step"  # a training step in a user's own loop, through `accelerate`
    INFERENCE = "inference"  # a call of the snapshot that `freeze` returns
    COMMAND = "command"  # `convpool train`


@dataclass(frozen=True)
class Workload:
    name: str
    work: Work
    build: Callable[[], nn.Module]
    input_shape: Shape
    target: float  # the fastest peer's time over ours
    device: str = "cpu"
    peer_options: tuple[str, ...] = ()  # for `convpool train --backend torch`


WORKLOADS = [
    Workload("train-command", Work.COMMAND, networks.lenet, (256, 1, 28, 28), 4.5),
    Workload("lenet-step", Work.STEP, networks.lenet, (256, 1, 28, 28), 3),
    Workload("lenet-relu-step", Work.STEP, networks.lenet_relu, (256, 1, 28, 28), 3),
    Workload("mnist-step", Work.STEP, networks.MnistNet, (64, 1, 28, 28), 3),
    Workload("cifar-step", Work.STEP, networks.CifarNet, (128, 3, 32, 32), 3),
    Workload("batch-norm-step", Work.STEP, networks.batch_norm_net, (100, 1, 28, 28), 3),
    Workload("resnet18-step", Work.STEP, networks.resnet18, (16, 3, 128, 128), 1.6),
    Workload("mobilenet-step", Work.STEP, networks.mobilenet_v2, (16, 3, 128, 128), 2),
    Workload("resnet18-inference", Work.INFERENCE, networks.resnet18, (1, 3, 224, 224), 1.3),
    Workload("mobilenet-inference", Work.INFERENCE, networks.mobilenet_v2, (1, 3, 224, 224), 1),
]
CUDA_WORKLOADS = [
    Workload("train-eager", Work.COMMAND, networks.lenet, (256, 1, 28, 28), 5, "cuda"),
    Workload(
        "train-graph", Work.COMMAND, networks.lenet, (256, 1, 28, 28), 1.5, "cuda", ("--graph",)
    ),
]


@dataclass(frozen=True)
class Outcome:
    """A workload's median times in seconds, or else the reason why it has none."""

    workload: Workload
    ours: float = 0.0
    peers: dict[str, float] = field(default_factory=dict)
    first_call: float | None = None  # capturing, compiling and running once
    error: float = 0.0
    gradient_error: float | None = None
    failure: str = ""

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours
