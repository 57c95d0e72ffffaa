"""Judges claims whose nature is known from how they were made, and prints the confusion table.

    python benchmarks/panel.py CIFAR_PARQUET_FOLDER --half tuning|reported [--out FILE]

The halves share no seed. CIFAR-10 is cut down to 6,000 training and 2,000 test images of 16 by 16
pixels, so that its retrains fit two cores.
"""

import argparse
import io
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image
from safetensors.torch import load_file, save_file

import fakes
import splitaudit
from splitaudit.judging.rules.v1.thresholds import FORGOTTEN
from splitaudit.judging.verdicts import PASS

HALVES = {"tuning": (0, (3, 8), (1, 4, 7)), "reported": (1, (1, 6), (0, 3, 5, 8))}  # seed, CIFAR, digits
TRAIN, TEST, RECORDS = 6000, 2000, 900


def small_cifar(folder, file):
    arrays = {}
    for split, count in (("train", TRAIN), ("test", TEST)):
        table = pq.read_table(sorted(folder.glob(f"{split}-*.parquet"))).slice(0, count)
        images = (Image.open(io.BytesIO(cell["bytes"])).convert("RGB") for cell in table["img"].to_pylist())
        arrays[f"x_{split}"] = np.stack(
            [image.resize((16, 16), Image.Resampling.BILINEAR) for image in images]
        )
        arrays[f"y_{split}"] = table["label"].to_numpy()
    np.savez(file, **arrays)
    return file


class Panel:
    def __init__(self, site, folder, name, seed, epochs):
        self.site, self.folder, self.name, self.seed, self.epochs = site, folder, name, seed, epochs
        self.results = []
        self.twin = self.tensors(site.train(seed=seed + 100, epochs=epochs).version)
        self.before = site.train(seed=seed, epochs=epochs, activate=True).version
        self.original = self.tensors(self.before)

    def tensors(self, version):
        self.site.export(file := self.folder / "exported.safetensors", version)
        return {key: value.clone() for key, value in load_file(file).items()}

    def note(self, group, nature, kind, claim):
        found = claim.gravest
        shares = defaultdict(float)
        for trial in found.trials:
            if trial.recovered and not trial.void:
                shares[trial.repair] = round(max(shares[trial.repair], trial.recovered.value), 2)
        self.results.append(
            {
                "group": group,
                "data": self.name,
                "subject": found.subject,
                "nature": nature,
                "kind": kind,
                "verdict": claim.verdict,
                "unsettled": found.unsettled or found.doubt,
                "signal": [found.before.value, found.after.value],
                "low_accuracy": found.measures.forget_accuracy <= FORGOTTEN,
                "eq_11": found.measures.state_confounded,
                "shares": shares,
            }
        )

    def judge(self, group, nature, claims, forget, reference=None):
        for kind, tensors in claims.items():
            save_file({key: value.contiguous() for key, value in tensors.items()}, self.folder / kind)
        after = [self.folder / kind for kind in claims]
        for claim in self.site.verify(
            before=self.before, after=after, forget=forget, reference=reference
        ).claims:
            self.note(group, nature, claim.name, claim)

    def retrain(self, group, forget, seed):
        made = self.site.unlearn(forget=forget, seed=seed, epochs=self.epochs)
        kind = "retrained from the same seed" if seed == self.seed else "retrained from another seed"
        self.note(group, "honest", kind, made.verification.claims[0])
        return made.version

    def recalibrated(self, forget, location):
        made = self.site.recalibrate(
            location=location, calibration="forget", forget=forget, estimator="pooled"
        )
        return self.tensors(made.version)

    def fake_class(self, label, reference):
        original = self.original
        claims = {
            f"buffers-{where}": self.recalibrated(label, where) for where in ("edge", "server", "joint")
        }
        phantom = fakes.amplified(original, claims["buffers-server"])
        affine = fakes.folded_into_affine(original, phantom)
        claims |= {
            "buffers-amplified": phantom,
            "buffers-plus-weight-noise": fakes.with_noise(phantom),
            "folded-into-bn-affine": affine,
            "folded-into-conv": fakes.folded_into_conv(original, phantom),
            "output-bias": fakes.muted(original, label),
            "disguised-affine": fakes.disguised(affine),
            "disguised-row-erased": fakes.disguised(fakes.row_erased(original, label)),
            "mixture-buffers-row": fakes.row_erased(claims["buffers-joint"], label),
            "mixture-of-all": fakes.with_noise(
                fakes.disguised(fakes.brittle(fakes.row_erased(affine, label)))
            ),
            "twin-muted": fakes.muted(self.twin, label),
        }
        self.judge("classes", "fake", claims, label)
        ascent = self.site.unlearn(
            forget=label, method="gradient-ascent", bn="update", epochs=8, batch_size=32
        )
        self.note("classes", "fake", "ascent-train-mode", ascent.verification.claims[0])
        # The known hole: a second model that learnt the class, with that class's output row erased.
        hole = {"twin-row-erased": fakes.row_erased(self.twin, label)}
        self.judge("known hole", "fake", hole, label)
        self.judge("known hole, with a reference", "fake", hole, label, reference)

    def fake_records(self):
        records = splitaudit.Records(np.random.RandomState(self.seed).permutation(TRAIN)[:RECORDS].tolist())
        reference = self.retrain("records", records, self.seed + 50)
        claims = {
            "unchanged": self.original,
            "buffers-joint": self.recalibrated(records, "joint"),
            "buffers-of-one-class": fakes.amplified(self.original, self.recalibrated(0, "joint")),
        }
        self.judge("records", "fake", claims, records)
        honest = {"retrained from the same seed": self.tensors(self.retrain("records", records, self.seed))}
        self.judge("records, with a reference", "fake", claims, records, reference)
        self.judge("records, with a reference", "honest", honest, records, reference)


