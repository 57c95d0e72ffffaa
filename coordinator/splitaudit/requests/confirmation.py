"""One visit to the nodes at hand, which answers for all the requests that are being served."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from splitaudit.cluster.attesting import attested_log, has_moved_on
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging.questions import Carried, ExactQuestion, Participants, Particulars
from splitaudit.judging.results import PendingStep
from splitaudit.judging.rules.v2.clean_states import (
    NodeAnswers,
    VerifiedConfirmation,
    ask_edges,
    ask_nodes,
    clean_routes,
    free_rosters,
    is_informed,
    question_of,
    reads_of,
)
from splitaudit.judging.rules.v2.receipt import AGAIN, judge_exact
from splitaudit.reports.checking import verify_confirmation
from splitaudit.reports.record import RECEIPT_FORMAT, ExactReceipt, ExactStatement, Visit
from splitaudit.reports.writing import issued, moment, signed
from splitaudit.requests.closing import opened_by_now
from splitaudit.requests.request import Request
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document
from splitaudit_common.errors import IntegrityError, listing, short
from splitaudit_common.evidence.questions import Solve, Sum
from splitaudit_common.evidence.requests import RECORD_MOVED, keyed_id
from splitaudit_common.evidence.version import Registered, Retraining, Version
from splitaudit_common.registry.tables import Registry


class _Visits(Document):
    format: Literal[1]
    visits: tuple[Visit, ...]


def earlier_visits(fleet: Fleet, name: str) -> tuple[Visit, ...]:
    """Returns the visits at which some nodes confirmed a request while others were away, oldest first."""
    stored = fleet.database.requests.visits.get(_Visits, name)
    return stored.visits if stored else ()


def unconfirmed_by(fleet: Fleet, name: str) -> list[str]:
    """Returns the nodes that have yet to confirm a request, as far as is known without asking any."""
    registry = fleet.database.registry
    site, confirmed = (
        registry.site,
        {node for past in earlier_visits(fleet, name) for node in past.roll.present},
    )
    everyone = dict.fromkeys((*fleet.edges(), *registry.erasures[name].edges, *site.edges, *site.replicas))
    return [node for node in everyone if node not in confirmed and node not in site.revoked]


@dataclass(frozen=True)
class ErasureProgress:
    """Where one request stands, by this visit and by those earlier ones that saw edges which are now away."""

    request: Request
    question: ExactQuestion
    visits: tuple[Visit, ...]
    confirmations: tuple[VerifiedConfirmation, ...]
    clean: frozenset[str]  # The states that the logs show never to have read the data.
    free: frozenset[tuple[str, str]]  # These edges and rosters list none of the data.
    # Until these edges are back, `free` and `clean` suppose that their sums hold none of it. No receipt
    # rests on that, since `judge_exact` goes by the signed answers alone.
    taken_on_trust: frozenset[str]

    def awaits_an_edge(self, cluster: Cluster) -> bool:
        """Whether a node that is away has yet to give its account of the request."""
        return bool(cluster.away.keys() - _informed_edges(self.question, self.confirmations))

    def _has_changed(self, cluster: Cluster, node: str) -> bool:
        """Whether a node has changed since it confirmed, or may have followed the primary unseen."""
        attested = (confirmation.nodes.attestation.everyone for confirmation in reversed(self.confirmations))
        then = next(nodes for nodes in attested if node in nodes)
        if has_moved_on(cluster.fleet, node, then[node].measurement.log_head):
            return True
        before = then[SERVER].measurement
        now = self.confirmations[-1].nodes.attestation.nodes[SERVER].measurement
        try:
            since = attested_log(cluster.fleet.server, now, (before.log_length, before.log_head))
        except IntegrityError:
            return True
        known = cluster.fleet.registry().versions
        served = {name for entry in since if entry.event == "activate" for name in entry.versions}
        return any(name not in known or not known[name].version.states <= self.clean for name in served)

    def require_proof(self) -> None:
        if not self.question.version.states <= self.clean:
            raise IntegrityError(
                f"the signed logs do not show version {short(self.question.version.digest())} free of "
                f"the data of {self.request.name}. Nothing was deleted. "
                "Run the command again, with every edge that took part in its training."
            )

    def leave_open(self, fleet: Fleet, steps: Sequence[PendingStep]) -> None:
        """Keeps what the nodes have confirmed, so that they need never be up all at once."""
        with fleet.database.transaction():
            fleet.database.requests.visits.put(self.request.name, _Visits(format=1, visits=self.visits))
            fleet.database.requests.advance([self.request.name], "confirming")

    def pending_steps(self, cluster: Cluster) -> tuple[PendingStep, ...]:
        """Returns what the request still needs. If that is nothing, its receipt can be signed."""
        result = judge_exact(self.question, self.confirmations)
        absent = [node for node in result.confirmed if node not in (*cluster.nodes, *cluster.replicas)]
        # A confirmation must not outlive an import, or a restore, that came after it.
        if changed := [node for node in absent if self._has_changed(cluster, node)]:
            what = f"{listing(changed)} has changed since it confirmed, or may have"
            return (PendingStep(step="away", what=what, fix=f"when it is back: {AGAIN}"), *result.left)
        # What is only supposed to be clean is no fault of the nodes at hand.
        awaited = tuple(step for step in result.left if step.step == "away")
        return awaited if awaited and self.taken_on_trust else result.left

    def receipt(self, cluster: Cluster) -> bytes:
        receipt = ExactReceipt(**issued(cluster, RECEIPT_FORMAT), question=self.question, visits=self.visits)
        return signed(cluster, ExactStatement.about(receipt)).to_json()


def _retraining(registry: Registry, version: Version, name: str) -> Retraining | None:
    made = (registry.versions.get(each) for each in registry.lineage(version.digest()))
    return next((each.retraining for each in made if each and name in each.retrained_for), None)


def _question(cluster: Cluster, registry: Registry, request: Request, version: Version) -> ExactQuestion:
    filed = request.filed
    clean, site = registry.versions_free_of(request.name), registry.site
    return ExactQuestion(
        name=request.name,
        forget=filed.forget,
        opened=opened_by_now(filed),
        ids=request.keyed_ids,
        key=keyed_id(request.key, "") if request.id_list else "",
        contents=request.digest_of_all_told,
        delete_originals=filed.delete_originals,
        version=version,
        edges=tuple(dict.fromkeys((*cluster.fleet.edges(), *filed.edges, *site.edges))),
        replicas=tuple(dict.fromkeys((*cluster.fleet.replicas, *site.replicas))),
        revoked=tuple(site.revoked),
        unchanged=version.digest() == filed.before,
        retraining=_retraining(registry, version, request.name),
        backups=site.backups_beyond(clean),
        exports=site.exports_beyond(clean, filed),
        destroyed=site.destroyed,
        records=filed.records,
        by=filed.by,
        class_names=filed.class_names,
        carried=carried_by(cluster, request),
        particulars=Particulars.of(filed, cluster.fleet.config.organisation),
    )


def carried_by(cluster: Cluster, request: Request) -> Carried | None:
    """Returns what a receipt holds so that a new site can keep the same samples out."""
    if not request.key:
        return None
    known = request.known_samples
    assert known is not None
    recognised = (sample for samples in known.recognised.values() for sample in samples)
    return Carried(
        key=keyed_id(request.key, ""),
        ids=request.keyed_names,
        samples=tuple(
            sorted({*request.samples, *recognised} - {RECORD_MOVED, *known.doubtful, *known.released})
        ),
        subjects=known.subjects,
        preprocessing=cluster.first_layout(SERVER).preprocessing.digest(),
    )


def still_needed(visits: Sequence[Visit], seen: set[str]) -> list[Visit]:
    """Returns the `visits` that hold the latest confirmation of some node which is not among `seen`."""
    needed: list[Visit] = []
    for visit in reversed(visits):
        if not seen >= visit.roll.present:
            needed.insert(0, visit)
            seen = seen | visit.roll.present
    return needed


def _informed_edges(question: ExactQuestion, confirmations: Sequence[VerifiedConfirmation]) -> set[str]:
    """Returns the edges that have given their account after they were told of all the request's samples."""
    return {
        edge
        for confirmation in confirmations
        for edge, account in confirmation.accounts.items()
        if is_informed(account, question)
    }


