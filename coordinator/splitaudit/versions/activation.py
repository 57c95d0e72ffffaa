"""Telling nodes what to serve, and deleting what they no longer may."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from splitaudit.cluster.attesting import attest, attested_log, require_present
from splitaudit.cluster.session import Cluster
from splitaudit.judging.attestation import Attestation
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.version import Version


class Serving:
    """What each node serves, as attested and as changed since."""

    def __init__(self, cluster: Cluster, found: Attestation) -> None:
        self._cluster, self.found = cluster, found
        self.on = {name: self.found.serving(name) for name in cluster.nodes}
        self._sound = set(found.nodes) - found.drifted()

    def switch(self, node: str, versions: Sequence[Version], note: str = "") -> None:
        if list(versions) != self.on[node] or node not in self._sound:
            self._cluster.fleet.nodes[node].activate(versions, self.on[node], note)
            self.on[node] = list(versions)
            self._sound.add(node)
        if node == SERVER:
            self._cluster.catch_up_replicas()

    def move(self, edges: Sequence[str], version: Version, note: str = "") -> None:
        def switch(edge: str) -> None:
            self._cluster.states.keep(edge, version.state_of(edge))
            self.switch(edge, [version], note)

        self._cluster.tasks.each(switch, edges)

    def delete_retired(self, strays: bool = False) -> None:
        """Deletes the states that only retired versions use and, with `strays`, those of no version."""
        cluster, registry = self._cluster, self._cluster.fleet.registry()
        retired, kept = registry.retired_states, registry.states

        def delete_on(node: str) -> None:
            served = {version.state_of(node) for version in self.on[node]}
            stored = set(cluster.fleet.nodes[node].describe().stored)
            for state in (stored if strays else retired & stored) - kept - served:
                cluster.states.drop(node, state)

        cluster.tasks.each(delete_on, cluster.nodes)

    def attest(self) -> Attestation:
        found = require_present(self._cluster.fleet, self._cluster.nodes)
        others = attest(self._cluster.fleet, self._cluster.fleet.replicas)
        away = self._cluster.away | others.away
        return found.replacing(away=away, replicas=others.replicas, findings=others.findings)


def last_live(cluster: Cluster) -> str:
    """Returns the live version or, where the server was stopped, the one that it served last."""
    if live := cluster.attestation.version:
        return live
    if restored := cluster.fleet.registry().site.restored:
        return restored.version
    log = attested_log(cluster.fleet.server, cluster.attestation.nodes[SERVER].measurement)
    return next(entry.versions[0] for entry in reversed(log) if entry.versions)


@contextmanager
def changing_alone(cluster: Cluster) -> Iterator[Serving]:
    """No other coordinator changes what is served during this block."""
    with cluster.leases.alone():
        yield Serving(cluster, require_present(cluster.fleet, cluster.nodes))
