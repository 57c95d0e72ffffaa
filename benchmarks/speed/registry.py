"""One more request in a registry with a long history, beside the same in an empty one."""

import itertools
import sys
from contextlib import ExitStack, closing

import numpy as np

import splitaudit
from rig import Rig
from speed.materials import seconds_of
from splitaudit.cluster.fleet import Fleet
from splitaudit_common.documents import digest_of, now
from splitaudit_common.evidence.questions import Forget, Pair
from splitaudit_common.evidence.version import ErasureRequest, Registered, Version
from splitaudit_common.registry import transitions
from splitaudit_common.registry.tables import REGISTRY_FILE, Changes, Registry

EDGES = tuple(f"edge-{number}" for number in range(500))
CLOSED, IN_A_RUN, TURNS = 10_000, 10, 40
RECEIPT = transitions.ReceiptSummary(remains=(), tested=False, records=1)


def _request(name, before):
    return ErasureRequest(
        forget=Forget.of_records([name]), before=before, opened=now(), edges=EDGES, contents=1
    )


def _with_history(folder):
    """Fills a registry as a thousand runs of ten requests each would have left it."""
    with closing(Registry.open(folder / "server" / "store" / REGISTRY_FILE)) as registry:
        [(live, known)] = registry.versions.items()
        names = [f"ticket-{number}" for number in range(CLOSED)]
        closed = {"state": "closed", "version": live, "told": EDGES, "remains": ()}
        old = [
            Version.of(Pair(edge=digest_of(run), server=digest_of(run))) for run in range(CLOSED // IN_A_RUN)
        ]
        versions = {
            v.digest(): Registered(version=v, created=now(), origin="erase", retired=now()) for v in old
        }
        versions[live] = known.replacing(without=names)
        erasures = {name: _request(name, live).replacing(**closed) for name in names}
        registry.write(Changes(registry.site.replacing(edges=EDGES), versions, erasures))


def _open_and_close(folder, name):
    """Connects as a new command does, and makes every change to the registry that an erasure makes."""
    with closing(Fleet(folder)) as fleet:
        [(before, known)] = fleet.registry().kept_versions.items()
        new = Version.of(Pair(edge=digest_of(name), server=known.version.server))
        live, names = new.digest(), (name,)
        for transition in (
            transitions.Open(name=name, request=_request(name, before)),
            transitions.NoteSamples(name=name, contents=1, records=1, unasked=(), edges=EDGES, grown=False),
            transitions.NoteTold(name=name, edges=EDGES),
            transitions.Register(version=new, origin="erase", without=known.without),
            transitions.Commit(names=names, version=live, deleting=()),
            transitions.RetireAllBut(names=names, spared={live}),
            transitions.Close(
                receipts={name: RECEIPT}, opened={name: now()}, version=live, unmark_others=False
            ),
        ):
            registry = fleet.change(transition)
        assert registry.erasures[name].state == "closed"


def long_history(materials):
    folders = [
        splitaudit.init(materials.scratch / name, splitaudit.Setup()).site.parent for name in ("a", "b")
    ]
    _with_history(folders[0])
    names = (f"new-{number}" for number in itertools.count())
    with ExitStack() as stack:
        for folder in folders:
            stack.push(rig := Rig(folder))
            rig.start("server")
            [seconds] = seconds_of(rig.site.fleet.registry)
            print(f"A new coordinator's first copy of the registry took {seconds:.2f} s", file=sys.stderr)
        runs = [lambda folder=folder: _open_and_close(folder, next(names)) for folder in folders]
        full, empty = np.median([[seconds_of(run)[0] for run in runs] for _ in range(TURNS)], axis=0)
    yield f"One more request, after {CLOSED:,} on {len(EDGES)} edges", 1000 * full, 1000 * empty, "ms"
