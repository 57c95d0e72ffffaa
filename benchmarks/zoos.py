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

import splitaudit
from rig import Rig
from splitaudit.cluster.local import classify_files
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.node.node import Node
from splitaudit_common.node.process import read_config
from splitaudit_common.runtimes.torch_runtime import TorchRuntime

PHOTOS, CLASSES = 40, tuple(map(str, range(1000)))


def models():
    """Yields each model's name, its setup, and its library's own preprocessing and scores."""
    for name in ("microsoft/resnet-50", "google/vit-base-patch16-224", "timm/resnet18.a1_in1k"):
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        yield (
            f"hf:{name}",
            {"model": f"hf:{name}", "checkpoint": f"hf:{name}", "classes": CLASSES},
            lambda image, processor=processor: processor(image, return_tensors="pt")["pixel_values"][0],
            lambda x, model=model: model(x).logits,
        )
    model = timm.create_model(name := "resnet18.a1_in1k", pretrained=True).eval()
    setup = {"model": f"timm:{name}", "checkpoint": hf_hub_download(f"timm/{name}", "model.safetensors")}
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    yield f"timm:{name}", setup | {"classes": CLASSES}, prepare, model


def scores_of_halves(folder, inputs):
    """Nodes answer with a class and its probability, so the whole rows come from their stores."""
    values = [inputs]
    for name, role in (("edge-1", "edge"), ("server", "server")):
        config = read_config(folder / name / "node.toml", role)[0]
        values = to_wire(Node(config, TorchRuntime(Half(config.model, role))).live.run(values))
    return values[0]


def compare(root, setup, prepare, plain, files):
    folder = splitaudit.init(root / "site", splitaudit.Setup(data="digits", **setup)).site.parent
    model = read_toml(NodeConfig, folder / "edge-1" / "node.toml").model
    expected = plain(inputs := torch.stack([prepare(Image.open(file)) for file in files]))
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
    for name, setup, prepare, plain in models():
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, f"{number}.png") for number in range(PHOTOS)]
            for file, cell in zip(files, cells, strict=True):
                Image.open(io.BytesIO(cell["bytes"])).save(file)
            print(f"| {name} | {compare(Path(scratch), setup, prepare, plain, files)} |", flush=True)


if __name__ == "__main__":
    main()
