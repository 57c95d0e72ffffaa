"""Published models, cut between two real nodes, beside the same models in plain PyTorch.

    python benchmarks/zoos.py CIFAR_PARQUET_FOLDER

It downloads three models from huggingface.co, and needs the extras hf and timm.
"""

import io
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from torchvision import transforms

import splitaudit
from rig import Rig
from splitaudit.cluster.local import classify_files
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.node.node import Node
from splitaudit_common.node.process import read_config

PHOTOS, CLASSES = 16, tuple(map(str, range(1000)))


def models():
    for name in ("microsoft/resnet-50", "google/vit-base-patch16-224"):
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        setup = {"model": f"hf:{name}", "checkpoint": f"hf:{name}", "classes": CLASSES}
        yield name, setup, lambda x, model=model: model(x).logits
    name = "resnet18.a1_in1k"
    setup = {"model": f"timm:{name}", "checkpoint": hf_hub_download(f"timm/{name}", "model.safetensors")}
    setup |= {"classes": CLASSES, "resize": (235,), "crop": (224,)}
    yield name, setup, timm.create_model(name, pretrained=True).eval()


def inputs_of(files, settings):
    size = settings.resize if len(settings.resize) > 1 else settings.resize[0]
    steps = [transforms.Resize(size), transforms.CenterCrop(settings.shape[1:]), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(settings.mean, settings.std)])
    return torch.stack([prepare(Image.open(file).convert("RGB")) for file in files])


def scores_of_halves(folder, inputs):
    """Nodes answer with a class and its probability, so the whole rows come from their stores."""
    values = [inputs]
    for name, role in (("edge-1", "edge"), ("server", "server")):
        config = read_config(folder / name / "node.toml", role)[0]
        values = to_wire(Node(config, Half(config.model, role)).live.run(values))
    return values[0]


def compare(root, setup, plain, files):
    folder = splitaudit.init(root / "site", splitaudit.Setup(data="digits", **setup)).site.parent
    model = read_toml(NodeConfig, folder / "edge-1" / "node.toml").model
    expected = plain(inputs := inputs_of(files, model.preprocessing))
    gap = (scores_of_halves(folder, inputs) - expected).abs().max().item()
    with Rig(folder):
        answers = classify_files(folder / "edge-1" / "node.toml", files).predictions
    confidences, labels = expected.softmax(1).max(1)
    same = sum(each.label == model.classes[label] for each, label in zip(answers, labels, strict=True))
    apart = (torch.tensor([each.confidence for each in answers]) - confidences).abs().max().item()
    return f"`{model.cut}` | {gap:.0e} | {same} of {len(files)} | {apart:.0e}"


@torch.no_grad()
def main():
    cells = pq.read_table(sorted(Path(sys.argv[1]).glob("test-*.parquet")))["img"][:PHOTOS].to_pylist()
    print("| Model | Cut | Scores differ by | Same class | Probabilities differ by |\n|---|---|--:|--:|--:|")
    for name, setup, plain in models():
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, f"{number}.png") for number in range(PHOTOS)]
            for file, cell in zip(files, cells, strict=True):
                Image.open(io.BytesIO(cell["bytes"])).save(file)
            print(f"| {name} | {compare(Path(scratch), setup, plain, files)} |", flush=True)


if __name__ == "__main__":
    main()
