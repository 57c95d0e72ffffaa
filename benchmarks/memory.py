"""Peak memory of the edge and the server over an audit, on some data and on ten times as much.

python benchmarks/memory.py CIFAR_PARQUET_FOLDER
"""

import re
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

import splitaudit
from splitaudit.setup.launching import running


def peaks(cifar, share):
    """In MiB, by node. Linux only."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for split in ("train", "test"):
            table = pq.read_table(sorted(cifar.glob(f"{split}-*.parquet")))
            pq.write_table(table.slice(0, int(len(table) * share)), folder / f"{split}.parquet")
        made = splitaudit.init(folder / "site", splitaudit.Setup(data=folder))
        with splitaudit.Site(made.site) as site, running(site.fleet) as nodes:
            site.audit(forget=3)
            statuses = {
                name: Path(f"/proc/{node.process.pid}/status").read_text() for name, node in nodes.items()
            }
    return {name: int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024 for name, status in statuses.items()}


if __name__ == "__main__":
    small, large = (peaks(Path(sys.argv[1]), share) for share in (0.1, 1))
    for node in small:
        print(f"{node}: {small[node]:.0f} and {large[node]:.0f} MiB ({large[node] / small[node] - 1:+.1%})")
