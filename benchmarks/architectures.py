"""Architectures from torchvision, timm and transformers, split in two, beside the same in plain PyTorch.

    python benchmarks/architectures.py [NAME ...]

Each has random weights and its library's own preprocessing. Nothing is downloaded. The plain side uses
none of splitaudit's code, and each difference is given as a share of the largest plain value.
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn

from splitaudit import InputError, Setup
from splitaudit.provision.resolving import resolve
from splitaudit_common.models.half import to_wire
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_edge.preprocessing import fit, to_inputs

CLASSES, TOLERANCE = tuple("abcdefghij"), 1e-3
TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 googlenet mnasnet0_5 mobilenet_v2
mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t vit_b_32"""
TIMM = """coat_lite_tiny convmixer_768_32 deit_tiny_distilled_patch16_224 edgenext_xx_small efficientformer_l1
efficientvit_m0 fastvit_t8 ghostnet_100 levit_128s mobileone_s0 mobilevit_xxs nf_regnet_b0 poolformer_s12
repvit_m0_9 resnet10t tiny_vit_5m_224 vit_tiny_patch16_224"""
_SMALL_VIT = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 128}
# Each has the stem of its processor's name, that processor's settings, and those of a small model.
TRANSFORMERS = {
    "Beit": ("Beit", {"do_center_crop": True}, _SMALL_VIT | {"use_relative_position_bias": True}),
    "Bit": ("Bit", {}, {"depths": [1, 1, 1, 1]}),
    "ConvNext": ("ConvNext", {"size": {"shortest_edge": 224}}, {"depths": [1, 1, 1, 1]}),
    "Cvt": ("ConvNext", {"size": {"shortest_edge": 224}}, {}),
    "DeiT": ("DeiT", {}, _SMALL_VIT),
    "Dinov2": ("Bit", {}, _SMALL_VIT),
    "EfficientNet": (
        "EfficientNet",
        {"size": {"height": 224, "width": 224}},
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224},
    ),
    "Levit": ("Levit", {}, {"depths": [1, 1, 1]}),
    "MobileNetV2": ("MobileNetV2", {}, {}),
    "MobileViT": ("MobileViT", {}, {}),
    "PoolFormer": ("PoolFormer", {}, {"depths": [1, 1, 1, 1]}),
    "ResNet": ("ConvNext", {"size": {"shortest_edge": 224}}, {"depths": [1, 1, 1, 1]}),
    "Swin": ("ViT", {}, {"depths": [2, 2, 2, 2], "embed_dim": 24}),
    "ViT": ("ViT", {}, _SMALL_VIT),
}


def of_torchvision(name, _):
    steps = next(iter(torchvision.models.get_model_weights(name))).transforms()
    options = {"model": name, "resize": steps.resize_size, "crop": steps.crop_size}
    options["interpolation"] = steps.interpolation.value
    return torchvision.models.get_model(name, num_classes=len(CLASSES)), steps, options


def of_timm(name, _):
    model = timm.create_model(name, num_classes=len(CLASSES))
    return (
        model,
        timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        {"model": f"timm:{name}"},
    )


def of_transformers(name, folder):
    stem, settings, sizes = TRANSFORMERS[name]
    processor = getattr(transformers, f"{stem}ImageProcessor")(**settings)
    config = getattr(transformers, f"{name}Config")(
        id2label=dict(enumerate(CLASSES)), architectures=[f"{name}ForImageClassification"], **sizes
    )
    config.save_pretrained(folder), processor.save_pretrained(folder)
    model = transformers.AutoModelForImageClassification.from_config(config)
    return model, lambda image: processor(image, return_tensors="pt").pixel_values[0], {"model": str(folder)}


def photos():
    china, flower = map(Image.fromarray, load_sample_images().images)
    boxes = [(0, 0, 640, 427), (100, 20, 400, 420), (300, 200, 460, 320), (50, 50, 350, 350)]
    return [photo.crop(box) for photo in (china, flower) for box in boxes]


def scores_of(output):
    return getattr(output, "logits", output)


def run_norms_in_training(model, inputs, momentum=None):
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.training, layer.momentum = True, momentum or layer.momentum
    model(inputs)
    return model


def randomised(model, inputs):
    """Gives no weight a plain value, and statistics that suit the weights. Otherwise the signal dies out."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(
                layer.weight, nonlinearity="relu" if isinstance(layer, nn.Conv2d) else "linear"
            )
    for weight in model.parameters():
        if weight.min() == weight.max():
            weight += 0.1 * torch.randn_like(weight)
    return run_norms_in_training(copy.deepcopy(model), inputs, momentum=1.0).state_dict()


def share(ours, theirs):
    return float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-3))


def compare(make, name, folder):
    """Returns how far the inputs, the scores and the recalibrated buffers are from plain PyTorch's."""
    torch.manual_seed(0)
    model, steps, options = make(name, folder)
    inputs = torch.stack([steps(photo) for photo in photos()])
    torch.save(tensors := randomised(model, inputs.flip(3)), folder / "weights.pt")
    model.load_state_dict(tensors)
    model.eval()
    expected = scores_of(model(inputs))
    if not share(expected[0], expected[4]) > 10 * TOLERANCE:
        raise InputError("these random weights give scores that hardly depend on the image")
    moved = run_norms_in_training(model, inputs).state_dict()

    setup = Setup(checkpoint=folder / "weights.pt", classes=CLASSES, **options)
    resolved = resolve(setup, None)
    halves, settings = resolved.halves(), resolved.config.preprocessing
    ours = torch.from_numpy(to_inputs(np.stack([fit(photo, settings) for photo in photos()]), settings))
    scores, passing, buffers = [ours.clone()], [ours.clone()], {}
    for half, loaded in zip(halves.values(), resolved.load(halves, setup)[0], strict=True):
        state = half.adopt(loaded)
        scores = to_wire(half.inference.run(half.bind(state), half.from_wire(scores)))
        calibration = CalibrationPass(half, [(state, True)], "ema", outputs=True)
        passing = to_wire(next(calibration.feed(half.from_wire(passing)))[1])
        buffers |= calibration.result(0)[0].tensors
    apart = max(share(buffers[key].float(), tensor.float()) for key, tensor in moved.items())
    return share(ours, inputs), share(scores[0], expected), apart


@torch.no_grad()
def main():
    makers = {of_torchvision: TORCHVISION.split(), of_timm: TIMM.split(), of_transformers: TRANSFORMERS}
    counts = {"same": 0, "refused": 0, "wrong": 0}
    print("| Library | Model | Inputs | Scores | Buffers | Outcome |\n|---|---|--:|--:|--:|---|")
    for make, name in ((make, name) for make, names in makers.items() for name in names):
        if sys.argv[1:] and name not in sys.argv:
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                gaps = compare(make, name, Path(folder))
                outcome = "same" if max(gaps) <= TOLERANCE else "wrong"
                cells = " | ".join([*(f"{gap:.0e}" for gap in gaps), outcome])
            except InputError as error:
                outcome, cells = "refused", f"| | | refused: {error}"
        counts[outcome] += 1
        print(f"| {make.__name__.removeprefix('of_')} | {name} | {cells} |", flush=True)
    print(counts)
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
