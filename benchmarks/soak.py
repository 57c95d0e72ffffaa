"""Serving and audits for a long time, watching each node's memory, threads, descriptors and disk.

python benchmarks/soak.py [--minutes 60]
"""

import argparse
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import splitaudit
from rig import png
from splitaudit.provision.launching import running

REQUEST_SECONDS, AUDIT_SECONDS, REQUESTS_PER_STREAM = 0.1, 15, 50
MEASURES = ("MiB", "threads", "descriptors", "KiB on disk")


def _measure(pid, store):
    status = dict(re.findall(r"(VmRSS|Threads):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    disk = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    return (
        int(status["VmRSS"]) / 1024,
        int(status["Threads"]),
        len(list(Path(f"/proc/{pid}/fd").iterdir())),
        disk / 1024,
    )


def _serve(config, end):
    image, answers = png(np.eye(8, dtype=np.uint8) * 255), 0
    while time.monotonic() < end:
        with splitaudit.Classifier(config) as classify:
            for _ in range(REQUESTS_PER_STREAM):
                answers += len(classify([("image", image)]))
                time.sleep(REQUEST_SECONDS)
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=60)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        made = splitaudit.init(folder, splitaudit.Setup())
        with splitaudit.Site(made.site) as site, running(site.fleet) as nodes, ThreadPoolExecutor(1) as pool:
            site.train(activate=True)
            end, samples, rows = time.monotonic() + 60 * minutes, [], site.audit(forget=[1, 2]).rows
            answers = pool.submit(_serve, made.nodes["edge-1"], end)
            while time.monotonic() < end:
                with splitaudit.Site(made.site) as anew:
                    assert anew.audit(forget=[1, 2]).rows == rows and anew.attest().coherent
                time.sleep(AUDIT_SECONDS)
                samples.append(
                    {n: _measure(e.process.pid, Path(folder, n, "store")) for n, e in nodes.items()}
                )
            print(
                f"{answers.result()} requests and {len(samples)} audits; medians of each sixth of the time:"
            )
    for name in nodes:
        for column, measure in enumerate(MEASURES):
            sixths = np.array_split([each[name][column] for each in samples], 6)
            print(f"{name}, {measure}:", *(f"{statistics.median(each):.1f}" for each in sixths))


if __name__ == "__main__":
    main()