def _not_known_to_hold(
    cluster: Cluster, request: Request, question: ExactQuestion, confirmations: Sequence[VerifiedConfirmation]
) -> frozenset[str]:
    """Returns the edges that are away, have yet to confirm, and are not known to hold any of the records."""
    known = request.known_samples
    if not (question.forget.records and known and known.named):
        return frozenset()
    confirmed = _informed_edges(question, confirmations)
    return frozenset(
        cluster.away.keys() - {*confirmed, *question.revoked, *known.holders.values(), *known.recognised}
    )


def _sums_of(edges: frozenset[str], nodes: NodeAnswers) -> set[tuple[str, str]]:
    """Returns the rosters of these edges that only solved heads have read."""
    solved, trained = set[tuple[str, str]](), set[tuple[str, str]]()
    for _, entry in nodes.entries():
        (solved if isinstance(question_of(entry), Sum | Solve) else trained).update(reads_of(entry))
    return {(edge, roster) for edge, roster in solved - trained if edge in edges}


def visit(cluster: Cluster, requests: Sequence[Request], version: Version) -> list[ErasureProgress]:
    """Has the nodes sign what they serve, store and exclude, and returns where that leaves each request.

    Call it only once under a lease, since a node gives one answer to one question.
    """
    fleet, evidence, time = cluster.fleet, cluster.evidence, moment()
    roll = Participants(**cluster.roll, replicas=cluster.replicas)
    registry, first = fleet.registry(), len(evidence.opened)
    evidence.question = roll.digest()
    nodes = ask_nodes(evidence, roll, time)
    shared, progresses = evidence.testimonies[first:], []
    for request in requests:
        question, first = _question(cluster, registry, request, version), len(evidence.opened)
        confirmation = ask_edges(evidence, nodes, question)
        # Each request gets only its own answers, so that its receipt names no other request.
        own = tuple(envelope for envelope, _ in evidence.opened[first:])
        now = Visit(time=time, nonce=evidence.nonce, roll=roll, testimonies=(*shared, *own))
        earlier = still_needed(earlier_visits(fleet, request.name), roll.present)
        tpm, trust = fleet.config.require_tpm, fleet.keyring.trust
        confirmations = (*(verify_confirmation(past, question, tpm, trust) for past in earlier), confirmation)
        trusted = _not_known_to_hold(cluster, request, question, confirmations)
        free = free_rosters(question, confirmations) | _sums_of(trusted, nodes)
        clean = frozenset(clean_routes(confirmations, free))
        progresses.append(
            ErasureProgress(
                request, question, (*earlier, now), confirmations, clean, frozenset(free), trusted
            )
        )
    return progresses


def is_clean(version: Version, progresses: Sequence[ErasureProgress]) -> bool:
    """Whether the signed logs show that `version` never read the data of any of these requests."""
    return all(version.states <= each.clean for each in progresses)


def needs_no_repeat(known: Registered, progresses: Sequence[ErasureProgress]) -> bool:
    """Whether a version is clean and, if it was solved, so are the sums that its recipe names.

    A record may change no bit of a rounded head. The version is then clean by an earlier solve.
    """
    summed = set(known.solve.rosters.items()) if known.solve else set()
    return is_clean(known.version, progresses) and all(summed <= each.free for each in progresses)
