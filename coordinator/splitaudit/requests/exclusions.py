"""Keeps every edge's exclusion list up with the requests. Any work on the nodes begins with this."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone

from splitaudit.cluster.session import Cluster
from splitaudit.requests.late_readers import unmark_readers
from splitaudit.requests.request import WHOLE_LIST, Request
from splitaudit.store.requests import RequestSamples, new_request_samples
from splitaudit_common.errors import listing
from splitaudit_common.evidence.description import Capabilities, ExclusionStatus
from splitaudit_common.evidence.requests import RECORD_MOVED, Excluding, Located, Locating, Matched, Wiping
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.registry import transitions
from splitaudit_common.registry.tables import Registry, RequestSummary
from splitaudit_common.searches import kinds_in, takes_all

logger = logging.getLogger("splitaudit.notes")
NO_KEY = "0" * 64  # A class is known by its label, so its request needs no key.


def seconds_since(opened: str) -> float:
    """Returns how long a request has certainly waited. Its time was rounded down to a whole second."""
    return max(0, (datetime.now(timezone.utc) - datetime.fromisoformat(opened)).total_seconds() - 1)


def _with_answer(contents: RequestSamples, edge: str, found: Located) -> RequestSamples:
    named, holders, ambiguous = dict(contents.named), dict(contents.holders), dict(contents.ambiguous)
    for position, samples in found.named.items():
        holders.setdefault(position, edge)
        if position in contents.searches:
            named[position] = tuple(sorted({*named.get(position, ()), *samples}))
        elif set(named.setdefault(position, samples)) != set(samples):
            ambiguous[position] = edge
    return contents.replacing(
        named=named,
        holders=holders,
        ambiguous=ambiguous,
        others=sorted({*contents.others, *found.others}),
        doubtful=sorted({*contents.doubtful, *found.doubtful} - {*found.others, *found.released}),
        released=sorted({*contents.released, *found.released} - set(found.others)),
        unplaced=contents.unplaced | ({edge: found.unplaced} if found.unplaced else {}),
        subjects=sorted({*contents.subjects, *found.subjects}),
        signatures=sorted({*contents.signatures, *found.signatures}),
    )


def locate_on(
    cluster: Cluster, request: Request, edges: Sequence[str], waited: float = 0
) -> dict[str, Located]:
    """Asks these edges which samples the request names. `waited` is as in Locating."""
    assert request.known_samples is not None
    ids = request.id_list.ids if request.id_list else ()
    asked = Locating(
        lease=cluster.leases.nonce,
        erasure=request.name,
        forget=request.filed.forget,
        key=request.known_samples.key,
        ids=ids,
        waited=waited,
        by_likeness="match" not in kinds_in(ids),
    )
    return dict(zip(edges, cluster.tasks.each(lambda edge: cluster.locate(edge, asked), edges), strict=True))


def located(cluster: Cluster, request: Request, answers: Mapping[str, Located]) -> Request:
    """Returns the request with the samples that these edges have found."""
    contents, listed = request.known_samples, request.id_list
    assert contents is not None
    searches = [position for position, name in enumerate(listed.ids if listed else ()) if takes_all(name)]
    contents = contents.replacing(searches=searches)
    for edge, found in answers.items():
        contents = _with_answer(contents, edge, found)
        if listed and listed.heading and listed.heading in cluster.review()[edge].columns:
            contents = contents.replacing(ambiguous=contents.ambiguous | {WHOLE_LIST: edge})
    listed = listed and listed.replacing(found=sorted({*listed.found, *contents.named}))
    filed = request.filed.replacing(
        contents=len(contents.every),
        # An id that no edge has shown yet is taken for one more record.
        records=contents.records + len(listed.unknown if listed else ()),
        unasked=[edge for edge in request.filed.unasked if edge not in answers],
    )
    return Request(request.name, filed, listed, contents)


def exclude(
    cluster: Cluster,
    request: Request,
    edges: Sequence[str],
    trial: bool = False,
    **more: object,
) -> dict[str, Matched]:
    """Puts the request on these edges' exclusion lists. A `trial` lasts only as long as the command.

    `more` are further fields of Excluding.
    """
    filed, known = request.filed, request.known_samples or RequestSamples(format=1, key=NO_KEY)
    order = Excluding(
        erasure=request.name,
        forget=filed.forget,
        key=known.key,
        contents=request.samples,
        doubtful=known.doubtful,
        released=known.released,
        subjects=known.subjects,
        subjects_lifted=bool(filed.lifted),
        signatures=known.signatures,
        ids=request.id_list.salted if request.id_list else (),
        lift=filed.state == "cancelled",
        closed=filed.state == "closed",
        trial=cluster.leases.nonce if trial else "",
    ).replacing(**more)

    def tell(edge: str) -> Matched:
        own = order.replacing(
            unplaced=known.unplaced.get(edge, ()) if request.id_list else (),
            # On an edge that joined later, the same id would name somebody else's record.
            keyed_ids=request.keyed_names if filed.state == "closed" and edge in filed.edges else (),
            again=edge in filed.told,
        )
        return cluster.exclude_content(edge, own)

    matched = dict(zip(edges, cluster.tasks.each(tell, edges), strict=True))
    recognised = known.recognised | {
        edge: found.found for edge, found in matched.items() if found.found or edge in known.recognised
    }
    if not trial and filed.state == "open" and recognised != known.recognised:
        # A receipt carries these, so that a new site keeps them out too.
        cluster.fleet.database.requests.keep(request.name, None, known.replacing(recognised=recognised))
    return matched


def why_undeletable(matched: Mapping[str, Matched]) -> str | None:
    for edge, found in matched.items():
        if found.held_by:
            return f"some of the files on {edge} are under the legal hold of {listing(found.held_by)}"
        if found.sharded and found.files:
            return f"{edge} trains on a shard, and deleting a file would deal the others out anew"
        if found.protected:
            return (
                f"{edge} may not delete {listing(found.protected, 3)}, since it cannot write to their folder"
            )
    return None


def is_behind(request: ErasureRequest | RequestSummary, status: ExclusionStatus | None) -> bool:
    """Whether an edge whose exclusion list has this `status` must be told of the request."""
    # Only a cancellation takes data off a list. A registry from an old backup must not.
    if request.state == "cancelled":
        return status is not None
    if status is None:
        return True
    stale = request.contents is not None and status.contents != request.contents
    if request.lifted and status.bars_subjects:
        return True
    return stale or (request.state == "closed" and not status.purged)


def _note(cluster: Cluster, request: Request, edges: Sequence[str], grown: bool) -> None:
    """Records that these edges are about to be told, so that none of them can be left out of the receipt."""
    filed, fleet = request.filed, cluster.fleet
    fleet.change(
        transitions.NoteSamples(
            name=request.name,
            contents=filed.contents,
            records=filed.records,
            unasked=filed.unasked,
            edges=tuple(edges),
            grown=grown,
        )
    )
    if grown:
        fleet.database.requests.set_stage(request.name, "filed")


def _with_record_moved(request: Request) -> Request:
    contents = request.known_samples or new_request_samples()
    contents = contents.replacing(others=sorted({*contents.others, RECORD_MOVED}))
    return replace(
        request, filed=request.filed.replacing(contents=len(contents.every)), known_samples=contents
    )


def _edges_with_news(cluster: Cluster, name: str) -> list[str]:
    return [edge for edge, report in cluster.review().items() if name in report.unreported]


def _edges_to_ask(cluster: Cluster, name: str, filed: ErasureRequest) -> list[str]:
    """Returns the edges at hand that must say which of their samples an open request names."""
    if filed.state != "open" or filed.forget.classes:
        return []
    if _is_of_format_1(filed):
        owing = (filed.forget.edge,) if filed.forget.edge else filed.edges
    elif filed.by == "subject":  # Every edge is asked each time, since more of theirs may have come.
        owing = cluster.edges
    else:  # So is an edge whose data is to go.
        owing = (*filed.unasked, filed.forget.edge)
    return [edge for edge in cluster.edges if edge in (*owing, *_edges_with_news(cluster, name))]


def _has_moved(cluster: Cluster, name: str) -> bool:
    return any(name in report.moved for report in cluster.review().values())


def refreshed(cluster: Cluster, request: Request) -> Request:
    """Returns an open request with what the edges now know of its samples. This stores nothing."""
    filed, asking = request.filed, _edges_to_ask(cluster, request.name, request.filed)
    if _is_of_format_1(filed):
        unasked = (filed.forget.edge,) if filed.forget.edge else filed.edges
        request = replace(
            request, filed=filed.replacing(unasked=unasked), known_samples=new_request_samples()
        )
    if request.known_samples and (asking or _is_of_format_1(filed)):
        # An edge that was away may have scanned its rows within the very second of the opening.
        waited = seconds_since(filed.opened) + (1 if set(asking) & set(filed.unasked) else 0)
        request = located(cluster, request, locate_on(cluster, request, asking, waited))
    return _with_record_moved(request) if _has_moved(cluster, request.name) else request


def _is_of_format_1(filed: ErasureRequest) -> bool:
    """Whether it is an open request of format 1, whose records have yet to be looked up by their content."""
    return filed.state == "open" and filed.contents is None and not filed.forget.classes


def _spread_open(cluster: Cluster, name: str, statuses: Mapping[str, ExclusionStatus | None]) -> None:
    """Learns what the edges now know of an open request, and tells each what it does not yet know."""
    fleet, filed = cluster.fleet, cluster.fleet.database.registry.erasures[name]
    has_news = _is_of_format_1(filed) or _edges_to_ask(cluster, name, filed) or _has_moved(cluster, name)
    if not (has_news or any(is_behind(filed, status) for status in statuses.values())):
        return
    is_news_to_all, request = (
        bool(_edges_with_news(cluster, name)),
        refreshed(cluster, Request.read(fleet, name)),
    )
    request.write(fleet)
    behind = [edge for edge, status in statuses.items() if is_news_to_all or is_behind(request.filed, status)]
    told_before = [edge for edge in behind if statuses[edge] and edge != filed.forget.edge]
    trials = exclude(cluster, request, told_before, trial=True)
    _note(cluster, request, behind, grown=any(matched.new_copies for matched in trials.values()))
    exclude(cluster, request, behind)
    fleet.change(transitions.NoteTold(name=name, edges=tuple(behind)))


def _spread_closed(cluster: Cluster, name: str) -> None:
    """Tells every edge of the samples that some have found for a closed request, since it was closed."""
    request = Request.read(cluster.fleet, name)
    if (samples := request.known_samples) is None:
        return
    known = set(samples.samples)
    for edge, found in locate_on(cluster, request, _edges_with_news(cluster, name)).items():
        samples = _with_answer(samples, edge, found)
    (request := replace(request, known_samples=samples)).write(cluster.fleet)
    grown = not known.issuperset(samples.samples)
    cluster.fleet.change(transitions.NoteRelocation(name=name, contents=len(samples.every), grown=grown))
    exclude(cluster, request, cluster.edges)
    cluster.reports.clear()


def _take_in_news(cluster: Cluster, offered: Mapping[str, Capabilities]) -> bool:
    """Acts on what the edges have learnt of closed requests. Returns whether their lists have changed."""
    closed = [
        status for edge in cluster.edges for status in offered[edge].exclusions.values() if status.closed
    ]
    may_have_news = any(status.bars_subjects or status.has_news for status in closed)
    if not (may_have_news or (closed and cluster.fleet.registry().site.calibrated_exports)):
        return False
    summaries = cluster.fleet.registry().summaries
    is_closed = {name for name, summary in summaries.items() if summary.state == "closed"}.__contains__
    reports = cluster.review()
    for name in (
        news := sorted(filter(is_closed, {name for report in reports.values() for name in report.unreported}))
    ):
        _spread_closed(cluster, name)
    for edge, report in cluster.review().items():
        for name in filter(is_closed, report.late_rosters):
            unmark_readers(cluster, name, report.late_rosters[name])
        for name in filter(is_closed, report.gains):
            if cluster.fleet.database.registry.erasures[name].gains.get(edge) != report.gains[name]:
                cluster.fleet.change(transitions.NoteGains(name=name, gains={edge: report.gains[name]}))
        if not report.knows_subjects and any(
            status.bars_subjects for status in offered[edge].exclusions.values()
        ):
            logger.warning(
                f"{edge} cannot tell whose its records are, and so may train on people who are barred."
            )
    return bool(news)


def _wipe_missed(cluster: Cluster, edge: str, names: Sequence[str], registry: Registry) -> None:
    """Purges an edge that is new, or was restored from a copy that is older than these closed requests."""
    node, serving = cluster.fleet.nodes[edge], cluster.attestation.serving(edge)
    if any(map(registry.is_retired, serving)):
        node.activate([], serving, "its version was retired")
    keep = tuple(sorted(registry.states))
    node.wipe(Wiping(lease=cluster.leases.nonce, erasures=tuple(names), keep=keep, keep_rosters=True))
    cluster.states.on[edge] = set(node.describe().stored)


def tell_of_closing(cluster: Cluster, name: str, edges: Sequence[str]) -> None:
    """Tells edges that have purged a request's data that it is closed. This needs none of its samples."""
    forget = cluster.fleet.database.registry.erasures[name].forget
    order = Excluding(erasure=name, forget=forget, key=NO_KEY, only_close=True)
    cluster.tasks.each(lambda edge: cluster.exclude_content(edge, order), edges)


def spread_exclusions(cluster: Cluster) -> None:
    """Brings the exclusion list of every edge at hand up to date with the registry."""
    if not cluster.fleet.registry().summaries:
        return
    if _take_in_news(cluster, offered := cluster.capabilities()):
        offered = cluster.capabilities()
    registry = cluster.fleet.registry()
    summaries = registry.summaries
    missed: dict[str, list[str]] = {}
    for name, summary in summaries.items():
        statuses = {edge: offered[edge].exclusions.get(name) for edge in cluster.edges}
        if summary.state == "open":
            _spread_open(cluster, name, statuses)
            continue
        if behind := [edge for edge, status in statuses.items() if is_behind(summary, status)]:
            exclude(cluster, Request.read(cluster.fleet, name), behind)
        if summary.state == "closed":
            for edge in behind:
                missed.setdefault(edge, []).append(name)
            unaware = [edge for edge, status in statuses.items() if status and not status.closed]
            if unaware := [edge for edge in unaware if edge not in behind]:
                tell_of_closing(cluster, name, unaware)
    cluster.tasks.each(lambda edge: _wipe_missed(cluster, edge, missed[edge], registry), list(missed))
