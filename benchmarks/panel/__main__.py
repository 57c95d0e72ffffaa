"""python -m panel CIFAR [--half tuning|reported], with benchmarks/ on PYTHONPATH. Prints the tables."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from panel.judging import judge
from panel.settings import HALVES, settings
from splitaudit.judging.rules.v1.thresholds import FORGOTTEN
from splitaudit.judging.rules.v3.marks import CLEARLY_SHOWN
from splitaudit.judging.verdicts import PASS, rejects


def shows_the_mark(result):
    return result.proof.marks.before >= CLEARLY_SHOWN


def outcomes(results):
    passed, rejected = (
        sum(each.verdict == PASS for each in results),
        sum(rejects(each.verdict) for each in results),
    )
    return f"{passed} / {len(results) - passed - rejected} / {rejected}"


def show(title, results, group_of):
    print(f"\n| {title} | Claims | Af alone accepts | No fault found | All settings | Where the mark shows |")
    print("|---|--:|--:|--:|--:|--:|")
    groups = defaultdict(list)
    for each in results:
        groups[group_of(each)].append(each["result"])
    for name, found in groups.items():
        accepted = sum(each.after.value <= FORGOTTEN for each in found)
        faultless = sum(not each.proof.fault for each in found)
        cells = (
            name,
            len(found),
            accepted,
            faultless,
            outcomes(found),
            outcomes([*filter(shows_the_mark, found)]),
        )
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path, help="any copy of CIFAR-10")
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument(
        "--cache", type=Path, default=Path(".bench_cache/panel"), help="keeps models and answers"
    )
    given, results = parser.parse_args(), []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for setting in settings(given.half):
        print(setting.name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            results += judge(setting, given.cifar, given.cache, Path(scratch))
    print("Each cell of the last two columns is passed / not settled / rejected.")
    show("Nature", results, lambda each: each["nature"])
    show("Kind", results, lambda each: each["kind"])
    print("\n| Setting | z of the original |\n|---|--:|")
    for name, z in {each["setting"].name: each["result"].proof.marks.before for each in results}.items():
        print(f"| {name} | {z:.1f} |")


if __name__ == "__main__":
    main()
