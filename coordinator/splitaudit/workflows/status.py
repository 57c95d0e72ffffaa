"""`status`, `attest` and `log` tell what the nodes serve, and how that came about."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from splitaudit.cluster import attesting
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.session import revoked_edges, run_on_present
from splitaudit.judging.attestation import Attestation
from splitaudit.reports.outcomes import Logs, Status
from splitaudit.requests.closing import settle_ended
from splitaudit.requests.exclusions import is_behind
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.queue import RequestQueue
from splitaudit.requests.restore_sync import hold_on, stop_erased, sync_after_restore
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date
from splitaudit_common.config import SERVER
from splitaudit_common.errors import NodeError, SplitAuditError, listing
from splitaudit_common.evidence.description import Capabilities
from splitaudit_common.evidence.requests import DataReport
from splitaudit_common.identity.certificates import RENEW_WITHIN


def attest(
    site: Coordinator, accept_logs: Sequence[str] = (), accept_loss: Sequence[str] = ()
) -> Attestation:
    """Returns what every node serves, measured in its memory and signed over a fresh nonce.

    An edge that has missed an erasure request is told of it. `accept_loss` names edges whose missing data has
    gone for good, so that they no longer count as away.
    """
    if accept_loss:
        edges = site.fleet.edges(accept_loss)
        run_on_present(site.fleet, lambda cluster: cluster.tasks.each(cluster.accept_loss, edges), edges)
    site.fleet.edges([name for name in accept_logs if name not in (SERVER, *site.fleet.replicas)])
    attestation, stopped = _attest_and_guard(site, accept_logs)
    if SERVER not in attestation.nodes:
        return attestation
    settle_ended(site.fleet)
    leave_notes(site.fleet, attestation.everyone)
    if missed := _missed_requests(site, attestation):
        with suppress(SplitAuditError):  # If this fails the edges are still behind, which is reported.
            bring_up_to_date(site)
        attestation = attesting.attest(site.fleet, list(site.fleet.nodes))
        missed = _missed_requests(site, attestation)
    return _with_findings(site, attestation, stopped, missed)


def _attest_and_guard(site: Coordinator, accept_logs: Sequence[str] = ()) -> tuple[Attestation, str | None]:
    """Attests every node, and keeps a restored server from serving what was erased.

    Also returns a message, if that has stopped the server.
    """
    everyone = list(site.fleet.nodes)
    attestation = attesting.attest(site.fleet, everyone, accept_logs)
    if SERVER not in attestation.nodes:
        return attestation, None
    if not attestation.findings and sync_after_restore(site.fleet, attestation.everyone):
        attestation = attesting.attest(site.fleet, everyone)
    stopped = stop_erased(site.fleet, attestation)
    return attesting.attest(site.fleet, everyone) if stopped else attestation, stopped


def _missed_requests(site: Coordinator, attestation: Attestation) -> dict[str, list[str]]:
    """Returns each edge whose exclusion list is out of date, with the closed requests that it has missed."""
    summaries = site.fleet.database.registry.summaries
    edges = [name for name in attestation.nodes if name != SERVER and summaries]
    missed = {}
    for edge, offered in site.fleet.on_each(edges, NodeClient.capabilities).items():
        if isinstance(offered, Capabilities):
            known = offered.exclusions
            if names := [name for name, summary in summaries.items() if is_behind(summary, known.get(name))]:
                missed[edge] = [name for name in names if summaries[name].state == "closed"]
    return missed


def _with_findings(
    site: Coordinator, attestation: Attestation, stopped: str | None, missed: Mapping[str, list[str]]
) -> Attestation:
    registry = site.fleet.registry()
    findings = [*attestation.findings, *filter(None, [stopped, hold_on(site.fleet, registry)])]
    for edge, closed in missed.items():
        if closed:
            findings.append(
                f"{edge} does not obey erasure request {listing(closed)}, so it was restored or is new"
            )
    unlisted = site.fleet.unlisted((*registry.site.edges, *registry.site.replicas), registry)
    return attestation.replacing(
        findings=(*findings, *revoked_edges(site.fleet, registry)), away=attestation.away | unlisted
    )


def status(site: Coordinator) -> Status:
    """Returns the state of the site. It changes nothing, unless the server was restored."""
    attestation, stopped = _attest_and_guard(site)
    registry, missed = None, {}
    if SERVER in attestation.nodes:
        settle_ended(site.fleet)
        missed = _missed_requests(site, attestation)
        attestation = _with_findings(site, attestation, stopped, missed)
        registry = site.fleet.database.registry.snapshot()
    dates = attesting.expiry_dates(site.fleet, attestation)
    soon = min(RENEW_WITHIN, site.fleet.config.lifetime / 4)
    answers = site.fleet.on_each([name for name in attestation.nodes if name != SERVER], NodeClient.review)
    data = {edge: report for edge, report in answers.items() if isinstance(report, DataReport)}
    lost = {edge: f"{edge}: {report.lost}" for edge, report in data.items() if report.lost}
    return Status(
        **dict(attestation) | {"away": attestation.away | lost},
        registry=registry,
        certificates=dates,
        renew_within=soon,
        data=data,
        untold=tuple(missed),
        queued=tuple(entry.request.name for entry in RequestQueue(site.fleet).all()),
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
