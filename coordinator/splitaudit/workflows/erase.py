"""An erasure request, from opening it to its receipt. Each step can be run again after an interruption."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from splitaudit.cluster.present import Cluster
from splitaudit.judging.questions import ErasureQuestion
from splitaudit.judging.results import Left
from splitaudit.judging.rules.v1.receipt import could_be_accepted
from splitaudit.judging.site_summary import survey
from splitaudit.reports.checking import MOST_BYTES, check_content
from splitaudit.reports.outcomes import ErasureStatus
from splitaudit.reports.record import Receipt, ReceiptStatement
from splitaudit.reports.writing import check_out, signed, witnessed
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.steps import requests
from splitaudit.workflows.steps.forget_sets import Erasure, resolve
from splitaudit.workflows.steps.models import Finder
from splitaudit.workflows.steps.registering import LIVE, register
from splitaudit.workflows.steps.request_status import filed_results, survey_request
from splitaudit.workflows.steps.serving import changing_alone
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.version import ErasureRequest, Registry
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.identity.certificates import certificate_pem


def begin(site: Coordinator, name: str, forget: Erasure) -> ErasureStatus:
    """Puts the data on every edge's exclusion list, and keeps what is live as the before-version."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise InputError(f"the name {name!r:.80} must be at most 64 letters, digits and . _ -")
    fleet = site.fleet

    def work(cluster: Cluster, find: Finder) -> None:
        with cluster.leases.alone():
            erased, registry = resolve(cluster, forget, later=True), fleet.registry()
            if (known := registry.erasures.get(name)) and (known.forget, known.state) == (erased, "open"):
                return requests.tell_edges(cluster, name, known, list(cluster.edges))
            if known:
                raise InputError(f"there is already an erasure request called {name}, which is {known.state}")
            if other := registry.open_erasure:
                raise InputError(f"erasure request {other[0]} is still open, and a site takes one at a time")
            evidence = cluster.evidence
            data = survey(evidence, cluster.edges, erased).values()
            if not (cluster.away or any(each.forget for each in data)):
                raise InputError("the forget set is empty: no edge has training samples of it")
            before = find(LIVE)
            register(cluster, before, f"before erasure {name}", None, *find.heritage(LIVE))
            if erased.records:
                ids, found = tuple(evidence.records), tuple(sorted(evidence.found_records))
                requests.RequestFolder(fleet, name).keep_list(
                    requests.RecordList(format=1, ids=ids, found=found)
                )
            request = ErasureRequest(forget=erased, before=before.digest(), opened=now(), edges=fleet.edges())
            fleet.change_registry(lambda each: {"erasures": each.erasures | {name: request}})
            return requests.spread_exclusions(cluster)

    work_on(site, work)
    return status(site, name)


def status(site: Coordinator, name: str | None = None) -> ErasureStatus:
    """Of this request, or of the one that was opened last."""
    registry = site.fleet.registry()
    if name is None and not registry.erasures:
        raise InputError("no erasure request has been opened")
    chosen = list(registry.erasures)[-1] if name is None else name
    request, receipt = (
        requests.named_request(registry, chosen),
        requests.RequestFolder(site.fleet, chosen).receipt,
    )
    if request.state != "open":
        return ErasureStatus(name=chosen, request=request, receipt=str(receipt) if receipt.exists() else None)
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
        if problem := check_content(content, fleet.keyring.ca).problem:
            raise IntegrityError(f"the receipt would fail its check: {problem}")
        if len(content) > MOST_BYTES:
            raise InputError(f"the receipt would be too large to check. Delete repeats from {folder.path}.")
        write_atomically(folder.receipt, content)
        fleet.change_registry(partial(_closing, name, found.version))

    if requests.named_request(fleet.registry(), name).state != "closed":
        _take_step(site, name, step)
    content, receipt = read_bytes(folder.receipt), folder.receipt
    if out is not None:
        write_atomically(receipt := Path(out) / receipt.name, content)
        write_atomically(Path(out) / "ca.pem", certificate_pem(fleet.keyring.ca))
    checked = check_content(content, fleet.keyring.ca)
    if (report := checked.erasure) is None:
        raise IntegrityError(f"{folder.receipt} fails its check: {checked.problem}")
    changes = {"receipt": str(receipt), "verdicts": report.verdicts, "warnings": tuple(report.warnings)}
    version = report.question.version
    return status(site, name).model_copy(update=changes | {"version": version and version.digest()})


def cancel(site: Coordinator, name: str) -> ErasureStatus:
    """Its data may be trained on again. Needs nothing from its folder, so a request can always be ended."""
    if requests.named_request(site.fleet.registry(), name).state != "cancelled":
        requests.amend(site.fleet, name, state="cancelled")
    requests.RequestFolder(site.fleet, name).receipt.unlink(missing_ok=True)  # of an interrupted `close`
    work_on(site, lambda *_: None)  # any work begins by telling the edges
    return status(site, name)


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
