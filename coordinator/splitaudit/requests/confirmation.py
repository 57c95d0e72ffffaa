"""One visit to the nodes at hand, which answers for all the requests that are being served."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitaudit.cluster.attesting import attested_log, has_moved_on
from splitaudit.cluster.session import Cluster
from splitaudit.judging.questions import Carried, ExactQuestion, Participants
from splitaudit.judging.results import PendingStep
from splitaudit.judging.rules.v2.clean_states import VerifiedConfirmation, ask_edges, ask_nodes, clean_routes
from splitaudit.judging.rules.v2.receipt import AGAIN, judge_exact
from splitaudit.reports.checking import verify_confirmation
from splitaudit.reports.record import RECEIPT_FORMAT, ExactReceipt, ExactStatement, Visit
from splitaudit.reports.writing import issued, moment, signed
from splitaudit.requests.closing import opened_by_now
from splitaudit.requests.folder import Request, RequestFolder
from splitaudit_common.config import SERVER
from splitaudit_common.errors import IntegrityError, listing
from splitaudit_common.evidence.requests import RECORD_MOVED, digest_of_contents, keyed_id
from splitaudit_common.evidence.version import Registry, Retraining, Version


@dataclass(frozen=True)
class ErasureProgress:
    """Where one request stands, by this visit and by those earlier ones that saw edges which are now away."""

    request: Request
    question: ExactQuestion
    visits: tuple[Visit, ...]
    confirmations: tuple[VerifiedConfirmation, ...]
    clean: frozenset[str]  # states

    def _has_changed(self, cluster: Cluster, node: str) -> bool:
        """Since its last word. It may have followed the primary where no coordinator could see it."""
        then = next(
            e for each in reversed(self.confirmations) if node in (e := each.nodes.attestation.everyone)
        )
        if has_moved_on(cluster.fleet, node, then[node].measurement.log_head):
            return True
        before, now = (
            then[SERVER].measurement,
            self.confirmations[-1].nodes.attestation.nodes[SERVER].measurement,
        )
        try:
            since = attested_log(cluster.fleet.server, now, (before.log_length, before.log_head))
        except IntegrityError:
            return True
        known = cluster.fleet.registry().versions
        served = {name for entry in since if entry.event == "activate" for name in entry.versions}
        return any(name not in known or not known[name].version.states <= self.clean for name in served)

    def left(self, cluster: Cluster) -> tuple[PendingStep, ...]:
        result = judge_exact(self.question, self.confirmations)
        absent = [node for node in result.confirmed if node not in (*cluster.nodes, *cluster.replicas)]
        # Stops a confirmation from outliving an import, or a restore, that came after it.
        if changed := [node for node in absent if self._has_changed(cluster, node)]:
            what = f"{listing(changed)} has changed since it confirmed, or may have"
            return (PendingStep(step="away", what=what, fix=f"when it is back: {AGAIN}"), *result.left)
        return result.left

    def receipt(self, cluster: Cluster) -> bytes:
        receipt = ExactReceipt(**issued(cluster, RECEIPT_FORMAT), question=self.question, visits=self.visits)
        return signed(cluster, ExactStatement.about(receipt)).to_json()


def _retraining(registry: Registry, version: Version, name: str) -> Retraining | None:
    made = (registry.versions.get(each) for each in registry.lineage(version.digest()))
    return next((each.retraining for each in made if each and name in each.retrained_for), None)


def _question(cluster: Cluster, registry: Registry, request: Request, version: Version) -> ExactQuestion:
    filed = request.filed
    clean = {name for name, each in registry.versions.items() if request.name in each.without}
    return ExactQuestion(
        name=request.name,
        forget=filed.forget,
        opened=opened_by_now(filed),
        ids=request.keyed_ids,
        key=keyed_id(request.key, "") if request.listed else "",
        contents=digest_of_contents(request.samples),
        delete_originals=filed.delete_originals,
        version=version,
        edges=tuple(dict.fromkeys((*cluster.fleet.edges(), *filed.edges, *registry.edges))),
        replicas=tuple(dict.fromkeys((*cluster.fleet.replicas, *registry.replicas))),
        revoked=tuple(registry.revoked),
        unchanged=version.digest() == filed.before,
        retraining=_retraining(registry, version, request.name),
        backups=registry.backups_beyond(clean),
        exports=registry.exports_beyond(clean),
        destroyed=registry.destroyed,
        records=filed.records,
        class_names=filed.class_names,
        carried=carried_by(cluster, request),
    )


def carried_by(cluster: Cluster, request: Request) -> Carried | None:
    if not request.key:
        return None
    unsure = {
        RECORD_MOVED,
        *((*request.contents.doubtful, *request.contents.released) if request.contents else ()),
    }
    return Carried(
        key=keyed_id(request.key, ""),
        ids=request.keyed_names,
        samples=tuple(each for each in request.samples if each not in unsure),
        preprocessing=cluster.first_layout(SERVER).preprocessing.digest(),
    )


def still_needed(visits: Sequence[Visit], seen: set[str]) -> list[Visit]:
    """Those that hold the last word of some edge."""
    needed: list[Visit] = []
    for visit in reversed(visits):
        if not seen >= visit.roll.present:
            needed.insert(0, visit)
            seen = seen | visit.roll.present
    return needed


def visit(cluster: Cluster, requests: Sequence[Request], version: Version) -> list[ErasureProgress]:
    """Once for each lease, since a node gives one answer to one question."""
    fleet, evidence, roll, time = (
        cluster.fleet,
        cluster.evidence,
        Participants(**cluster.roll, replicas=cluster.replicas),
        moment(),
    )
    registry, first = fleet.registry(), len(evidence.opened)
    evidence.question = roll.digest()
    nodes = ask_nodes(evidence, roll, time)
    shared, found = evidence.testimonies[first:], []
    for request in requests:
        question, first = _question(cluster, registry, request, version), len(evidence.opened)
        confirmation = ask_edges(evidence, nodes, question)
        own = tuple(each for each, _ in evidence.opened[first:])  # so that a receipt names no other request
        now = Visit(time=time, nonce=evidence.nonce, roll=roll, testimonies=(*shared, *own))
        earlier = still_needed(RequestFolder(fleet, request.name).visits(), roll.present)
        confirmations = (
            *(
                verify_confirmation(each, question, fleet.config.require_tpm, fleet.keyring.trust)
                for each in earlier
            ),
            confirmation,
        )
        found.append(
            ErasureProgress(
                request,
                question,
                (*earlier, now),
                confirmations,
                frozenset(clean_routes(question, confirmations)),
            )
        )
    return found


def is_clean(version: Version, progresses: Sequence[ErasureProgress]) -> bool:
    return all(version.states <= each.clean for each in progresses)
