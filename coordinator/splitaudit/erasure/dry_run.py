"""`--dry-run`: what an erasure would match, train and delete, with no request filed."""

from collections.abc import Sequence
from dataclasses import replace

from splitaudit.cluster.session import Cluster
from splitaudit.erasure.deletion import versions_to_retire
from splitaudit.erasure.filing import cannot_be_filed
from splitaudit.erasure.options import ErasureOptions
from splitaudit.erasure.retraining import EdgeNeededError, plan_retrain
from splitaudit.reports.outcomes import Erased
from splitaudit.requests.confirmation import visit
from splitaudit.requests.drafting import drafted, exists_already
from splitaudit.requests.exclusions import exclude, refreshed
from splitaudit.requests.forget_sets import Erasure, Requested
from splitaudit.requests.pending_steps import obstacles_to_excluding
from splitaudit.requests.queue import NewRequest, QueuedRequest, RequestQueue
from splitaudit.requests.request import Request, read_open_requests
from splitaudit.training.lineage import UnrepeatableError
from splitaudit.versions.activation import last_live
from splitaudit_common.errors import InputError


def preview_erase(
    cluster: Cluster, options: ErasureOptions, name: str, forget: Erasure, due_days: int
) -> Erased:
    if queued := RequestQueue(cluster.fleet).get(name):
        if (
            forget != Requested(name)
            and NewRequest.of(name, forget, due_days, False).data != queued.request.data
        ):
            raise InputError(f"another erasure request called {queued.request.name} is waiting for the nodes")
        return preview_run(cluster, options, [_drafted_from(cluster, queued)])
    if not exists_already(cluster, name, forget, ("open", "closed")):
        return preview_run(cluster, options, [drafted(cluster, name, forget, last_live(cluster), due_days)])
    filed = cluster.fleet.registry().erasures[name]
    if filed.state == "open":
        return preview_run(cluster, options)
    matched = exclude(
        cluster,
        Request.read(cluster.fleet, name),
        cluster.edges,
        trial=True,
        listing=True,
        decision=options.look_alikes,
    )
    deleting = (name,) if options.delete_originals else ()
    return Erased(dry_run=True, matched={name: matched}, deleting=deleting, away=cluster.away)


def _drafted_from(cluster: Cluster, queued: QueuedRequest) -> Request:
    new = queued.request
    draft = drafted(cluster, new.name, new.erasure, last_live(cluster), new.due_days, queued.time)
    return replace(
        draft, filed=draft.filed.replacing(deletion_asked=new.delete_originals, casework=queued.casework)
    )


def preview_with_queue(cluster: Cluster, options: ErasureOptions) -> Erased:
    """Previews `erasure run`, which first files the queued requests."""
    drafts, unfiled = [], {}
    for queued in RequestQueue(cluster.fleet).all():
        try:
            if queued.request.name not in cluster.fleet.registry().erasures:
                drafts.append(_drafted_from(cluster, queued))
        except InputError as error:
            unfiled[queued.request.name] = cannot_be_filed(queued, error)
    result = preview_run(cluster, options, drafts)
    return result.replacing(open=result.open | unfiled)


def preview_run(cluster: Cluster, options: ErasureOptions, drafts: Sequence[Request] = ()) -> Erased:
    """Previews a run over the open requests and the `drafts`, which are not filed."""
    filed = [refreshed(cluster, request) for request in read_open_requests(cluster.fleet)]
    requests, live = [*filed, *drafts], last_live(cluster)
    matched = {
        request.name: exclude(
            cluster, request, cluster.edges, trial=True, listing=True, decision=options.decision_on(request)
        )
        for request in requests
    }
    pending = obstacles_to_excluding(cluster, requests)
    ready = [request for request in requests if request.name not in pending]
    progresses = visit(cluster, ready, cluster.fleet.registry().versions[live].version)
    result = Erased(
        dry_run=True,
        open=pending,
        matched=matched,
        before=live,
        retired=versions_to_retire(cluster, progresses),
        deleting=tuple(request.name for request in requests if options.deletes_originals_of(request)),
        away=cluster.away,
        warnings=tuple(
            f"{edge} is away, so no receipt can be signed until it is back." for edge in cluster.away
        ),
    )
    try:
        plan = plan_retrain(cluster, live, progresses, options.fallback, options.skip_away)
    except (UnrepeatableError, EdgeNeededError) as error:
        return result.replacing(blocked=str(error), exact=False)
    return plan.noted_in(result)
