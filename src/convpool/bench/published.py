"""Other people's networks, built by name as their packages publish them. Nothing is downloaded."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from convpool.bench.results import one_line
from convpool.bench.runtimes import switch_off_telemetry


@dataclass(frozen=True)
class PublishedModel:
    build: Callable[[], nn.Module]
    package: str = ""  # what `build` imports
    side: int | None = None  # of its images, if it takes only one size
    other_inputs: tuple[Tensor, ...] = ()  # that follow the images in a call


def imported(package: str) -> Any:
    switch_off_telemetry()  # some of these packages import a runtime
    try:
        return import_module(package)
    except Exception as error:  # a torchvision built for another PyTorch raises RuntimeError
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise ValueError(f"{package} is missing; it is in convpool's bench extra") from None
        beside = f"beside PyTorch {torch.__version__}"
        raise ValueError(f"{package} does not import {beside}: {one_line(error)}") from None


def find(name: str) -> PublishedModel:
    """The network called `package/model`. A plain name is torchvision's, or else timm's."""
    package, _, model = name.rpartition("/")
    if package and package not in PACKAGES:
        raise ValueError(f"{name!r} names no known package; choose from {', '.join(PACKAGES)}")
    searched = [package] if package else ["torchvision", "timm"]
    known: list[str] = []
    for package in searched:
        list_models, network = PACKAGES[package]
        known += list_models()
        if model in known:
            return network(model)
    similar = " or ".join(get_close_matches(model, set(known)))
    hint = f"; try {similar}" if similar else ""
    raise ValueError(f"no network in {' or '.join(searched)} is called {model!r}{hint}")


# torchvision

TORCHVISION_SIDES = {"inception_v3": 299, "maxvit_": 224, "ssd300_": 300, "vit_": 224}


def from_torchvision(name: str) -> PublishedModel:
    sides = (side for start, side in TORCHVISION_SIDES.items() if name.startswith(start))
    return PublishedModel(partial(_build_torchvision, name), "torchvision", next(sides, None))


def _torchvision_models() -> list[str]:
    models = imported("torchvision").models
    tasks = models, models.segmentation, models.detection
    return [name for task in tasks for name in models.list_models(task)]


def _build_torchvision(name: str) -> nn.Module:
    models = imported("torchvision").models
    if name in models.list_models(models):
        # These two warn unless they are told which way to draw their weights.
        options = {"init_weights": True} if name in ("googlenet", "inception_v3") else {}
        return models.get_model(name, **options)
    model = models.get_model(name, weights_backbone=None)
    return DenseDetector(model) if name in models.list_models(models.detection) else model


class DenseDetector(nn.Module):
    """A torchvision detector's backbone, feature pyramid and the head that scores every anchor.

    What follows them picks boxes, and how long that takes depends on trained weights.
    """

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone = detector.backbone
        self.head = detector.rpn.head if hasattr(detector, "rpn") else detector.head

    def forward(self, images: Tensor) -> Any:
        return self.head(list(self.backbone(images).values()))


# timm

# The modules of timm whose models are convolutional, without self-attention.
TIMM_FAMILIES = [
    *("byobnet", "convmixer", "convnext", "cspnet", "densenet", "dla", "dpn", "efficientnet"),
    *("fasternet", "ghostnet", "hardcorenas", "hgnet", "hrnet", "inception_next"),
    *("inception_resnet_v2", "inception_v3", "inception_v4", "mambaout", "mobilenetv3", "nfnet"),
    *("rdnet", "regnet", "repghost", "repvit", "res2net", "resnest", "resnet", "resnetv2"),
    *("rexnet", "selecsls", "senet", "sknet", "starnet", "tresnet", "vgg", "vovnet", "xception"),
    "xception_aligned",
]
# About twice a ResNet-50, for one 224×224 image.
MOST_PARAMETERS, MOST_FLOPS = 50e6, 16e9


def from_timm(name: str, side: int | None = None) -> PublishedModel:
    return PublishedModel(partial(_build_timm, name), "timm", side)


def _build_timm(name: str) -> nn.Module:
    return imported("timm").create_model(name)


def _timm_network(name: str) -> PublishedModel:
    config = imported("timm").models.get_pretrained_cfg(name)
    return from_timm(name, config.input_size[-1] if config and config.fixed_input_size else None)


def draw_from_timm(count: int, seed: int) -> list[str]:
    """Names of convolutional models that a laptop would run.

    Families take turns, because a few of them hold most of the models.
    """
    timm, chance = imported("timm"), random.Random(seed)
    families = [
        timm.list_models(module=family, exclude_filters=["test_*", "*hybrid*"])
        for family in TIMM_FAMILIES
        if family in timm.list_modules()
    ]
    for names in (*families, families):
        chance.shuffle(names)
    drawn = []
    for name in (name for turn in zip_longest(*families) for name in turn if name):
        if _suits_a_laptop(name):
            drawn.append(f"timm/{name}")
        if len(drawn) == count:
            return drawn
    raise ValueError(f"timm has {len(drawn)} small convolutional models, not {count}")


def _suits_a_laptop(name: str) -> bool:
    from torch.utils.flop_counter import FlopCounterMode  # late: it loads slowly

    with torch.device("meta"):
        model, images = _build_timm(name).eval(), torch.empty(1, 3, 224, 224)
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS:
        return False
    with FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops() <= MOST_FLOPS


# transformers and diffusers

TRANSFORMERS_TASKS = {
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForSemanticSegmentation": "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES",
    "AutoModelForObjectDetection": "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES",
}


def from_transformers(model_type: str, **options: Any) -> PublishedModel:
    """The model of that type's default configuration, but for `options`."""
    config = imported("transformers").AutoConfig.for_model(model_type, **options)
    side = getattr(config, "image_size", None) if hasattr(config, "num_attention_heads") else None
    build = partial(_build_transformers, config)
    return PublishedModel(build, "transformers", side if isinstance(side, int) else None)


def _transformers_loaders() -> dict[str, str]:
    """For each type of model, the class that loads it for the first task that it has."""
    tables = imported("transformers").models.auto.modeling_auto
    tasks = reversed(TRANSFORMERS_TASKS.items())
    return {model: loader for loader, table in tasks for model in getattr(tables, table)}


def _build_transformers(config: Any) -> nn.Module:
    loader = getattr(imported("transformers"), _transformers_loaders()[config.model_type])
    return loader.from_config(config)


def _build_diffusion_unet() -> nn.Module:
    return imported("diffusers").UNet2DModel(
        block_out_channels=(32, 64, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )


DIFFUSION_UNET = PublishedModel(
    _build_diffusion_unet, "diffusers", other_inputs=(torch.tensor([500]),)
)

# How to list each package's models, and how to get one.
PACKAGES: dict[str, tuple[Callable[[], list[str]], Callable[[str], PublishedModel]]] = {
    "torchvision": (_torchvision_models, from_torchvision),
    "timm": (lambda: imported("timm").list_models(), _timm_network),
    "transformers": (lambda: list(_transformers_loaders()), from_transformers),
}
