"""What the service says of a site and of its requests, for programs and for pages."""

from datetime import datetime, timezone
from typing import Literal

from splitaudit.reports.outcomes import Status
from splitaudit.store.requests import Stage
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, computed
from splitaudit_common.evidence.casework import Casework


class NodeView(Document):
    name: str
    role: Literal["server", "replica", "edge"]
    state: Literal["serving", "away", "drifted", "behind", "stopped"]
    version: str | None = None
    certificate_expires: datetime | None = None


class RunStatus(Document):
    running: bool
    doing: str | None  # The stage of the run that is under way.
    share: float | None  # How much of that stage is done.
    next_run: datetime | None  # It is None if the service runs only on demand.
    fault: str | None  # Why the last run stopped. Auditors do not get it.

    @property
    def is_due(self) -> bool:
        return self.next_run is not None and self.next_run <= datetime.now(timezone.utc)


class SiteView(Document):
    checked: datetime | None  # When the nodes were last attested.
    coherent: bool  # Every node answered then, and served the live version unchanged.
    version: str | None
    nodes: tuple[NodeView, ...]
    away: dict[str, str]
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    erasing: RunStatus


class RequestView(Document):
    name: str
    state: Literal["open", "closed", "cancelled"]
    stage: Stage  # The last stage that it has been through.
    what: str
    opened: datetime
    due: datetime
    closed: datetime | None = None  # An earlier release did not note this.
    late: bool  # It was closed, or completed, after the due date that it had then.
    delete_originals: bool
    deleting: bool  # The deletion of its originals has begun, so it can no longer be cancelled or held.
    excluded: bool  # The edges that could be reached have been told to keep its data out.
    waiting_for: str | None = None
    cause: str | None = None  # Why it is stuck. That may name records, so auditors do not get it.
    complete: bool = False  # It is closed, and its receipt knows of nothing that remains of the data.
    remains: tuple[str, ...] = ()  # What does remain, once it is closed.
    tested: bool = False  # Its receipt rests on tests alone, and so does not call the data erased.
    carried: bool = False  # An earlier site erased the data, and has the receipt.
    casework: Casework

    @property
    def is_outstanding(self) -> bool:
        return self.state == "open" or bool(self.remains)

    @computed
    def overdue(self) -> bool:
        return self.is_outstanding and datetime.now(timezone.utc) >= self.due

    @computed
    def receipt(self) -> str | None:
        return f"/v1/erasures/{self.name}/receipt" if self.state == "closed" and not self.carried else None


def nodes_of(status: Status, replicas: tuple[str, ...]) -> tuple[NodeView, ...]:
    found, drifted, behind = [], status.drifted(), status.behind()
    for name in dict.fromkeys((SERVER, *status.everyone, *status.away)):
        serving = status.serving(name) if name in status.everyone else []
        states = {
            "away": name in status.away or name not in status.everyone,
            "drifted": name in drifted,
            "stopped": not serving,
        }
        states |= {"behind": name in behind, "serving": True}
        fields = {
            "name": name,
            "role": "server" if name == SERVER else "replica" if name in replicas else "edge",
            "state": next(state for state, holds in states.items() if holds),
            "version": serving[0].digest() if serving else None,
            "certificate_expires": status.certificates.get(name),
        }
        found.append(NodeView.model_validate(fields))
    return tuple(found)
