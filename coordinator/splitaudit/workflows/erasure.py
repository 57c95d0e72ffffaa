"""`erasure`: a request, step by step. Each step can be run again after an interruption."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Any

from splitaudit.cluster.present import Cluster
from splitaudit.judging.questions import ErasureQuestion
from splitaudit.judging.results import Left
from splitaudit.judging.rules.v1.receipt import could_be_accepted
from splitaudit.reports.checking import check_content
from splitaudit.reports.outcomes import ErasureStatus, ListedRequest, Requests
from splitaudit.reports.provenance import forgotten
from splitaudit.reports.receipt_files import hand_over
from splitaudit.reports.receipts import ErasureReport, ExactReport, counted
from splitaudit.reports.record import Receipt, ReceiptStatement
from splitaudit.reports.writing import check_out, check_size, signed, witnessed
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.steps import requests
from splitaudit.workflows.steps.exclusions import spread_exclusions
from splitaudit.workflows.steps.forget_sets import Erasure
from splitaudit.workflows.steps.ledger import reconcile
from splitaudit.workflows.steps.models import Finder
from splitaudit.workflows.steps.notes import leave_notes, leave_notes_now
from splitaudit.workflows.steps.opening import already, check_name, drafted
from splitaudit.workflows.steps.recalling import check_may_file, hold_on
from splitaudit.workflows.steps.registering import LIVE, register
from splitaudit.workflows.steps.request_status import filed_results, survey_request
from splitaudit.workflows.steps.serving import changing_alone, last_live
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import DUE_DAYS, ErasureRequest, Registry
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.states.provenance import GENESIS


def begin(site: Coordinator, name: str, forget: Erasure, *, due_days: int = DUE_DAYS) -> ErasureStatus:
    """Puts the data on every edge's exclusion list, and keeps what is live as the before-version."""
    file_request(site, name, forget, due_days)
    return status(site, name)


def file_request(
    site: Coordinator,
    name: str,
    forget: Erasure,
    due_days: int,
    states: tuple[str, ...] = ("open",),
    **filed: object,
) -> None:
    """Does nothing if the same request is already there, in one of `states`. `filed` sets its fields."""
    check_name(name)
    fleet = site.fleet

    def work(cluster: Cluster, find: Finder) -> None:
        with cluster.leases.alone():
            if already(cluster, name, forget, states):
                return
            # A request must not wait for a rollout to end, or for an edge to catch up.
            whole = (
                len({tuple(v.digest() for v in cluster.attestation.serving(n)) for n in cluster.nodes}) == 1
            )
            if whole and cluster.attestation.version:
                before = find(LIVE)
                request = drafted(cluster, name, forget, before.digest(), due_days)
                if before.digest() not in fleet.registry().versions:  # it has drifted
                    register(cluster, before, f"before erasure {name}", None, *find.heritage(LIVE))
            else:
                request = drafted(cluster, name, forget, last_live(cluster), due_days)
            check_may_file(fleet, name, request.filed.forget)
            request.write(fleet)
            new = {name: request.filed.model_copy(update=filed)}
            fleet.change_registry(lambda each: {"erasures": each.erasures | new})
            leave_notes(fleet, registry := reconcile(fleet), (*cluster.edges, *cluster.replicas))
            spread_exclusions(cluster, registry)

    work_on(site, work)


def list_requests(site: Coordinator) -> Requests:
    """Open ones first, by their due dates. Needs only the server."""
    classes, time = site.fleet.server.describe().layout.classes, datetime.now(timezone.utc)
    found = []
    for name, each in reconcile(site.fleet).erasures.items():
        folder, opened = requests.RequestFolder(site.fleet, name), datetime.fromisoformat(each.opened)
        counts = each.forget.records and folder.has_list
        found.append(
            ListedRequest(
                name=name,
                state=each.state,
                what=counted(len(folder.listed().ids), "record")
                if counts
                else forgotten(each.forget, classes),
                opened=opened,
                due=each.due,
                age_days=(time - opened) / timedelta(days=1) if each.state == "open" else None,
                overdue=each.state == "open" and time >= each.due,
            )
        )
    return Requests(requests=tuple(sorted(found, key=lambda each: (each.state != "open", each.due))))


