"""Runs one command on the nodes that are present, and runs it again after a short outage."""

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
)
from splitaudit_common.registry.tables import Registry

T = TypeVar("T")
logger = logging.getLogger("splitaudit.notes")
SECOND_LOOK_SECONDS = 5
OUTAGE_SECONDS = 9  # With the last probe on top of this, a command gives up within 15 seconds.
MOST_OUTAGES = 20


@dataclass(frozen=True)
class Cluster:
    """The nodes that one command works with, and its leases, states and evidence on them."""

    fleet: Fleet
    attestation: Attestation  # This shows the nodes that are present, as the command found them.
    away: dict[str, str]  # These edges were wanted and did not answer, each for the reason given.
    descriptions: dict[str, Description]
    leases: Leases
    states: States
    tasks: Tasks
    evidence: LiveEvidence
    replicas: tuple[str, ...] = ()  # These replicas are present. `nodes` does not list them.
    everyone: bool = False  # The command may leave no edge out.
    reports: dict[str, DataReport] = field(default_factory=dict)  # By edge, from this command's last review.

    @property
    def nodes(self) -> list[str]:
        return list(self.attestation.nodes)

    @property
    def edges(self) -> tuple[str, ...]:
        return tuple(name for name in self.nodes if name != SERVER)

    @property
    def left_out(self) -> list[str]:
        """Returns the site's edges that the user did not choose."""
        return [edge for edge in self.fleet.edges() if edge not in (*self.nodes, *self.away)]

    @property
    def roll(self) -> dict[str, Any]:
        """Returns the fields by which a question says which edges were asked, and which were away."""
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
        offered = self.tasks.each(lambda name: self.fleet.nodes[name].capabilities(), self.nodes)
        return dict(zip(self.nodes, offered, strict=True))

    def locate(self, edge: str, asked: Locating) -> Located:
        return self.evidence.exchange(edge, "Locate", asked, Located)

    def exclude_content(self, edge: str, order: Excluding) -> Matched:
        matched = self.evidence.exchange(edge, "ExcludeContent", order, Matched)
        if not order.trial:
            self.descriptions[edge] = self.fleet.nodes[edge].describe()
        if order.unplaced or (
            not order.trial and (matched.found or order.decision)
        ):  # Its report has changed.
            self.reports.clear()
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
        """Has the replicas follow the primary now, which they would do anyway within a second.

        One that cannot reach the primary is passed over here, and shows in the next attestation.
        """

        def catch_up(name: str) -> None:
            with suppress(OutageError):
                self.fleet.nodes[name].catch_up()

        self.tasks.each(catch_up, self.replicas)

    def spread_jobs(self) -> None:
        """Shares the edges' jobs among the servers. Use it only for work whose states are not kept."""
        offered = self.capabilities() if self.replicas else {}
        for edge, server in zip(self.edges, itertools.cycle((SERVER, *self.replicas))):
            if server != SERVER and server in offered[edge].replicas:
                self.evidence.replica_of[edge] = server


@contextmanager
def _leased(
    fleet: Fleet, attestation: Attestation, away: Mapping[str, str], nonce: str, everyone: bool
) -> Iterator[Cluster]:
    of_replicas = attest(fleet, fleet.replicas)
    if of_replicas.findings:
        raise IntegrityError("; ".join(of_replicas.findings))
    leases = Leases(
        {name: fleet.nodes[name] for name in (*attestation.nodes, *of_replicas.replicas)}, nonce, fleet.folder
    )
    with leases.held():
        descriptions = {}
        for name, outcome in fleet.on_each(list(leases.nodes), NodeClient.describe).items():
            if not isinstance(outcome, Description):
                raise outcome
            descriptions[name] = outcome
        states = States(leases, {name: set(described.stored) for name, described in descriptions.items()})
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
            tuple(of_replicas.replicas),
            everyone,
        )


def revoked_edges(fleet: Fleet, registry: Registry) -> list[str]:
    return [
        f"{edge} is revoked, but still listed here. Finish with: splitaudit identity revoke {edge}"
        for edge in (*fleet.config.edges, *fleet.replicas)
        if edge in registry.site.revoked
    ]


def _roll_call(fleet: Fleet, edges: Sequence[str], needed: Sequence[str], advice: str) -> Attestation:
    """Attests the server and these edges, and fails if a node that the command needs is away."""
    deadline, names = time.monotonic() + SECOND_LOOK_SECONDS, [SERVER, *edges]
    attestation = attest(fleet, names)
    # A node that failed this quickly refused the connection, and may only be restarting.
    quick = attestation.away and time.monotonic() < deadline
    if quick and _wait_for(fleet, list(attestation.away), deadline).keys() != attestation.away.keys():
        attestation = attest(fleet, names)
    if SERVER in attestation.away or set(edges) <= set(attestation.away):
        raise NodeError("; ".join(attestation.away.values()))
    if missing := [attestation.away[name] for name in needed if name in attestation.away]:
        raise NodeError("; ".join(missing) + advice)
    if attestation.findings:
        raise IntegrityError("; ".join(attestation.findings))
    return attestation


def _wait_for(fleet: Fleet, names: Sequence[str], deadline: float) -> Mapping[str, Exception]:
    """Waits for the nodes to work again. Returns those that still cannot at the deadline, with the reason."""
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
    """Calls `work` with the nodes that are present, and returns its result.

    An edge that is away is left out, unless it is among `edges` or `needed`, or `everyone` is set. Then the
    command fails.

    After a short outage `work` is called again, so it must carry on from wherever it was. It is also called
    again, without that edge, when one turns out to have lost much of its data.
    """
    wanted, nonce = fleet.edges(edges), nonce or secrets.token_hex(32)
    advice = ". To go on with the other edges, add --skip-away." * everyone
    needed = wanted if edges or everyone else needed
    attestation = _roll_call(fleet, wanted, needed, advice)
    away, present = attestation.away, [edge for edge in wanted if edge not in attestation.away]
    unlisted = {} if edges else fleet.unlisted((registry := fleet.registry()).site.edges, registry)
    if unlisted and everyone:
        raise NodeError("; ".join(unlisted.values()) + advice)
    away, outages, is_fresh = away | unlisted, 0, True
    while True:
        try:
            if not is_fresh:
                attestation = require_present(fleet, [SERVER, *present])
            is_fresh = False
            if revoked := revoked_edges(fleet, fleet.registry()):
                raise IntegrityError("; ".join(revoked))
            with _leased(fleet, attestation, away, nonce, everyone) as cluster:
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
