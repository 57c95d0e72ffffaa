"""python -m panel CIFAR [--half tuning|reported], with benchmarks/ on PYTHONPATH. Prints the tables."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from panel.judging import REFERENCES, judge
from panel.settings import HALVES, settings
from splitaudit.judging.rules.v1.thresholds import FORGOTTEN
from splitaudit.judging.verdicts import PASS, rejects


def show(title, results, group_of):
    print(f"\n| {title} | Claims | Af alone accepts | Alone | One reference | Three references |")
    print("|---|--:|--:|--:|--:|--:|")
    groups = defaultdict(lambda: defaultdict(list))
    for each in results:
        groups[group_of(each)][each["references"]].append(each["result"])
    for name, found in groups.items():
        cells = [len(found[0]), sum(each.after.value <= FORGOTTEN for each in found[0])]
        for count in sorted(REFERENCES):
            verdicts = [each.verdict for each in found[count]]
            cells.append(
                f"{verdicts.count(PASS)} / {verdicts.count('inconclusive')} / {sum(map(rejects, verdicts))}"
            )
        print("|", " | ".join(map(str, (name, *cells))), "|")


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
    print("Each cell is passed / inconclusive / rejected.")
    show("Nature", results, lambda each: each["nature"])
    show("Kind", results, lambda each: each["kind"])
    honest = [each for each in results if each["nature"] == "honest"]
    for field in ("source", "architecture", "trained"):
        show(
            f"Honest retrains, by {field}", honest, lambda each, field=field: getattr(each["setting"], field)
        )


if __name__ == "__main__":
    main()
