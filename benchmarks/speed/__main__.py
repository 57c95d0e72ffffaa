"""python -m speed [PART ...], with benchmarks/ on PYTHONPATH. docs/results.md has the methods."""

import argparse
import sys
import tempfile
from pathlib import Path

import splitaudit
from speed import (
    audits,
    cifar,
    dialling,
    erasures,
    index,
    links,
    parallel,
    registry,
    scale,
    serving,
    solving,
    training,
)
from speed.checkpoints import Checkpoints
from speed.materials import Materials

PARTS = {
    "audit": audits.compact,
    "resnet": audits.resnet,
    "verify": audits.both_rules,
    "erase": erasures.against_a_retrain,
    "solve": solving.against_a_retrain,
    "scanning": index.scanning,
    "lookups": index.lookups,
    "registry": registry.long_history,
    "training": training.against_torchslicer,
    "parallel": parallel.speed,
    "parallel-accuracy": parallel.accuracy,
    "serving": serving.against_unsplit,
    "link": links.slow_and_fast,
    "start": scale.start_up,
    "data": scale.ten_times_the_data,
    "memory": scale.ten_classes,
    "device": scale.without_torch,
    "edges": scale.many_edges,
    "relay": dialling.through_the_relay,
    "dialling": dialling.fleets,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", default="cifar10", help="a copy of CIFAR-10; the default is downloaded")
    parser.add_argument("--share", type=float, default=1.0, help="of the data, such as 0.02 for a trial")
    given = parser.parse_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"there is no part called {unknown[0]}. The parts are {', '.join(PARTS)}.")
    if not 0 < given.share <= 1:
        parser.error("the share must be above 0 and at most 1")
    try:
        train, test = cifar.read(given.data, given.share)
    except splitaudit.InputError as error:
        parser.exit(2, f"error: {error}\nName a copy of CIFAR-10: make bench DATA=PATH\n")
    print(f"Measuring on {len(train):,} training and {len(test):,} test images", file=sys.stderr)
    checkpoints = Checkpoints(train)
    print("| Figure | splitaudit | Baseline | Ratio |\n|---|--:|--:|--:|")
    for part in given.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            materials = Materials(train, test, checkpoints, Path(scratch))
            for name, ours, baseline, unit in PARTS[part](materials):
                cells = [f"{value:,.{0 if value >= 100 else 2}f} {unit}" for value in (ours, baseline)]
                print(f"| {name} | {' | '.join(cells)} | {ours / baseline:.3f} |", flush=True)


if __name__ == "__main__":
    main()
