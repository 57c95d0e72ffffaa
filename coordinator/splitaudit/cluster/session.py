"""The nodes that are present for one command, and what happens when a connection to one is lost."""

import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from splitaudit.cluster.attesting import attest, require_present
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.evidence import LiveEvidence
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.leases import Leases
from splitaudit.cluster.states import States
from splitaudit.cluster.tasks import Tasks
from splitaudit.judging.attestation import Attestation
from splitaudit_common.config import SERVER
from splitaudit_common.errors import (
    DataLostError,
    IntegrityError,
    LinkTimeoutError,
    NodeError,
    OutageError,
    SilenceError,
)
from splitaudit_common.evidence.description import Capabilities, Description
from splitaudit_common.evidence.manifest import Manifest
from splitaudit_common.evidence.requests import (
    AddingClasses,
    DataReport,
    Excluding,
    Located,
    Locating,
    Matched,
    Relocated,
    Relocating,
    Reviewing,
    Wiping,
)
from splitaudit_common.evidence.version import Registry

T = TypeVar("T")
logger = logging.getLogger("splitaudit.notes")
SECOND_LOOK_SECONDS = 5
OUTAGE_SECONDS = 9  # with the probe that ends it, a command gives up within 15 seconds
MOST_OUTAGES = 20


@dataclass(frozen=True)
class Cluster:
    fleet: Fleet
    attestation: Attestation  # of the nodes that are present, as the command found them
    away: dict[str, str]  # edges that were wanted and did not answer, with the reason
    descriptions: dict[str, Description]
    leases: Leases
    states: States
    tasks: Tasks
    evidence: LiveEvidence
    replicas: tuple[str, ...] = ()  # those that are present. They are none of `nodes`
    reports: dict[str, DataReport] = field(default_factory=dict)  # By edge, from this command's last review.

    @property
    def nodes(self) -> list[str]:
        return list(self.attestation.nodes)

    @property
    def edges(self) -> tuple[str, ...]:
        return tuple(name for name in self.nodes if name != SERVER)

    @property
    def left_out(self) -> list[str]:
        """The site's edges that the user did not choose."""
        return [edge for edge in self.fleet.edges() if edge not in (*self.nodes, *self.away)]

    @property
    def roll(self) -> dict[str, Any]:
        """The fields by which a question says who was asked."""
        return {"edges": self.edges, "away": tuple(self.away)}

    @property
    def classes(self) -> tuple[str, ...]:
        """Returns the classes of the live version."""
        return self.descriptions[SERVER].layout.classes

    def first_layout(self, node: str) -> Manifest:
        """Returns the layout of a half that has only the classes with which the site was made."""
        return self.descriptions[node].first_layout or self.descriptions[node].layout

    @property
    def live_added_classes(self) -> tuple[str, ...]:
        return self.classes[len(self.first_layout(SERVER).classes) :]

    def capabilities(self) -> dict[str, Capabilities]:
        found = self.tasks.each(lambda n: self.fleet.nodes[n].capabilities(), self.nodes)
        return dict(zip(self.nodes, found, strict=True))

    def locate(self, edge: str, asked: Locating) -> Located:
        return self.evidence.exchange(edge, "Locate", asked, Located)

    def exclude_content(self, edge: str, order: Excluding) -> Matched:
        matched = self.evidence.exchange(edge, "ExcludeContent", order, Matched)
        if not order.trial:
            self.descriptions[edge] = self.fleet.nodes[edge].describe()
        return matched

    def review(self) -> dict[str, DataReport]:
        """Has each edge look at its data again, once in a command, and returns their reports."""

        def review_on(edge: str) -> DataReport:
            return self.evidence.exchange(edge, "Review", Reviewing(lease=self.leases.nonce), DataReport)

        if not self.reports:
            self.reports.update(zip(self.edges, self.tasks.each(review_on, self.edges), strict=True))
        return self.reports

    def accept_loss(self, edge: str) -> None:
        self.evidence.exchange(
            edge, "Review", Reviewing(lease=self.leases.nonce, accept_loss=True), DataReport
        )

    def add_classes(self, edge: str, names: tuple[str, ...]) -> None:
        self.evidence.exchange(edge, "AddClasses", AddingClasses(names=names), AddingClasses)
        self.descriptions[edge] = self.fleet.nodes[edge].describe()

    def relocate(self, edge: str, order: Relocating) -> Relocated:
        return self.evidence.exchange(edge, "Relocate", order, Relocated)

    def catch_up_replicas(self) -> None:
        """They would within a second. One that cannot reach the primary shows in the next attestation."""

        def catch_up(name: str) -> None:
            with suppress(OutageError):
                self.fleet.nodes[name].catch_up()

        self.tasks.each(catch_up, self.replicas)

    def spread_jobs(self) -> None:
        """Deals the edges out to the servers. Only for work whose states are not kept."""
        offered = self.capabilities() if self.replicas else {}
        for edge, server in zip(self.edges, itertools.cycle((SERVER, *self.replicas))):
            if server != SERVER and server in offered[edge].replicas:
                self.evidence.replica_of[edge] = server

    def purge(self, name: str) -> None:
        """Has every node delete a request's decoded samples, its optimisers and its unserved states."""
        self.catch_up_replicas()
        order = Wiping(lease=self.leases.nonce, erasures=(name,), keep=(), keep_rosters=True)
        self.tasks.each(lambda node: self.evidence.wipe(node, order), [*self.nodes, *self.replicas])


