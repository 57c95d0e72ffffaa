"""`erasure relocate`: the operator says where a request's records are, when an edge cannot tell."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from splitaudit.cluster.session import Cluster
from splitaudit.requests.exclusions import NO_KEY, spread_exclusions
from splitaudit.requests.forget_sets import not_found
from splitaudit.requests.request import Request
from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.requests import Relocated, Relocating
from splitaudit_common.registry import transitions

logger = logging.getLogger("splitaudit.notes")


def relocate_on(cluster: Cluster, name: str, ids: tuple[str, ...]) -> None:
    """Tells the edges that these ids now name the request's records.

    With no ids, or with one for each record, whatever else the edges had suspected is let go.
    """
    fleet = cluster.fleet
    if (filed := fleet.registry().named_request(name)).state == "cancelled":
        raise InputError(f"erasure request {name} is cancelled")
    request, no_others = Request.read(fleet, name), not ids or len(ids) >= filed.records > 0

    def ask_edges(trial: bool) -> list[Relocated]:
        key = request.known_samples.key if request.known_samples else NO_KEY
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
    spread_exclusions(cluster)


def _require_each_found_once(ids: Sequence[str], answers: Sequence[Relocated]) -> None:
    holders = Counter(position for answer in answers for position in answer.found)
    if unknown := [each for position, each in enumerate(ids) if not holders[position]]:
        raise not_found(unknown, len(ids), "records")
    if shared := [repr(each) for position, each in enumerate(ids) if holders[position] > 1]:
        raise InputError(f"several edges have {listing(shared)}. Put the edge in front, as in edge-1:7.")


def _unmark_readers(cluster: Cluster, name: str, rosters: Collection[str]) -> None:
    """Versions that were trained on the records in their present form are not free of the request's data."""
    registry = cluster.fleet.registry()
    recipes = {key: known.recipe for key, known in registry.versions.items() if known.recipe}
    steps = {key for key, recipe in recipes.items() if not set(recipe.rosters.values()).isdisjoint(rosters)}
    readers = tuple(
        key for key in registry.kept_or_marked_versions if steps.intersection(registry.lineage(key))
    )
    cluster.fleet.change(transitions.Unmark(request=name, versions=readers))
    kept = [short(key) for key in readers if not registry.versions[key].retired]
    if kept and registry.erasures[name].state == "closed":
        logger.warning(
            f"Version {listing(kept)} was trained on these records after {name} was closed. "
            "Erase them again, under a new name."
        )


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
    cluster.fleet.change(transitions.NoteRelocation(name=request.name, contents=len(samples.every)))
