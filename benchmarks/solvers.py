"""Ways to make a head, on the features of one frozen encoder. The product's own is the first.

    python benchmarks/solvers.py MODEL DATA [--label-column NAME] [--resize N] [--train N] [--test N]

MODEL is hf:NAME or timm:NAME, which is downloaded. "Overconfidence" is the mean confidence less the accuracy.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from splitaudit import Setup
from splitaudit.inputs.checkpoints.matching import Reading, load_checkpoint
from splitaudit.provision.resolving import first_look, resolve
from splitaudit_common.models.encoders import RANDOM_FEATURES
from splitaudit_common.models.features import features_of
from splitaudit_common.models.sums import Sums
from splitaudit_edge.batching import in_order
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.preprocessing import batch_of, fit, to_inputs
from splitaudit_server.solving import solved


def features(setup, sizes):
    """Yields the features and labels of the training split, and then those of the test split."""
    resolved = resolve(setup, first_look(setup, setup.data))
    (edge, server), settings = resolved.halves().values(), resolved.config.preprocessing
    seeded = {key: server.initialise(0).tensors[key] for key in server.keys_of("head")}
    tensors = load_checkpoint(
        Path(setup.model), [edge.layout, server.layout], Reading(head=server.head, fresh_head=seeded)
    )
    front, back = edge.bind(edge.adopt(tensors[0])), server.bind(server.adopt(tensors[1]))
    source = open_source(setup.data_config(setup.data), Path())
    for split, size in zip((source.train, source.test), sizes, strict=True):
        split, parts = split.subset(slice(size)), []
        samples = [fit(sample, settings) for sample in split.samples()]
        order = np.argsort([*map(len, samples)], kind="stable")  # Samples of one length need no padding.
        for rows in in_order(order, 32):
            inputs = to_inputs(batch_of([samples[row] for row in rows], settings), settings)
            parts.append(features_of(server, back, edge.graph.run(front, edge.from_wire([inputs]))))
        yield torch.cat(parts), torch.tensor(split.labels[order]).long()


def discriminant(x, y, tested, truth):
    weight, bias = solved(Sums.of(x.numpy(), y.numpy(), int(y.max()) + 1))
    confidence, predicted = (tested @ weight.T + bias).softmax(1).max(1)
    accuracy = float((predicted == truth).float().mean())
    return f"{accuracy:.1%}, overconfidence {100 * (confidence.mean() - accuracy):+.1f} points"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    (
        parser.add_argument("model"),
        parser.add_argument("data"),
        parser.add_argument("--label-column", default=""),
    )
    for name in ("--resize", "--train", "--test"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    setup = Setup(
        model=given.model,
        data=given.data,
        label_column=given.label_column,
        resize=[given.resize] if given.resize else [],
    )
    (x, y), (tested, truth) = features(setup, (given.train, given.test))
    print(f"{len(x):,} training samples, {len(tested):,} test samples, {x.shape[1]} features")
    print("Linear discriminant:", discriminant(x, y, tested, truth))
    if x.shape[1] > RANDOM_FEATURES:
        plain = slice(RANDOM_FEATURES, None)
        print("The same without random features:", discriminant(x[:, plain], y, tested[:, plain], truth))
    # These two get the best of their settings on the test set, which flatters them.
    ridges = (RidgeClassifier(alpha).fit(x, y).score(tested, truth) for alpha in (1, 30, 1000))
    print(f"Ridge: {max(ridges):.1%}")
    probes = (LogisticRegression(C=c, max_iter=150).fit(x, y).score(tested, truth) for c in (0.01, 1))
    print(f"A probe by gradient descent: {max(probes):.1%}")


if __name__ == "__main__":
    main()