def status(site: Coordinator, name: str | None = None) -> ErasureStatus:
    """Of this request, or of the one that was opened last."""
    registry = reconcile(site.fleet)
    if name is None and not registry.erasures:
        raise InputError("no erasure request has been opened")
    chosen = list(registry.erasures)[-1] if name is None else name
    request, receipt = (
        requests.named_request(registry, chosen),
        requests.RequestFolder(site.fleet, chosen).receipt,
    )
    if request.state != "open":
        return ErasureStatus(name=chosen, request=request, receipt=str(receipt) if receipt.exists() else None)
    if visits := requests.RequestFolder(
        site.fleet, chosen
    ).visits():  # so `erasure run` has begun to close it
        seen = {edge for each in visits for edge in each.roll.present} | {*registry.revoked}
        owing = [
            edge
            for edge in dict.fromkeys(
                (*site.fleet.edges(), *request.edges, *registry.edges, *registry.replicas)
            )
            if edge not in seen
        ]
        what = f"no confirmation from {listing(owing)}" if owing else "a last confirmation"
        left = Left(step="away" if owing else "purge", what=what, fix="splitaudit erasure run")
        return ErasureStatus(name=chosen, request=request, left=(left,))
    return work_on(site, lambda cluster, _: survey_request(cluster, chosen, cluster.attestation.version)[0])


def accept(site: Coordinator, name: str) -> ErasureStatus:
    """Rests the request on a logged retrain, where verification could not decide. The receipt says so."""

    def step(_: Cluster, found: ErasureStatus, __: ErasureQuestion) -> None:
        if not could_be_accepted(found.verdicts):
            raise InputError("only an inconclusive version from `unlearn --method retrain` can be accepted")
        requests.amend(site.fleet, name, accepted=found.version)

    _take_step(site, name, step)
    return status(site, name)


def purge(site: Coordinator, name: str) -> ErasureStatus:
    """Deletes leftover states, optimisers and decoded copies, on the nodes that are present."""

    def step(cluster: Cluster, found: ErasureStatus, _: ErasureQuestion) -> None:
        _refuse(f"{name} cannot be purged", [e for e in found.left if e.step not in ("purge", "away")])
        cluster.purge(name)

    _take_step(site, name, step)
    return status(site, name)


def close(site: Coordinator, name: str, out: Path | str | None = None) -> ErasureStatus:
    """Refused until nothing is left. Keeps the receipt in the request's folder, and a copy in `out`."""
    check_out(out)
    fleet, folder = site.fleet, requests.RequestFolder(site.fleet, name)

    def step(cluster: Cluster, found: ErasureStatus, question: ErasureQuestion) -> None:
        _refuse(f"{name} cannot be closed", found.left)
        filed = zip(folder.verifications(), filed_results(fleet, name), strict=True)
        verifications = tuple(e for e, r in filed if any(c.version == found.version for c in r.claims))
        receipt = Receipt(**witnessed(cluster), question=question, verifications=verifications)
        content = signed(cluster, ReceiptStatement.about(receipt)).to_json()
        if problem := check_content(content, fleet.keyring.trust).problem:
            raise IntegrityError(f"the receipt would fail its check: {problem}")
        check_size(content, "the receipt", f"Delete repeats from {folder.path}.")
        write_atomically(folder.receipt, content)
        fleet.change_registry(partial(_closing, name, found.version))
        leave_notes(fleet, fleet.registry(), (*cluster.edges, *cluster.replicas))

    if requests.named_request(fleet.registry(), name).state != "closed":
        _take_step(site, name, step)
    reconcile(fleet)
    receipt, report = copy_receipt(site, name, None if out is None else Path(out))
    verdicts = report.verdicts if isinstance(report, ErasureReport) else {}
    changes = {"receipt": str(receipt), "verdicts": verdicts, "warnings": tuple(report.warnings)}
    version = report.question.version
    return status(site, name).model_copy(update=changes | {"version": version and version.digest()})


