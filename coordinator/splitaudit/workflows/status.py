"""`status`, `attest` and `log` tell what the nodes serve, and how that came about."""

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
    attestation = attesting.attest(site.fleet, list(site.fleet.nodes), accept_logs)
    if SERVER not in attestation.nodes:
        return attestation, None
    registry = reconcile(site.fleet)
    if registry.restored and not attestation.findings:
        if sync_after_restore(site.fleet, attestation.everyone):
            attestation = attesting.attest(site.fleet, list(site.fleet.nodes))
        registry = reconcile(site.fleet)
    registry = settle_ended(site.fleet, registry)
    leave_notes(site.fleet, registry, attestation.everyone)
    stopped = stop_erased(site.fleet, registry, attestation)
    behind = _edges_behind(site, registry, attestation)
    if stopped or behind:
        # If this fails the edges are still behind, which is reported.
        with suppress(SplitAuditError):
            bring_up_to_date(site)
        behind = _edges_behind(site, registry, attestation)
        attestation = attesting.attest(site.fleet, list(site.fleet.nodes))
    findings = (
        *attestation.findings,
        *filter(None, [stopped, hold_on(site.fleet, registry)]),
        *behind,
        *revoked_edges(site.fleet, registry),
    )
    away = attestation.away | site.fleet.unlisted((*registry.edges, *registry.replicas), registry)
    return attestation.model_copy(update={"findings": findings, "away": away}), registry


def _edges_behind(site: Coordinator, registry: Registry, attestation: Attestation) -> list[str]:
    """Returns a finding for each edge that could train on erased data, as one from an older copy could."""
    closed = registry.closed_erasures
    edges = [name for name in attestation.nodes if name != SERVER and closed]
    findings = []
    for edge, offered in site.fleet.on_each(edges, lambda node: node.capabilities()).items():
        if not isinstance(offered, Capabilities):
            continue
        missed = [
            name for name, request in closed.items() if is_behind(request, offered.exclusions.get(name))
        ]
        if missed:
            findings.append(
                f"{edge} does not obey erasure request {listing(missed)}, so it was restored or is new"
            )
    return findings


def status(site: Coordinator) -> Status:
    attestation, registry = _attest(site)
    dates = attesting.expiry_dates(site.fleet, attestation)
    soon = min(RENEW_WITHIN, site.fleet.config.lifetime / 4)
    answers = site.fleet.on_each([name for name in attestation.nodes if name != SERVER], NodeClient.review)
    data = {edge: report for edge, report in answers.items() if isinstance(report, DataReport)}
    lost = {edge: f"{edge}: {report.lost}" for edge, report in data.items() if report.lost}
    filed = registry.erasures if registry else {}
    return Status(
        **dict(attestation) | {"away": attestation.away | lost},
        registry=registry,
        certificates=dates,
        renew_within=soon,
        data=data,
        queued=tuple(
            entry.request.name
            for entry in RequestQueue(site.fleet.folder).all()
            if entry.request.name not in filed
        ),
    )


def log(site: Coordinator, nodes: Sequence[str] = ()) -> Logs:
    """Returns the nodes' provenance logs, checked against their signed heads."""
    site.fleet.edges([name for name in nodes if name not in (SERVER, *site.fleet.replicas)])
    attestation = attesting.attest(site.fleet, nodes or list(site.fleet.nodes))
    if attestation.away:
        raise NodeError("; ".join(attestation.away.values()))
    measured = {name: node.measurement for name, node in attestation.everyone.items()}
    logs = {
        name: attesting.attested_log(site.fleet.nodes[name], measurement)
        for name, measurement in measured.items()
    }
    classes = next((measurement.classes for measurement in measured.values()), ())
    return Logs(classes=classes, logs=logs, findings=attestation.findings)
