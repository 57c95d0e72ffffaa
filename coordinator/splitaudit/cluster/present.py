"""The nodes that are present for one command, under its leases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from splitaudit.cluster.attesting import attested_log
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.evidence import LiveEvidence
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.leases import Leases
from splitaudit.cluster.states import States
from splitaudit.cluster.tasks import Tasks
from splitaudit.judging.attestation import Attestation
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Measurement
from splitaudit_common.evidence.description import Description
from splitaudit_common.evidence.questions import Attest, Forget
from splitaudit_common.rpc.messages import to_message
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1 import questions_pb2
from splitaudit_common.states.provenance import Entry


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
    def classes(self) -> tuple[str, ...]:
        return self.descriptions[SERVER].layout.classes

    def read_logs(self) -> dict[str, tuple[Entry, ...]]:
        """As far as the attestations in the evidence vouch for them."""
        measured = self.evidence.ask([(name, Attest()) for name in self.nodes], Measurement)
        return {
            n: attested_log(self.fleet.nodes[n], each) for n, each in zip(self.nodes, measured, strict=True)
        }

    def exclude(self, edge: str, name: str, forget: Forget, records: Sequence[str], **how: bool) -> list[int]:
        """`how` is the flags of an ExcludeRequest. Returns the positions of the records held there."""
        message = to_message(forget, questions_pb2.Forget)
        request = pb.ExcludeRequest(erasure=name, forget=message, records=records, **how)
        held = self.evidence.run_on(edge, "Exclude", request)
        self.descriptions[edge] = self.fleet.nodes[edge].describe()
        return held

    def purge(self, name: str) -> None:
        self.tasks.each(lambda n: self.evidence.run_on(n, "Purge", pb.PurgeRequest(erasure=name)), self.nodes)


@contextmanager
def leased(fleet: Fleet, attestation: Attestation, away: Mapping[str, str], nonce: str) -> Iterator[Cluster]:
    leases = Leases({name: fleet.nodes[name] for name in attestation.nodes}, nonce)
    with leases.held():
        descriptions = {}
        for name, outcome in fleet.on_each(list(leases.nodes), NodeClient.describe).items():
            if not isinstance(outcome, Description):
                raise outcome
            descriptions[name] = outcome
        states = States(leases, {name: set(each.stored) for name, each in descriptions.items()})
        tasks = Tasks(fleet.progress, leases.abort)
        evidence = LiveEvidence(fleet, states, tasks)
        yield Cluster(fleet, attestation, dict(away), descriptions, leases, states, tasks, evidence)