@contextmanager
def _leased(fleet: Fleet, attestation: Attestation, away: Mapping[str, str], nonce: str) -> Iterator[Cluster]:
    found = attest(fleet, fleet.replicas)
    if found.findings:
        raise IntegrityError("; ".join(found.findings))
    leases = Leases(
        {name: fleet.nodes[name] for name in (*attestation.nodes, *found.replicas)}, nonce, fleet.folder
    )
    with leases.held():
        descriptions = {}
        for name, outcome in fleet.on_each(list(leases.nodes), NodeClient.describe).items():
            if not isinstance(outcome, Description):
                raise outcome
            descriptions[name] = outcome
        states = States(leases, {name: set(each.stored) for name, each in descriptions.items()})
        tasks = Tasks(fleet.progress, leases.abort)
        evidence = LiveEvidence(fleet, states, tasks)
        yield Cluster(
            fleet,
            attestation,
            dict(away),
            descriptions,
            leases,
            states,
            tasks,
            evidence,
            tuple(found.replicas),
        )


def revoked_edges(fleet: Fleet, registry: Registry) -> list[str]:
    return [
        f"{edge} is revoked, but still listed here. Finish with: splitaudit identity revoke {edge}"
        for edge in (*fleet.config.edges, *fleet.replicas)
        if edge in registry.revoked
    ]


def _roll_call(fleet: Fleet, edges: Sequence[str], needed: Sequence[str], advice: str) -> Attestation:
    deadline, names = time.monotonic() + SECOND_LOOK_SECONDS, [SERVER, *edges]
    found = attest(fleet, names)
    quick = found.away and time.monotonic() < deadline  # refused, perhaps only for a moment
    if quick and _wait_for(fleet, list(found.away), deadline).keys() != found.away.keys():
        found = attest(fleet, names)
    if SERVER in found.away or set(edges) <= set(found.away):
        raise NodeError("; ".join(found.away.values()))
    if missing := [found.away[name] for name in needed if name in found.away]:
        raise NodeError("; ".join(missing) + advice)
    if found.findings:
        raise IntegrityError("; ".join(found.findings))
    return found


def _wait_for(fleet: Fleet, names: Sequence[str], deadline: float) -> Mapping[str, Exception]:
    """The nodes that still cannot work at the deadline, and why."""
    while True:
        lost = {name: error for name, error in fleet.on_each(names, NodeClient.probe).items() if error}
        # A silent link has already used up the time, in being noticed.
        if not lost or time.monotonic() > deadline or any(isinstance(e, SilenceError) for e in lost.values()):
            return lost
        time.sleep(0.2)


def run_on_present(
    fleet: Fleet,
    work: Callable[[Cluster], T],
    edges: Sequence[str] = (),
    *,
    needed: Sequence[str] = (),
    everyone: bool = False,
    nonce: str = "",
) -> T:
    """Edges that are away are left out, unless they were chosen, or `needed`, or `everyone` is.

    After a short outage `work` is called again, so it must carry on from wherever it was. It is also called
    again, without that edge, when one turns out to have lost much of its data.
    """
    wanted, nonce = fleet.edges(edges), nonce or secrets.token_hex(32)
    advice = ". To go on with the other edges, add --skip-away." * everyone
    needed = wanted if edges or everyone else needed
    attestation = _roll_call(fleet, wanted, needed, advice)
    away, present = attestation.away, [edge for edge in wanted if edge not in attestation.away]
    unlisted = {} if edges else fleet.unlisted((registry := fleet.registry()).edges, registry)
    if unlisted and everyone:
        raise NodeError("; ".join(unlisted.values()) + advice)
    fleet.enlist()
    away, outages, is_fresh = away | unlisted, 0, True
    while True:
        try:
            if not is_fresh:
                attestation = require_present(fleet, [SERVER, *present])
            is_fresh = False
            if revoked := revoked_edges(fleet, fleet.registry()):
                raise IntegrityError("; ".join(revoked))
            with _leased(fleet, attestation, away, nonce) as cluster:
                return work(cluster)
        except DataLostError as error:
            away[error.edge] = str(error)
            present = [edge for edge in present if edge != error.edge]
            if error.edge in needed:
                raise NodeError(f"{error}{advice}") from error
            if not present:
                raise NodeError("; ".join(away.values())) from error
        except OutageError as error:
            # A link that timed out has been down for most of the time that it is allowed.
            patience = OUTAGE_SECONDS * (0.15 if isinstance(error, LinkTimeoutError) else 1)
            if lost := _wait_for(fleet, [SERVER, *present], time.monotonic() + patience):
                raise OutageError(str(lost.get(SERVER) or "; ".join(map(str, lost.values())))) from error
            if (outages := outages + 1) > MOST_OUTAGES:
                raise
            logger.warning(f"Carrying on after an outage: {error}")
