"""A pretrained timm resnet18 with a head fitted to CIFAR-10, through audit, unlearn and verify.

    python benchmarks/pretrained.py CIFAR_PARQUET_FOLDER

It downloads timm/resnet18.a1_in1k from huggingface.co.
"""

import io
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision import transforms

import splitaudit
from splitaudit.cli import show_findings

SHIP = 8


def fitted_model(table):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
    settings = model.pretrained_cfg
    prepare = transforms.Compose(
        [
            transforms.Resize(224),
            transforms.ToTensor(),
            transforms.Normalize(settings["mean"], settings["std"]),
        ]
    )
    features = []
    with torch.no_grad():
        for batch in table.to_batches(16):
            images = [
                prepare(Image.open(io.BytesIO(cell["bytes"])).convert("RGB"))
                for cell in batch["img"].to_pylist()
            ]
            features.append(model.forward_head(model.forward_features(torch.stack(images)), pre_logits=True))
        head = LogisticRegression(max_iter=1000).fit(torch.cat(features), table["label"].to_numpy())
        model.fc.weight.copy_(torch.from_numpy(head.coef_))
        model.fc.bias.copy_(torch.from_numpy(head.intercept_))
    return model


def write_sample(cifar, folder):
    """Few images, since two cores pass about 35 a second. A verdict needs 35 or more of the class."""
    train, test = (pq.read_table(sorted(cifar.glob(f"{split}-*.parquet"))) for split in ("train", "test"))
    ships = test["label"].to_numpy() == SHIP
    pq.write_table(
        test.take([*ships.nonzero()[0][:45], *(~ships).nonzero()[0][:105]]), folder / "test.parquet"
    )
    pq.write_table(train.slice(0, 200), folder / "train.parquet")
    return train.slice(0, 200)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = fitted_model(write_sample(Path(sys.argv[1]), folder))
        torch.save(model.state_dict(), checkpoint := folder / "fitted.pt")
        setup = splitaudit.Setup(model="timm:resnet18", checkpoint=checkpoint, data=folder, resize=(224,))
        with splitaudit.testbed(setup) as site:
            show_findings.audit(site.audit(forget="ship", estimator="pooled"))
            site.recalibrate(calibration="forget", forget="ship", estimator="pooled", tag="phantom")
            show_findings.verification(site.verify(before="live", after="phantom", forget="ship"))
            tuning = {"epochs": 1, "learning_rate": 3e-4, "batch_size": 16}
            show_findings.verification(site.unlearn(forget="ship", method="finetune", **tuning).verification)


if __name__ == "__main__":
    main()
