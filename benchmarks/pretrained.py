"""A pretrained timm resnet18 with a head fitted to CIFAR-10, through audit, unlearn and verify.

    python benchmarks/pretrained.py CIFAR_PARQUET_FOLDER [--train 400] [--test 400]

It downloads timm/resnet18.a1_in1k from huggingface.co.
"""

import argparse
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision import transforms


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--train", type=int, default=400)
    parser.add_argument("--test", type=int, default=400)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for split, count in (("test", given.test), ("train", given.train)):
            table = pq.read_table(sorted(given.cifar.glob(f"{split}-*.parquet"))).slice(0, count)
            pq.write_table(table, folder / f"{split}.parquet")
        torch.save(fitted_model(table).state_dict(), folder / "fitted.pt")
        common = (
            f"--model timm:resnet18 --resize 224 --data {folder} --forget ship --checkpoint fitted.pt".split()
        )
        for command in (
            "audit --estimator pooled",
            "unlearn --method finetune --epochs 1 --learning-rate 0.0003 --batch-size 32 --export after.pt",
        ):
            print(f"$ splitaudit {command}", flush=True)
            subprocess.run(
                [sys.executable, "-m", "splitaudit", *command.split(), *common], cwd=folder, check=False
            )


if __name__ == "__main__":
    main()
