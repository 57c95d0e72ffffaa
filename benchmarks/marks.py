"""Measures what marks cost in accuracy, and how many records it takes for them to show.

PYTHONPATH=benchmarks python benchmarks/marks.py --data CIFAR. It trains the compact model twice.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import plain
from speed import cifar
from splitaudit.judging.rules.v3.marks import CLEARLY_SHOWN, judge_marks
from splitaudit_common.evidence.answers import MarkSums
from splitaudit_common.models.compact import compact_cnn
from splitaudit_edge.leaning import PROBE_SAMPLES, Outputs, clipped_sums, differences
from splitaudit_edge.marks import MarkKey

KEY = MarkKey(format=1, secret="0" * 64)
SIZES, DRAWS, TESTED = (5, 30, 300, 5000), 200, 20_000


def trained(images, epochs, file):
    """The model is kept in `file`, and trained only if that is missing."""
    torch.manual_seed(0)
    model = compact_cnn().to(memory_format=torch.channels_last)
    if not file.exists():
        inputs, labels = images.tensors()
        data = plain.Data(
            inputs.contiguous(memory_format=torch.channels_last), labels, np.zeros(len(labels), bool)
        )
        plain.train(model, data, "both", epochs, 3e-3)
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, file)
    model.load_state_dict(load_file(file))
    return model.eval()


@torch.no_grad()
def outputs(model, pixels):
    features, head = [], [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        inputs = cifar.Images(pixels, np.zeros(len(pixels))).tensors()[0]
        scores = torch.cat([model(batch) for batch in inputs.split(256)])
    return Outputs(scores.double().numpy(), torch.cat(features).double().numpy())


def accuracy(model, test):
    return (outputs(model, test.pixels).scores.argmax(1) == test.labels).mean()


def show_power(name, model, train, test):
    """Draws sets of records at random, and prints how often their marks are found."""
    tested, probe, random = (
        train.subset(slice(TESTED)),
        test.subset(slice(PROBE_SAMPLES)),
        np.random.RandomState(0),
    )
    plus, minus = (outputs(model, KEY.marked(tested.pixels, direction)) for direction in (1, -1))
    scores = dict(differences(plus, minus, outputs(model, probe.pixels), tested.labels, probe.labels))
    for size in SIZES:
        tests = []
        for _ in range(DRAWS):
            rows = random.choice(len(tested), size, replace=False)
            sums = {score: clipped_sums(values[rows]) for score, values in scores.items()}
            tests.append(judge_marks([], [MarkSums(samples=size, sums=sums)], []))
        z, found = (
            np.array([test.after for test in tests]),
            np.mean([test.outcome == "remains" for test in tests]),
        )
        print(f"| {name} | {size:,} | {np.median(z):.1f} | {found:.0%} | {np.mean(z >= CLEARLY_SHOWN):.0%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--cache", type=Path, default=Path(".bench_cache/marks"), help="keeps the two models")
    given = parser.parse_args()
    train, test = cifar.read(given.data)
    copies = {"marked": cifar.Images(KEY.marked(train.pixels), train.labels), "unmarked": train}
    models = {
        name: trained(images, given.epochs, given.cache / f"{name}-{given.epochs}.safetensors")
        for name, images in copies.items()
    }
    for name, model in models.items():
        as_trained = accuracy(model, test)
        with torch.no_grad():  # A marked site's training ends so too.
            torch.optim.swa_utils.update_bn(train.tensors()[0].split(128), model)
        print(f"Test accuracy, {name}: {as_trained:.2%}, and {accuracy(model.eval(), test):.2%} recalibrated")
    print("| Trained on | Records | Median z | Found | Enough for a pass |\n|---|--:|--:|--:|--:|")
    for name, model in models.items():
        show_power(name, model, train, test)


if __name__ == "__main__":
    main()
