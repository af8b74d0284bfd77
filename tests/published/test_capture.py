"""Published models that are hard to capture."""

import timm
import torch
import transformers
from PIL import Image
from torchvision.models import detection

import convpool


def captures(frozen):
    return len(frozen._copy.runner._ways)


@torch.no_grad()
def test_padding_that_follows_the_size_takes_one_more_capture():
    model = timm.create_model("tf_efficientnet_b0").eval()
    frozen = convpool.freeze(model, torch.rand(1, 3, 96, 96))
    for size in [(97, 131), (160, 75), (66, 66)]:
        expected = model(images := torch.rand(1, 3, *size))
        tolerance = 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(frozen(images), expected, rtol=0, atol=tolerance)
    assert captures(frozen) == 2


def check_detector(model, parts, capfd):
    images = [torch.rand(3, 100, 120)]
    frozen = convpool.freeze(model.eval(), images)
    with torch.no_grad():
        (ours,), (theirs,) = frozen(images), model(images)
    # Untrained scores nearly tie, so rounding may keep other boxes.
    torch.testing.assert_close(ours["scores"][:1], theirs["scores"][:1])
    report = frozen.describe(images).splitlines()
    assert [line.split()[0] for line in report if line.endswith(": captured")] == parts
    assert capfd.readouterr() == ("", "")


def test_ssdlite_has_its_convolutions_frozen(capfd):
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    check_detector(model, ["backbone", "head"], capfd)


def test_faster_rcnn_has_its_convolutions_frozen(capfd):
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3)
    parts = ["backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor"]
    check_detector(model, parts, capfd)


def test_a_pipeline_takes_a_snapshot():
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8)
    model = transformers.ResNetForImageClassification(config).eval()
    frozen = convpool.freeze(model, {"pixel_values": torch.rand(1, 3, 224, 224)})
    options = {"image_processor": transformers.ConvNextImageProcessor(), "device": "cpu"}
    picture = Image.radial_gradient("L").convert("RGB")
    ours, theirs = (
        transformers.pipeline("image-classification", net, **options)(picture)
        for net in (frozen, model)
    )
    assert [each["label"] for each in ours] == [each["label"] for each in theirs]
    assert abs(ours[0]["score"] - theirs[0]["score"]) < 1e-5
