"""Whole erasures, from the request to the receipt, beside a retrain of twelve epochs."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import splitaudit
from rig import Rig
from speed.materials import seconds_of
from splitaudit import Records

EPOCHS, STEPS, REQUESTS, RECORDS = 12, 10, 100, 5


def _write(folder, name, images):
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table({"img": images.pngs, "label": images.labels}), folder / f"{name}.parquet")


def site_of(materials, name, train):
    _write(data := materials.scratch / f"{name}-data", "train-0", train)
    _write(data, "test-0", materials.test)
    return Rig(splitaudit.init(materials.scratch / name, splitaudit.Setup(data=data)).site.parent), data


def _erase(site, name, first, requests=1):
    """The seconds, opening included, and the accuracy before and after."""
    done = []

    def serve():
        for number in range(requests):
            start = first + number * RECORDS
            site.erasure.open(f"{name}-{number}", Records(range(start, start + RECORDS)))
        done.append(site.erasure.run())

    [seconds], [result] = seconds_of(serve), done
    assert len(result.closed) == requests and result.exact
    print(f"{name}: {seconds:.1f} s, {result.passes} epochs", file=sys.stderr)
    return seconds, f"({result.accuracy.before:.1%} before, {result.accuracy.after:.1%} after)"


def _grow(rig, data, tenths):
    rig.site.train(epochs=1, activate=True)
    for step in range(1, STEPS):
        _write(data, f"train-{step}", tenths[step])
        rig.site.train(start="live", epochs=1, seed=step, learning_rate=0.003 * 0.8**step, activate=True)


def against_a_retrain(materials):
    # A fifth of the images stands for public data: the base learns from those, and no site holds them.
    public = np.arange(len(materials.train)) % 5 == 0
    own, base = materials.train.subset(~public), materials.checkpoints.base(materials.train.subset(public))
    tenths = [own.subset(rows) for rows in np.array_split(np.arange(len(own)), STEPS)]
    (whole, _), (frozen, _) = (site_of(materials, name, own) for name in ("whole", "frozen"))
    growing, data = site_of(materials, "steps", tenths[0])
    with whole, frozen, growing:
        frozen.site.train(base=base, freeze="head.pool", epochs=4, learning_rate=0.01, activate=True)
        _grow(growing, data, tenths)
        whole.site.audit(forget=[0], locations=["server"])  # decodes
        print("The sites are ready", file=sys.stderr)

        [retrain] = seconds_of(lambda: whole.site.train(epochs=EPOCHS, activate=True))
        seconds, accuracy = _erase(frozen.site, "frozen", 0)
        yield f"On a frozen base {accuracy}", seconds, retrain, "s"
        seconds, accuracy = _erase(growing.site, "late", len(own) - RECORDS)
        yield f"From the last of ten steps {accuracy}", seconds, retrain, "s"
        # One request takes that retrain and more, so this ratio is an upper bound on that of many to one.
        requests = min(REQUESTS, len(own) // (4 * RECORDS))
        seconds, accuracy = _erase(whole.site, "many", 0, requests)
        yield f"{requests} requests, with all twelve epochs again {accuracy}", seconds, retrain, "s"
