"""`find` lists the records that a request would take, and a person then decides on its look-alikes."""

from collections.abc import Sequence
from pathlib import Path

from splitaudit.cluster.session import Cluster
from splitaudit.inputs.records import Photo, Records, Subject
from splitaudit.reports.outcomes import Found
from splitaudit.requests.approvals import at_the_keyboard, await_approval, guards_deletion
from splitaudit.requests.drafting import drafted
from splitaudit.requests.exclusions import exclude, spread_exclusions
from splitaudit.requests.request import Request
from splitaudit.workflows.coordinator import Coordinator, look_at
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.casework import Approval, Person
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.evidence.version import DUE_DAYS
from splitaudit_common.searches import Search
from splitaudit_common.states.provenance import GENESIS

_NO_NAME = "(find)"  # No request can be called this.


def _request(cluster: Cluster, name: str) -> Request:
    if cluster.fleet.registry().named_request(name).state == "cancelled":
        raise InputError(f"erasure request {name} is cancelled")
    return Request.read(cluster.fleet, name)


def find(
    site: Coordinator,
    *,
    subject: str | int | None = None,
    like: Path | str | bytes | None = None,
    match: str | None = None,
    erasure: str | None = None,
    previews: bool = False,
) -> Found:
    """Lists the records of a subject, of a photo, of a pattern for ids, or of a request. Changes nothing.

    `previews` asks for small pictures too, which an edge gives only if its configuration allows that.
    """
    if sum(given is not None for given in (subject, like, match, erasure)) != 1:
        raise InputError("say what to find with one of --subject, --like, --match and --erasure")
    records = Records([Search("match", match or "").id])
    if subject is not None or like is not None:
        records = Photo(like) if like is not None else Subject(str(subject))

    def work(cluster: Cluster, _: object) -> Found:
        if erasure is None:
            request = drafted(cluster, _NO_NAME, records, GENESIS, DUE_DAYS)
        else:
            request = _request(cluster, erasure)
        matched = exclude(cluster, request, cluster.edges, trial=True, listing=True, previews=previews)
        reports = cluster.review() if request.filed.by == "subject" else {}
        return Found(
            records=tuple(record for found in matched.values() for record in found.records),
            unlisted=sum(found.train + found.test - len(found.records) for found in matched.values()),
            away=cluster.away,
            without_subjects=tuple(edge for edge, report in reports.items() if not report.knows_subjects),
        )

    return look_at(site, work)


def tell_edges(cluster: Cluster, name: str, decision: Decision, samples: Sequence[str] | None) -> None:
    exclude(cluster, _request(cluster, name), cluster.edges, decision=decision, decided=samples)
    spread_exclusions(cluster)  # What was decided on one edge holds for its copies on the others.


def _propose_erasing(cluster: Cluster, name: str, samples: Sequence[str] | None, by: Person | None) -> None:
    """Leaves the look-alikes undecided until a second person agrees, so that they can still be kept."""
    request = _request(cluster, name)
    matched = exclude(cluster, request, cluster.edges, trial=True, listing=True, previews=True)
    records = (record for found in matched.values() for record in found.records)
    undecided = {record.sample for record in records if record.how == "look-alike"}
    proposed = {sample for approval in request.filed.casework.awaited for sample in approval.look_alikes}
    if new := sorted(undecided.intersection(undecided if samples is None else samples) - proposed):
        approval = Approval(
            of="the deletion of its look-alikes", asked_by=by or at_the_keyboard(), look_alikes=tuple(new)
        )
        await_approval(cluster.fleet, name, approval)


def decide_on(
    cluster: Cluster,
    name: str,
    decision: Decision,
    samples: Sequence[str] | None = None,
    by: Person | None = None,
) -> None:
    """Decides that the request's look-alikes, or only these `samples`, are its data or are not."""
    if decision == "erase" and guards_deletion(cluster.fleet, name):
        _propose_erasing(cluster, name, samples, by)
    else:
        tell_edges(cluster, name, decision, samples)
