"""Keeps every edge's exclusion list up with the requests. Any work on the nodes begins with this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from splitaudit.cluster.session import Cluster
from splitaudit.requests.folder import Request, RequestSamples, amended, new_request_samples
from splitaudit_common.errors import listing
from splitaudit_common.evidence.description import Capabilities, ExclusionStatus
from splitaudit_common.evidence.requests import RECORD_MOVED, Excluding, Locating, Matched, Wiping
from splitaudit_common.evidence.version import ErasureRequest, Registry

NO_KEY = "0" * 64  # a class is known by its label


def seconds_since(opened: str) -> float:
    """Returns how long a request has certainly waited. Its time was rounded down to a whole second."""
    return max(0, (datetime.now(timezone.utc) - datetime.fromisoformat(opened)).total_seconds() - 1)


def located(cluster: Cluster, request: Request, edges: Sequence[str], waited: float = 0) -> Request:
    """Returns the request with the samples that it names on these edges. `waited` is as in Locating."""
    contents, listed = request.contents, request.listed
    assert contents is not None
    asked = Locating(
        lease=cluster.leases.nonce,
        erasure=request.name,
        forget=request.filed.forget,
        key=contents.key,
        ids=listed.ids if listed else (),
        waited=waited,
    )
    named, holders, ambiguous = dict(contents.named), dict(contents.holders), dict(contents.ambiguous)
    others, doubtful, unplaced = set(contents.others), set(contents.doubtful), dict(contents.unplaced)
    for edge, found in zip(edges, cluster.tasks.each(lambda e: cluster.locate(e, asked), edges), strict=True):
        others.update(found.others)
        doubtful.update(found.doubtful)
        unplaced |= {edge: found.unplaced} if found.unplaced else {}
        for position, samples in found.named.items():
            holders.setdefault(position, edge)
            if set(named.setdefault(position, samples)) != set(samples):
                ambiguous[position] = edge
    changes = {"named": named, "holders": holders, "ambiguous": ambiguous, "others": tuple(sorted(others))}
    contents = RequestSamples(
        **dict(contents) | changes | {"doubtful": sorted(doubtful), "unplaced": unplaced}
    )
    unasked = tuple(edge for edge in request.filed.unasked if edge not in edges)
    listed = listed.model_copy(update={"found": tuple(sorted({*listed.found, *named}))}) if listed else None
    # An id that no edge has shown yet is taken for one more record.
    counts = {
        "contents": len(contents.every),
        "records": contents.records + len(listed.unknown if listed else ()),
    }
    return Request(
        request.name,
        request.filed.model_copy(update=counts | {"unasked": unasked}),
        listed,
        contents,
    )


def exclude(
    cluster: Cluster,
    request: Request,
    edges: Sequence[str],
    trial: bool = False,
    delete_originals: bool = False,
) -> dict[str, Matched]:
    """A `trial` changes nothing, and lasts as long as the command."""

    def tell(edge: str) -> Matched:
        order = Excluding(
            erasure=request.name,
            forget=request.filed.forget,
            key=request.contents.key if request.contents else NO_KEY,
            contents=request.samples,
            doubtful=request.contents.doubtful if request.contents else (),
            released=request.contents.released if request.contents else (),
            unplaced=request.contents.unplaced.get(edge, ()) if request.contents and request.listed else (),
            ids=request.listed.salted if request.listed else (),
            # On an edge that joined later, the same id would name somebody else's record.
            keyed_ids=request.keyed_names
            if request.filed.state == "closed" and edge in request.filed.edges
            else (),
            delete_originals=delete_originals,
            lift=request.filed.state == "cancelled",
            closed=request.filed.state == "closed",
            again=edge in request.filed.told,
            trial=cluster.leases.nonce if trial else "",
        )
        return cluster.exclude_content(edge, order)

    return dict(zip(edges, cluster.tasks.each(tell, edges), strict=True))


def why_undeletable(matched: Mapping[str, Matched]) -> str | None:
    for edge, found in matched.items():
        if found.sharded and found.files:
            return f"{edge} trains on a shard, and deleting a file would deal the others out anew"
        if found.protected:
            return (
                f"{edge} may not delete {listing(found.protected, 3)}, since it cannot write to their folder"
            )
    return None


def is_behind(request: ErasureRequest, obeyed: ExclusionStatus | None) -> bool:
    """Only a cancellation takes data off a list: a registry from an old backup must not."""
    if request.state == "cancelled" or obeyed is None:
        return (request.state == "cancelled") != (obeyed is None)
    stale = request.contents is not None and obeyed.contents != request.contents
    return stale or (request.state == "closed" and not obeyed.purged)


def _note(cluster: Cluster, request: Request, edges: Sequence[str], grown: bool) -> None:
    """Before the edges are told, so that none can be left out of the receipt."""

    def noting(registry: Registry) -> dict[str, Any]:
        known = registry.erasures[request.name]
        changes: dict[str, object] = {
            name: getattr(request.filed, name) for name in ("contents", "records", "unasked")
        }
        if not known.version:
            changes["edges"] = tuple(dict.fromkeys((*known.edges, *edges)))
        if not grown:
            return amended(registry, {request.name: changes})
        # Whatever was made for the request so far may have been trained on the copies that have turned up.
        versions = {
            key: each.model_copy(update={"without": tuple(n for n in each.without if n != request.name)})
            for key, each in registry.versions.items()
        }
        return amended(registry, {request.name: changes | {"accepted": "", "version": ""}}) | {
            "versions": versions
        }

    cluster.fleet.change_registry(noting)


def _with_record_moved(request: Request) -> Request:
    contents = request.contents or new_request_samples()
    contents = RequestSamples(**dict(contents) | {"others": tuple(sorted({*contents.others, RECORD_MOVED}))})
    filed = ErasureRequest(**dict(request.filed) | {"contents": len(contents.every)})
    return replace(request, filed=filed, contents=contents)


def _bring_up(
    cluster: Cluster, name: str, filed: ErasureRequest, offered: dict[str, Capabilities]
) -> list[str]:
    """Returns the edges that were behind."""
    is_open, obeyed = (
        filed.state == "open",
        {edge: offered[edge].exclusions.get(name) for edge in cluster.edges},
    )
    # A request that was opened by id alone goes by content from now on.
    upgrade = is_open and filed.contents is None and not filed.forget.classes
    # An edge whose data is to go is asked each time, since more may have come.
    asking = [edge for edge in cluster.edges if is_open and edge in (*filed.unasked, filed.forget.edge)]
    asking = asking if filed.contents is not None else []
    moved = is_open and any(name in report.moved for report in cluster.review().values())
    if not (upgrade or asking or moved or any(is_behind(filed, obeyed[e]) for e in cluster.edges)):
        return []
    request = Request(name, filed) if filed.state == "cancelled" else Request.read(cluster.fleet, name, filed)
    if upgrade:
        unasked = (filed.forget.edge,) if filed.forget.edge else filed.edges
        request = replace(
            request, filed=filed.model_copy(update={"unasked": unasked}), contents=new_request_samples()
        )
        asking = [edge for edge in cluster.edges if edge in unasked]
    if request.contents and (upgrade or asking):
        (request := located(cluster, request, asking, seconds_since(filed.opened))).write(cluster.fleet)
    if moved:
        (request := _with_record_moved(request)).write(cluster.fleet)
    behind = [edge for edge in cluster.edges if is_behind(request.filed, obeyed[edge])]
    if is_open:
        told = [edge for edge in behind if obeyed[edge] and edge != filed.forget.edge]
        grown = any(each.new_copies for each in exclude(cluster, request, told, trial=True).values())
        _note(cluster, request, behind, grown)
    exclude(cluster, request, behind)
    if is_open:
        told = list(dict.fromkeys((*filed.told, *behind)))
        cluster.fleet.change_registry(lambda registry: amended(registry, {name: {"told": tuple(told)}}))
    return behind


def _wipe_missed(cluster: Cluster, edge: str, names: Sequence[str], registry: Registry) -> None:
    """The edge is new, or was restored from a copy that is older than these closed requests."""
    node, serving = cluster.fleet.nodes[edge], cluster.attestation.serving(edge)
    if any((known := registry.versions.get(each.digest())) and known.retired for each in serving):
        node.activate([], serving, "its version was retired")
    keep = tuple(sorted(registry.states))
    node.wipe(Wiping(lease=cluster.leases.nonce, erasures=tuple(names), keep=keep, keep_rosters=True))
    cluster.states.on[edge] = set(node.describe().stored)


def tell_of_closing(cluster: Cluster, name: str, filed: ErasureRequest, edges: Sequence[str]) -> None:
    """An edge that has purged a request's data needs only this, so the request's folder is not read."""
    order = Excluding(erasure=name, forget=filed.forget, key=NO_KEY, only_close=True)
    cluster.tasks.each(lambda edge: cluster.exclude_content(edge, order), edges)


def spread_exclusions(cluster: Cluster, registry: Registry) -> None:
    offered = cluster.capabilities() if registry.erasures else {}
    missed: dict[str, list[str]] = {}
    for name, request in registry.erasures.items():
        behind = _bring_up(cluster, name, request, offered)
        if request.state == "closed":
            for edge in behind:
                missed.setdefault(edge, []).append(name)
            up_to_date = (edge for edge in cluster.edges if edge not in behind)
            tell_of_closing(
                cluster, name, request, [e for e in up_to_date if not offered[e].exclusions[name].closed]
            )
    cluster.tasks.each(lambda edge: _wipe_missed(cluster, edge, missed[edge], registry), list(missed))
