"""Times `audit` and `verify`, across two processes with TLS, beside a one-process yardstick in one run.

    python benchmarks/audit_speed.py YARDSTICK.py CHECKPOINT CIFAR_PARQUET_FOLDER [--after CHECKPOINT]

The yardstick is Algorithm 1 in plain PyTorch. It takes `CHECKPOINT DATA [--classes N ...]`, and prints
JSON with `seconds` and `rows`. Neither side's time includes starting up or decoding the data.
"""

import argparse
import json
import subprocess
import sys

ACCURACIES = ("test_accuracy", "retain_accuracy", "forget_accuracy", "disagreement")


def result_of(*command):
    done = subprocess.run([sys.executable, *map(str, command)], stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, 4):  # 4 is a verdict
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("yardstick", "checkpoint", "data"):
        parser.add_argument(name)
    parser.add_argument("--after", help="a checkpoint that claims to have forgotten class 3")
    given = parser.parse_args()
    ours = ["--model", "compact-cnn", "--data", given.data, "--json"]

    # In two parts, so that the same run also gives the yardstick's time for three classes.
    parts = [
        result_of(given.yardstick, given.checkpoint, given.data, "--classes", *c) for c in ("012", "3456789")
    ]
    # The second part evaluated the original model again: 10,000 of its 325,000 forward passes.
    baseline = parts[0]["seconds"] + parts[1]["seconds"] * 315 / 325
    audit = result_of("-m", "splitaudit", "audit", "--checkpoint", given.checkpoint, *ours)
    pairs = list(zip(audit["rows"], parts[0]["rows"] + parts[1]["rows"], strict=True))
    accuracy = max(abs(one[key] - other[key]) for one, other in pairs for key in ACCURACIES)
    drifts = [(one[key], other[key]) for one, other in pairs for key in ("delta_b_edge", "delta_b_server")]
    drift = max(abs(one - other) / (other or 1) for one, other in drifts)
    print(
        f"audit, {len(pairs)} rows: {audit['seconds']:.1f} s against {baseline:.1f} s, "
        f"{audit['seconds'] / baseline:.2f} of it"
    )
    print(f"largest differences: {accuracy:.4f} in an accuracy, {drift:.4%} in a drift")
    if given.after:
        claim = ["--before", given.checkpoint, "--after", given.after, "--forget", 3]
        seconds, three = (
            result_of("-m", "splitaudit", "verify", *claim, *ours)["seconds"],
            parts[0]["seconds"],
        )
        print(f"verify: {seconds:.1f} s against {three:.1f} s for three classes, {seconds / three:.2f} of it")


if __name__ == "__main__":
    main()
