"""`status`, `attest` and `log`: what the nodes serve, and how that came about."""

from collections.abc import Sequence
from contextlib import suppress

from splitaudit.cluster import attesting
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.session import revoked_edges, run_on_present
from splitaudit.judging.attestation import Attestation
from splitaudit.reports.outcomes import Logs, Status
from splitaudit.requests.closing import settle_ended
from splitaudit.requests.exclusions import is_behind
from splitaudit.requests.ledger import reconcile, stop_erased
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.queue import RequestQueue
from splitaudit.requests.restore_sync import hold_on, sync_after_restore
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date
from splitaudit_common.config import SERVER
from splitaudit_common.errors import NodeError, SplitAuditError, listing
from splitaudit_common.evidence.description import Capabilities
from splitaudit_common.evidence.requests import DataReport
from splitaudit_common.evidence.version import Registry
from splitaudit_common.identity.certificates import RENEW_WITHIN


def attest(
    site: Coordinator, accept_logs: Sequence[str] = (), accept_loss: Sequence[str] = ()
) -> Attestation:
    """Returns what every node serves, measured in its memory and signed over a fresh nonce.

    `accept_loss` names edges whose missing data has gone for good, so that they no longer count as away.
    """
    if accept_loss:
        edges = site.fleet.edges(accept_loss)
        run_on_present(site.fleet, lambda cluster: cluster.tasks.each(cluster.accept_loss, edges), edges)
    return _attest(site, accept_logs)[0]


def _attest(site: Coordinator, accept_logs: Sequence[str] = ()) -> tuple[Attestation, Registry | None]:
    site.fleet.edges([name for name in accept_logs if name not in (SERVER, *site.fleet.replicas)])
    found = attesting.attest(site.fleet, list(site.fleet.nodes), accept_logs)
    if SERVER not in found.nodes:
        return found, None
    registry = reconcile(site.fleet)
    if registry.restored and not found.findings:
        if sync_after_restore(site.fleet, found.everyone):
            found = attesting.attest(site.fleet, list(site.fleet.nodes))
        registry = reconcile(site.fleet)
    registry = settle_ended(site.fleet, registry)
    leave_notes(site.fleet, registry, found.everyone)
    stopped, behind = stop_erased(site.fleet, registry, found), _edges_behind(site, registry, found)
    if stopped or behind:
        with suppress(SplitAuditError):  # then they are still behind, which is reported
            bring_up_to_date(site)
        behind, found = (
            _edges_behind(site, registry, found),
            attesting.attest(site.fleet, list(site.fleet.nodes)),
        )
    findings = (
        *found.findings,
        *filter(None, [stopped, hold_on(site.fleet, registry)]),
        *behind,
        *revoked_edges(site.fleet, registry),
    )
    away = found.away | site.fleet.unlisted((*registry.edges, *registry.replicas), registry)
    return found.model_copy(update={"findings": findings, "away": away}), registry


def _edges_behind(site: Coordinator, registry: Registry, found: Attestation) -> list[str]:
    """Those that could train on erased data, as one that was restored from an older copy could."""
    closed = registry.closed_erasures
    edges = [name for name in found.nodes if name != SERVER and closed]
    return [
        f"{edge} does not obey erasure request {listing(missed)}, so it was restored or is new"
        for edge, offered in site.fleet.on_each(edges, lambda node: node.capabilities()).items()
        if isinstance(offered, Capabilities)
        and (missed := [n for n, each in closed.items() if is_behind(each, offered.exclusions.get(n))])
    ]


def status(site: Coordinator) -> Status:
    found, registry = _attest(site)
    dates, soon = attesting.expiry_dates(site.fleet, found), min(RENEW_WITHIN, site.fleet.config.lifetime / 4)
    answers = site.fleet.on_each([name for name in found.nodes if name != SERVER], NodeClient.review)
    data = {edge: report for edge, report in answers.items() if isinstance(report, DataReport)}
    lost = {edge: f"{edge}: {report.lost}" for edge, report in data.items() if report.lost}
    filed = registry.erasures if registry else {}
    return Status(
        **dict(found) | {"away": found.away | lost},
        registry=registry,
        certificates=dates,
        renew_within=soon,
        data=data,
        queued=tuple(
            e.request.name for e in RequestQueue(site.fleet.folder).all() if e.request.name not in filed
        ),
    )


def log(site: Coordinator, nodes: Sequence[str] = ()) -> Logs:
    """The nodes' provenance logs, checked against their signed heads."""
    site.fleet.edges([name for name in nodes if name not in (SERVER, *site.fleet.replicas)])
    found = attesting.attest(site.fleet, nodes or list(site.fleet.nodes))
    if found.away:
        raise NodeError("; ".join(found.away.values()))
    measured = {name: node.measurement for name, node in found.everyone.items()}
    logs = {name: attesting.attested_log(site.fleet.nodes[name], each) for name, each in measured.items()}
    classes = next((each.classes for each in measured.values()), ())
    return Logs(classes=classes, logs=logs, findings=found.findings)
