"""An edge's data and its exclusions, in memory, with no node and no socket."""

from types import SimpleNamespace

import numpy as np

from splitaudit_common.config import Credentials, DataConfig, ModelConfig, NodeConfig, Preprocessing
from splitaudit_common.evidence import requests
from splitaudit_common.evidence.questions import Account, Forget, TakeRoster
from splitaudit_common.node.lease import Lease, Leases
from splitaudit_common.states.provenance import ProvenanceLog
from splitaudit_edge.erasing import ErasureHandler
from splitaudit_edge.job_data import JobData
from splitaudit_edge.locating import Locator
from splitaudit_edge.rescanning import LiveData
from splitaudit_edge.reviewing import report_on

KEY, NONCE = "1" * 64, "n" * 32


class Edge:
    """Each method is one command, and so begins with a scan."""

    def __init__(self, root, source, previews=False, **options):
        model = ModelConfig(
            source="x", cut="x", classes=("c0", "c1", "c2"), preprocessing=Preprocessing(shape=(1, 8, 8))
        )
        tls, data = Credentials(ca="x", certificate="x", key="x"), DataConfig(source=source, **options)
        self.root = root
        self.config = NodeConfig(
            format=1,
            name="gate",
            role="edge",
            server="s:1",
            store=root / "store",
            tls=tls,
            model=model,
            data=data,
            previews=previews,
        )
        self.restart()

    def restart(self):
        self.live = LiveData(self.config, self.root)

    def scan(self):
        with (leases := Leases()).hold(NONCE):
            list(self.live.decode(leases, NONCE))
        return self.live.current

    def erasing(self):
        log = ProvenanceLog(self.root / "log")
        return ErasureHandler(
            SimpleNamespace(name="gate", config=self.config, log=log, serving=()), self.scan()
        )

    def roster(self, **how):
        return JobData(self.scan(), ()).take_roster(TakeRoster(part="all", **how), Lease(""))

    def open(self, *ids, forget=None, **how):
        forget, erasing = forget or Forget.of_records(ids), self.erasing()
        found = Locator(self.live.current).locate(
            requests.Locating(lease=NONCE, erasure="one", forget=forget, key=KEY, ids=ids)
        )
        contents = tuple(one for each in found.named.values() for one in each)
        self.order = requests.Excluding(
            erasure="one",
            forget=forget,
            key=KEY,
            contents=contents,
            ids=ids,
            doubtful=found.doubtful,
            subjects=found.subjects,
            signatures=found.signatures,
            **how,
        )
        return erasing.exclude(self.order, None)

    def tell(self, **changes):
        """Repeats the last order, and returns how each of its records was found."""
        closed = self.scan().exclusions["one"].closed
        matched = self.erasing().exclude(self.order.replacing(listing=True, closed=closed, **changes), None)
        return {record.id: record.how for record in matched.records}

    def erase(self, *ids, delete=False, forget=None):
        self.open(*ids, forget=forget)
        self.erasing().wipe(
            requests.Wiping(lease="", erasures=("one",), keep=(), originals=("one",) * delete)
        )
        order = requests.Excluding(erasure="one", forget=Forget(), key=KEY, only_close=True)
        self.erasing().exclude(order, None)

    def account(self, *rosters):
        return self.erasing().account(Account(erasure="one", rosters=rosters), Lease(""))

    def relocate(self, *ids):
        self.erasing().relocate(
            requests.Relocating(lease=NONCE, erasure="one", key=KEY, ids=ids, no_others=True)
        )

    def report(self):
        return report_on(self.scan())

    def would_train_on(self, image):
        samples = JobData(self.scan(), ()).select(Forget(), Lease(""))
        return any(np.array_equal(each[..., 0], image) for each in samples.read(samples.rows("all")))
