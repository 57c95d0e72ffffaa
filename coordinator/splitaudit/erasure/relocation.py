"""`erasure relocate`: the operator says where a request's records are, when an edge cannot tell."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from splitaudit.cluster.session import Cluster
from splitaudit.requests import transitions
from splitaudit.requests.exclusions import NO_KEY, spread_exclusions
from splitaudit.requests.folder import Request
from splitaudit.requests.forget_sets import not_found
from splitaudit.requests.ledger import reconcile
from splitaudit.requests.transitions import named_request
from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.requests import Relocated, Relocating
from splitaudit_common.evidence.version import Registry

logger = logging.getLogger("splitaudit.notes")


def relocate_on(cluster: Cluster, name: str, ids: tuple[str, ...]) -> None:
    """With no ids, or with one for each record, whatever else the edges had suspected is let go."""
    fleet = cluster.fleet
    if (filed := named_request(fleet.registry(), name)).state == "cancelled":
        raise InputError(f"erasure request {name} is cancelled")
    request, no_others = Request.read(fleet, name, filed), not ids or len(ids) >= filed.records > 0

    def ask_edges(trial: bool) -> list[Relocated]:
        key = request.contents.key if request.contents else NO_KEY
        order = Relocating(
            lease=cluster.leases.nonce, erasure=name, key=key, ids=ids, no_others=no_others, trial=trial
        )
        return cluster.tasks.each(lambda edge: cluster.relocate(edge, order), cluster.edges)

    answers = ask_edges(trial=True)
    _require_each_found_once(ids, answers)
    # The registry comes first, so that a crash cannot leave a model marked as free of what it has read.
    _unmark_readers(cluster, name, {roster for answer in answers for roster in answer.rosters})
    _add_samples(cluster, request, {sample for answer in answers for sample in answer.samples}, no_others)
    ask_edges(trial=False)
    spread_exclusions(cluster, reconcile(fleet))


def _require_each_found_once(ids: Sequence[str], answers: Sequence[Relocated]) -> None:
    holders = Counter(position for answer in answers for position in answer.found)
    if unknown := [repr(each) for position, each in enumerate(ids) if not holders[position]]:
        raise not_found(unknown, len(ids), "records")
    if shared := [repr(each) for position, each in enumerate(ids) if holders[position] > 1]:
        raise InputError(f"several edges have {listing(shared)}. Put the edge in front, as in edge-1:7.")


def _unmark_readers(cluster: Cluster, name: str, rosters: Collection[str]) -> None:
    """Versions that were trained on the records in their present form are not free of the request's data."""

    def readers(registry: Registry) -> list[str]:
        recipes = {key: each.recipe for key, each in registry.versions.items() if each.recipe}
        steps = {key for key, recipe in recipes.items() if any(r in rosters for r in recipe.rosters.values())}
        return [key for key in registry.versions if steps.intersection(registry.lineage(key))]

    cluster.fleet.change_registry(lambda registry: transitions.unmark(registry, name, readers(registry)))
    registry = cluster.fleet.registry()
    kept = [short(key) for key in readers(registry) if not registry.versions[key].retired]
    if kept and registry.erasures[name].state == "closed":
        logger.warning(
            f"Version {listing(kept)} was trained on these records after {name} was closed. "
            "Erase them again, under a new name."
        )


def _add_samples(cluster: Cluster, request: Request, confirmed: set[str], no_others: bool) -> None:
    """Other edges may have copies of them, and learn of those from the request's folder."""
    if not (known := request.contents) or request.filed.contents is None:
        return
    released = set(known.doubtful) - confirmed if no_others else set()
    samples = known.replacing(
        others=sorted({*known.others, *confirmed}),
        doubtful=sorted(set(known.doubtful) - confirmed - released),
        released=sorted({*known.released, *released} - confirmed),
    )
    Request(request.name, request.filed, request.listed, samples).write(cluster.fleet)
    count = {request.name: {"contents": len(samples.every)}}
    cluster.fleet.change_registry(lambda registry: transitions.annotate(registry, count))