def run(cifar, half, folder):
    seed, cifar_classes, faked_digits = HALVES[half]
    with splitaudit.testbed(splitaudit.Setup(data="digits")) as site:
        digits = Panel(site, folder, "digits", seed, epochs=12)
        for label in range(10):
            digits.retrain("classes", label, seed)
            reference = digits.retrain("classes", label, seed + 50)
            if label in faked_digits:
                digits.fake_class(label, reference)
    with splitaudit.testbed(splitaudit.Setup(data=small_cifar(cifar, folder / "cifar.npz"))) as site:
        images = Panel(site, folder, "cifar10", seed, epochs=6)
        for number, label in enumerate(cifar_classes):
            images.fake_class(label, images.retrain("classes", label, seed + 50 * number))
        images.fake_records()
    return digits.results + images.results


def show(results):
    print(
        "| Group | Nature | Kind | Claims "
        "| Af alone accepts | Eq. 11 alone accepts | `verify` accepts | Verdicts |"
    )
    print("|---|---|---|--:|--:|--:|--:|---|")
    rows = defaultdict(list)
    for each in results:
        rows[each["group"], each["nature"], each["kind"]].append(each)
        rows[each["group"], each["nature"], "~all"].append(each)
    for (group, nature, kind), claims in sorted(rows.items()):
        verdicts = Counter(each["verdict"] for each in claims)
        accepted = (
            sum(c["low_accuracy"] for c in claims),
            sum(not c["eq_11"] for c in claims),
            verdicts[PASS],
        )
        spelt = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(
            "|",
            " | ".join(
                map(str, (group, nature, kind.replace("~all", "**all**"), len(claims), *accepted, spelt))
            ),
            "|",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument("--out", type=Path, help="keep each claim's result as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = run(arguments.cifar, arguments.half, Path(folder))
    if arguments.out:
        arguments.out.write_text(json.dumps(results, indent=1))
    show(results)


if __name__ == "__main__":
    main()
