"""`check --site`: is a site still as its receipt says? One that was put back from a snapshot is not.

This mends nothing, so that it reports the site as it finds it.
"""

from collections.abc import Iterator

from splitaudit.cluster import attesting
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.registry_copy import as_the_server_has_it
from splitaudit.reports.checking import Checked, SiteCheck
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.reports.remains import counted
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, NodeError, short
from splitaudit_common.registry.tables import Registry


def check_site(site: Coordinator, checked: Checked) -> Checked:
    """Adds the site's answer to what `check` made of a receipt."""
    if not checked.intact:
        return checked
    if (report := checked.erasure) is None:
        raise InputError("--site goes with the receipt of an erasure, and this is a record")
    fleet = site.fleet
    found = attesting.attest(fleet, list(fleet.nodes))
    if SERVER in found.away:
        raise NodeError(found.away[SERVER])
    registry = as_the_server_has_it(fleet.server)
    findings = [*found.findings, *_in_registry(registry, report, found.version)]
    away = found.away | fleet.unlisted((*registry.site.edges, *registry.site.replicas), registry)
    answers = fleet.on_each(list(found.everyone), lambda node: list(_on_node(node, registry, report)))
    for name, answer in answers.items():
        if isinstance(answer, NodeError):
            away[name] = str(answer)
        else:
            findings += [str(answer)] if isinstance(answer, IntegrityError) else answer
    return checked.replacing(site=SiteCheck(findings=tuple(findings), away=away))


def _in_registry(registry: Registry, report: ReceiptReport, live: str | None) -> Iterator[str]:
    name = report.question.name
    filed = registry.erasures.get(name)
    if filed is None or (filed.state, filed.forget) != ("closed", report.forget):
        yield f"the server does not know that request {name} was closed"
    elif live and not (live in registry.versions and name in registry.versions[live].without):
        yield f"the live version, {short(live)}, may know the data"
    if (replaced := registry.versions.get(report.replaced or "")) and not replaced.retired:
        yield f"the site keeps version {short(replaced.version.digest())}, which the erasure deleted"


def _on_node(node: NodeClient, registry: Registry, report: ReceiptReport) -> Iterator[str]:
    name = report.question.name
    if registry.retired_states & set(node.describe().stored):
        yield f"{node.name} stores a model that was retired"
    if (holding := report.holdings.get(node.name)) is None:  # It is a server, or an edge that joined later.
        return
    obeyed = node.capabilities().exclusions.get(name)
    if not (obeyed and obeyed.purged):
        yield f"{node.name} no longer excludes the data, or has it in its cache again"
        return
    data = node.review()
    if data.reading or data.lost:
        raise NodeError(f"{node.name}: {data.lost or 'it is still reading its data. Try again in a moment.'}")
    if (extra := data.originals.get(name, 0) - holding.originals - holding.altered) > 0:
        yield f"{node.name} has {counted(extra, 'original')} that the receipt does not tell of"
