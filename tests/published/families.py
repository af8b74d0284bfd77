"""The smallest published member of each family of networks, with random weights."""

from functools import partial

import torch

from convpool.bench import published
from convpool.bench.published import from_timm, from_torchvision, from_transformers
from convpool.bench.weights import scatter_constants

BATCH, SIDE = 4, 64  # the last maps are 2×2, so that each batch norm sees 16 values

TORCHVISION = [
    *("resnet18", "densenet121", "efficientnet_b0", "mobilenet_v3_small", "mnasnet0_5"),
    *("shufflenet_v2_x0_5", "regnet_y_400mf", "squeezenet1_1", "googlenet"),
    "lraspp_mobilenet_v3_large",  # segmentation
    "fasterrcnn_mobilenet_v3_large_320_fpn",  # detection
]
TIMM = [
    *("convnext_atto", "mobilenetv4_conv_small_035", "ghostnet_050", "cs3darknet_focus_s"),
    *("dla46_c", "resnest14d", "ese_vovnet19b_slim_dw", "mobilevit_xxs"),
]
# Where a type's default configuration is a large model, these are those of its smallest.
TRANSFORMERS = {
    "mobilenet_v2": {"depth_multiplier": 0.35},
    "convnextv2": {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]},
    "poolformer": {},
    "resnet": {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
}

FAMILIES = {
    **{f"torchvision/{name}": partial(from_torchvision, name) for name in TORCHVISION},
    **{f"timm/{name}": partial(from_timm, name) for name in TIMM},
    **{
        f"transformers/{name}": partial(from_transformers, name, **options)
        for name, options in TRANSFORMERS.items()
    },
    "diffusers/unet": lambda: published.DIFFUSION_UNET,
}
SIDES = {"diffusers/unet": 16}  # it keeps its maps large


def build(name):
    """The model, and a function that draws a new batch of its inputs."""
    network = FAMILIES[name]()
    side = SIDES.get(name, SIDE)
    model = scatter_constants(network.build()).train()
    return model, lambda: (torch.randn(BATCH, 3, side, side), *network.other_inputs)