def copy_receipt(site: Coordinator, name: str, out: Path | None) -> tuple[Path, ErasureReport | ExactReport]:
    """Of a closed request, with its page."""
    fleet, folder = site.fleet, requests.RequestFolder(site.fleet, name)
    if not folder.receipt.exists():
        raise InputError(
            f"{name} is closed, but its receipt is not here. Give it back with: splitaudit recover --receipt"
        )
    checked = check_content(content := read_bytes(folder.receipt), fleet.keyring.trust)
    if checked.erasure is None:
        raise IntegrityError(f"{folder.receipt} fails its check: {checked.problem}")
    filed = fleet.registry().erasures[name]
    key = folder.contents().key if filed.forget.records and filed.contents is not None else ""
    return hand_over(out or folder.path, content, checked, fleet.keyring.trust, key), checked.erasure


def cancel(site: Coordinator, name: str) -> ErasureStatus:
    """Its data may be trained on again. Needs nothing from its folder, so a request can always be ended."""
    if site.fleet.registry().restored:  # the nodes may know that it has been closed
        work_on(site, lambda *_: None)
    request = requests.named_request(registry := reconcile(site.fleet), name)
    others = set(registry.barred) - {name}
    if request.state == "open" and (hold := hold_on(site.fleet, registry, others)):
        raise InputError(f"{name} cannot be cancelled yet: {hold}")
    if request.state == "open" and request.delete_originals:
        raise InputError(f"{name} has begun to delete its originals. Finish it with: splitaudit erasure run")
    if request.state != "cancelled":
        requests.amend(site.fleet, name, state="cancelled")
    requests.RequestFolder(site.fleet, name).receipt.unlink(missing_ok=True)  # of an interrupted `close`
    work_on(site, lambda *_: None)  # any work begins by telling the edges
    return status(site, name)


def withdraw_unfiled(site: Coordinator, name: str, opened: str, due_days: int) -> None:
    """One that the service had only acknowledged. It is listed all the same, so no restore revives it."""
    ended = ErasureRequest(
        forget=Forget(), before=GENESIS, opened=opened, edges=(), state="cancelled", due_days=due_days
    )
    site.fleet.change_registry(lambda registry: {"erasures": {name: ended} | registry.erasures})
    reconcile(site.fleet)
    leave_notes_now(site.fleet.file)


def _take_step(
    site: Coordinator, name: str, step: Callable[[Cluster, ErasureStatus, ErasureQuestion], None]
) -> None:
    """`step` is given the request's status, with no rollout under way."""
    requests.open_request(site.fleet.registry(), name)

    def work(cluster: Cluster, _: Finder) -> None:
        with changing_alone(cluster) as serving:
            if requests.named_request(site.fleet.registry(), name).state == "open":
                step(cluster, *survey_request(cluster, name, serving.found.version))

    work_on(site, work)


def _refuse(doing: str, left: Sequence[Left]) -> None:
    if left:
        fault = NodeError if any(each.step == "away" for each in left) else IntegrityError
        raise fault(f"{doing} yet. Left: " + "; ".join(f"{e.step} ({e.what}): {e.fix}" for e in left))


def _closing(name: str, version: str | None, registry: Registry) -> dict[str, Any]:
    """Any other attempt at this request is no better than the version that knew the data."""
    closed = requests.open_request(registry, name).model_copy(update={"state": "closed", "version": version})
    others = {
        key: each.model_copy(update={"without": tuple(n for n in each.without if n != name)})
        for key, each in registry.versions.items()
        if key != version
    }
    return {"erasures": registry.erasures | {name: closed}, "versions": registry.versions | others}
