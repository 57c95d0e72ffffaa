"""`status`, `attest` and `log`: what the nodes serve, and how that came about."""

from collections.abc import Sequence

from splitaudit.cluster import attesting
from splitaudit.cluster.present import revoked_edges
from splitaudit.judging.attestation import Attestation
from splitaudit.reports.outcomes import Logs, Status
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.config import SERVER
from splitaudit_common.errors import NodeError
from splitaudit_common.evidence.version import Registry


def attest(site: Coordinator, accept_logs: Sequence[str] = ()) -> Attestation:
    """What every node serves, measured in its memory and signed over a fresh nonce."""
    return _attest(site, accept_logs)[0]


def _attest(site: Coordinator, accept_logs: Sequence[str] = ()) -> tuple[Attestation, Registry | None]:
    site.fleet.edges([name for name in accept_logs if name != SERVER])
    found = attesting.attest(site.fleet, list(site.fleet.nodes), accept_logs)
    if SERVER not in found.nodes:
        return found, None
    registry = site.fleet.registry()
    findings = (*found.findings, *revoked_edges(site.fleet, registry))
    return found.model_copy(update={"findings": findings}), registry


def status(site: Coordinator) -> Status:
    found, registry = _attest(site)
    return Status(**dict(found), registry=registry, certificates=attesting.expiry_dates(site.fleet, found))


def log(site: Coordinator, nodes: Sequence[str] = ()) -> Logs:
    """The nodes' provenance logs, checked against their signed heads."""
    site.fleet.edges([name for name in nodes if name != SERVER])
    found = attesting.attest(site.fleet, nodes or list(site.fleet.nodes))
    if found.away:
        raise NodeError("; ".join(found.away.values()))
    measured = {name: node.measurement for name, node in found.nodes.items()}
    logs = {name: attesting.attested_log(site.fleet.nodes[name], each) for name, each in measured.items()}
    classes = next((each.classes for each in measured.values()), ())
    return Logs(classes=classes, logs=logs, findings=found.findings)
