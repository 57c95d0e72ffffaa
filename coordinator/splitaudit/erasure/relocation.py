"""`erasure relocate`: the operator says where a request's records are, when an edge cannot tell."""

from collections import Counter
from collections.abc import Sequence

from splitaudit.cluster.session import Cluster
from splitaudit.requests.approvals import at_the_keyboard, await_approval, guards_deletion
from splitaudit.requests.exclusions import NO_KEY, spread_exclusions
from splitaudit.requests.forget_sets import not_found
from splitaudit.requests.late_readers import unmark_readers
from splitaudit.requests.request import Request
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.casework import Approval
from splitaudit_common.evidence.requests import Relocated, Relocating
from splitaudit_common.registry import transitions


def relocate_on(cluster: Cluster, name: str, ids: tuple[str, ...]) -> None:
    """Tells the edges that these ids now name the request's records.

    With no ids, or with one for each record, whatever else the edges had suspected is let go.
    """
    fleet = cluster.fleet
    if (filed := fleet.registry().named_request(name)).state == "cancelled":
        raise InputError(f"erasure request {name} is cancelled")
    if filed.casework.legal_hold:  # The edges would let go of files that the hold guards.
        raise InputError(f"{name} is on legal hold, which must be released first")
    request, no_others = Request.read(fleet, name), not ids or len(ids) >= filed.records > 0

    def ask_edges(trial: bool) -> list[Relocated]:
        key = request.known_samples.key if request.known_samples else NO_KEY
        order = Relocating(
            lease=cluster.leases.nonce, erasure=name, key=key, ids=ids, no_others=no_others, trial=trial
        )
        return cluster.tasks.each(lambda edge: cluster.relocate(edge, order), cluster.edges)

    answers = ask_edges(trial=True)
    _require_each_found_once(ids, answers)
    if ids and guards_deletion(fleet, name):
        await_approval(fleet, name, Approval(of="the deletion of its originals", asked_by=at_the_keyboard()))
    # The registry comes first, so that a crash cannot leave a model marked as free of what it has read.
    unmark_readers(cluster, name, {roster for answer in answers for roster in answer.rosters})
    _add_samples(cluster, request, {sample for answer in answers for sample in answer.samples}, no_others)
    ask_edges(trial=False)
    spread_exclusions(cluster)


def _require_each_found_once(ids: Sequence[str], answers: Sequence[Relocated]) -> None:
    holders = Counter(position for answer in answers for position in answer.found)
    if unknown := [each for position, each in enumerate(ids) if not holders[position]]:
        raise not_found(unknown, len(ids), "records")
    if shared := [repr(each) for position, each in enumerate(ids) if holders[position] > 1]:
        raise InputError(f"several edges have {listing(shared)}. Put the edge in front, as in edge-1:7.")


def _add_samples(cluster: Cluster, request: Request, confirmed: set[str], no_others: bool) -> None:
    """Adds the `confirmed` samples to the request, so that other edges exclude their copies."""
    if not (known := request.known_samples) or request.filed.contents is None:
        return
    released = set(known.doubtful) - confirmed if no_others else set()
    samples = known.replacing(
        others=sorted({*known.others, *confirmed}),
        doubtful=sorted(set(known.doubtful) - confirmed - released),
        released=sorted({*known.released, *released} - confirmed),
    )
    Request(request.name, request.filed, request.id_list, samples).write(cluster.fleet)
    grown = not confirmed.issubset(known.samples)
    cluster.fleet.change(
        transitions.NoteRelocation(name=request.name, contents=len(samples.every), grown=grown)
    )
