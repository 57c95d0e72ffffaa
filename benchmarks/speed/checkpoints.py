"""The models that are measured. They are trained briefly, from a seed, and kept between runs."""

import hashlib
import inspect
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from speed import cifar
from speed.resnet import resnet20
from splitaudit_common.models.compact import compact_cnn

CACHE = Path(__file__).resolve().parents[2] / ".bench_cache"
BATCH, PEAK_RATE = 64, 0.01


def loaded(build, checkpoint):
    model = build()
    model.load_state_dict(load_file(checkpoint))
    return model.eval()


def _fit(model, images, epochs):
    inputs, labels = images.tensors()
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(BATCH)]
    adam = torch.optim.Adam(model.to(memory_format=torch.channels_last).train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, PEAK_RATE, total_steps=len(batches))
    for rows in batches:
        adam.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        adam.step()
        schedule.step()
    return {key: tensor.contiguous() for key, tensor in model.state_dict().items()}


class Checkpoints:
    """Each method gives a file, and trains it if the cache lacks it."""

    def __init__(self, train):
        # The code is part of the key, so that a changed recipe is never measured on an old file.
        code = "".join(inspect.getsource(inspect.getmodule(each)) for each in (_fit, resnet20, compact_cnn))
        self.train = train
        self.folder = CACHE / hashlib.sha256(train.digest() + code.encode()).hexdigest()[:16]

    def _kept(self, name, build, images, epochs):
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            print(f"Training {path}, which later runs reuse", file=sys.stderr)
            torch.manual_seed(0)
            self.folder.mkdir(parents=True, exist_ok=True)
            save_file(_fit(build(), images, epochs), draft := path.with_suffix(".partial"))
            draft.replace(path)
        return path

    def compact(self):
        return self._kept("compact", compact_cnn, self.train, epochs=2)

    def finetuned(self):
        """The compact model, trained further without one class."""
        original, retain = self.compact(), self.train.subset(self.train.labels != cifar.FORGET)
        return self._kept("finetuned", lambda: loaded(compact_cnn, original), retain, epochs=1)

    def base(self, public):
        return self._kept("base", compact_cnn, public, epochs=6)

    def resnet(self):
        return self._kept("resnet20", resnet20, self.train.first(0.5), epochs=1)
