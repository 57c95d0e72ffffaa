"""The service's requests: it takes, lists and cancels them, and hands their receipts over."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta, timezone

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure import follow_up, look_alikes, step_by_step
from splitaudit.reports.checking import Checked, check_content
from splitaudit.reports.coverage import KEY_FORMAT
from splitaudit.reports.outcomes import Found
from splitaudit.requests.closing import stored_receipt
from splitaudit.requests.confirmation import unconfirmed_by
from splitaudit.requests.drafting import NewClassError
from splitaudit.requests.forget_sets import what_it_names
from splitaudit.requests.queue import (
    NewRequest,
    Preview,
    QueuedRequest,
    RequestQueue,
    check_against_the_edges,
    preview,
)
from splitaudit.service.views import RequestView
from splitaudit.service.worker import Worker
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.evidence.version import ErasureRequest

MOST_QUEUED = 10_000
PREVIEWS_AT_ONCE = 2  # A node takes only eight commands at once.
PREVIEW_WAIT_SECONDS, FILING_WAIT_SECONDS = 15, 3


class UnknownError(InputError):
    """The caller has named something that does not exist."""


class ConflictError(InputError):
    """What the caller has named exists, but its state does not allow the call."""


class RequestApi:
    """What the HTTP routes and the pages do with erasure requests. The `Worker` files and erases them."""

    def __init__(self, fleet: Fleet, worker: Worker) -> None:
        self._fleet, self._worker, self._queue = fleet, worker, RequestQueue(fleet)
        self._previews, self._queueing = threading.Semaphore(PREVIEWS_AT_ONCE), threading.Lock()
        self._known = fleet.database.registry  # It is read as last seen, so that pages need no server.
        self.classes: tuple[str, ...] = ()

    def _waiting(self, name: str, filed: ErasureRequest | None) -> tuple[str, str | None]:
        """Returns what the request is waiting for, and the error that stopped its last run."""
        worker = self._worker
        if filed is None and (stuck := worker.unfiled.get(name)):
            return "Filing, which has failed and will be tried again.", stuck[0]
        if filed is None:
            return "The end of the run that is under way." if worker.progress else "Filing.", None
        if worker.progress:
            return "The run that is under way.", None
        pending = worker.outcome.open.get(name, ())
        cause = "; ".join(f"{step.what} ({step.fix})" for step in pending) or worker.fault or None
        needs_nodes = any(step.step == "away" for step in pending) if pending else worker.is_retrying
        if needs_nodes and worker.absent:
            return f"{listing(worker.absent)} to be switched on or reconnected. The work then goes on.", cause
        if needs_nodes:
            return "Another run, which will start by itself.", cause
        if cause:
            return "An engineer, since the last run could not finish it.", cause
        if self._fleet.database.requests.stage(name) == "confirming":
            return (
                f"A confirmation from {listing(unconfirmed_by(self._fleet, name)) or 'the machines'}.",
                None,
            )
        if (due := worker.next_run) is None:
            return "Somebody to start a run.", None
        return f"The next run, at {datetime.fromtimestamp(due, timezone.utc):%Y-%m-%d %H:%M} UTC.", None

    def _of_queued(self, queued: QueuedRequest) -> RequestView:
        new, opened = queued.request, datetime.fromisoformat(queued.time)
        waiting_for, cause = self._waiting(new.name, None)
        return RequestView(
            name=new.name,
            state="open",
            stage="queued",
            what=new.what,
            opened=opened,
            due=opened + timedelta(days=new.due_days),
            delete_originals=new.delete_originals,
            excluded=False,
            waiting_for=waiting_for,
            cause=cause,
        )

    def _of_filed(self, name: str, filed: ErasureRequest) -> RequestView:
        waiting_for, cause = self._waiting(name, filed) if filed.state == "open" else (None, None)
        return RequestView(
            name=name,
            state=filed.state,
            stage=self._fleet.database.requests.stage(name),
            what=what_it_names(self._fleet, name, filed, self.classes),
            opened=datetime.fromisoformat(filed.opened),
            due=filed.due,
            closed=datetime.fromisoformat(filed.closed) if filed.closed else None,
            delete_originals=filed.deletion_asked,
            excluded=filed.state != "cancelled",
            complete=filed.is_complete,
            remains=filed.remains or (),
            tested=filed.tested,
            carried=filed.carried,
            waiting_for=waiting_for,
            cause=cause,
        )

    def requests(self) -> list[RequestView]:
        """Lists the requests that need work, by their due dates, and then the rest, newest first."""
        # The queue is read first, since a request goes from there to the registry and could else be missed.
        queued = {waiting.request.name: self._of_queued(waiting) for waiting in self._queue.all()}
        filed = {name: self._of_filed(name, known) for name, known in self._known.snapshot().erasures.items()}
        views = (filed | queued).values()
        outstanding = sorted((view for view in views if view.is_outstanding), key=lambda view: view.due)
        ended = [view for view in views if not view.is_outstanding]
        return [*outstanding, *sorted(ended, key=lambda view: view.opened, reverse=True)]

    def _find(self, name: str) -> tuple[str, QueuedRequest | ErasureRequest] | None:
        """Finds a request by its name in any letter case. As in `requests`, the queue is read first."""
        if queued := self._queue.get(name):
            return queued.request.name, queued
        filed = self._known.request_in_any_case(name)
        return (filed, self._known.erasures[filed]) if filed else None

    def _named(self, name: str) -> QueuedRequest | ErasureRequest:
        found = None
        with suppress(InputError):  # No request can have that name.
            found = self._find(name)
        if not found or found[0] != name:
            raise UnknownError(f"there is no erasure request {name!r:.80}")
        return found[1]

    def request(self, name: str) -> RequestView:
        found = self._named(name)
        return self._of_queued(found) if isinstance(found, QueuedRequest) else self._of_filed(name, found)

    def _is_repeat(self, new: NewRequest) -> bool:
        if (found := self._find(new.name)) is None:
            return False
        name, known = found
        if isinstance(known, ErasureRequest) and known.state == "cancelled":
            raise ConflictError(f"erasure request {name} was cancelled. Choose another name.")
        if isinstance(known, QueuedRequest):
            same = known.request.essence == new.essence
            has_terms = known.request.due_days == new.due_days
        else:
            same = name == new.name and new.is_filed_as(self._fleet, known)
            # The originals of a closed request may have been deleted as an afterthought.
            deletes_alike = known.state == "closed" or known.deletion_asked == new.delete_originals
            has_terms = known.due_days == new.due_days and deletes_alike
        if not same:
            raise ConflictError(f"there is already an erasure request called {name}, which is not this one")
        if not has_terms:
            raise ConflictError(
                f"erasure request {name} has another due date, or other terms for its originals"
            )
        return True

    @contextmanager
    def _previewing(self) -> Iterator[None]:
        if not self._previews.acquire(timeout=PREVIEW_WAIT_SECONDS):
            raise NodeError("the edges are busy with other previews. Try again in a moment.")
        try:
            yield
        finally:
            self._previews.release()

    @contextmanager
    def _trying(self, new: NewRequest) -> Iterator[Fleet]:
        """Yields the nodes on which to try a request that has not been opened."""
        with self._previewing(), closing(Fleet(self._fleet.file)) as fleet, fleet.in_a_command():
            fleet.registry()  # Another coordinator may have used the name.
            if self._is_repeat(new):
                raise ConflictError(f"erasure request {new.name} has been opened already")
            yield fleet

    def preview(self, new: NewRequest) -> Preview:
        (new := new.reduced()).check()
        with self._trying(new) as fleet:
            return preview(fleet, new)

    def open(self, new: NewRequest) -> tuple[RequestView, bool]:
        """Queues a request, and returns it with whether it is new. The nodes need not be reachable."""
        (new := new.reduced()).check()
        if self._is_repeat(new):
            return self.request(new.name), False
        try:
            with self._trying(new) as fleet:
                check_against_the_edges(fleet, new)
        except (NodeError, IntegrityError, NewClassError):
            pass  # Its ids cannot be looked up now, and will be when it is filed.
        except InputError:
            if not self._is_repeat(new):
                raise
        with self._queueing:
            if is_new := not self._is_repeat(new):
                if len(self._queue) >= MOST_QUEUED:
                    raise NodeError(f"{MOST_QUEUED:,} requests are waiting to be filed, which is the limit")
                self._queue.put(QueuedRequest(format=1, request=new, time=now()))
        self._wait_for_filing(new.name)
        return self.request(new.name), is_new

    def _wait_for_filing(self, name: str) -> None:
        """Gives an idle worker a moment, so that the answer can say that the data is excluded already."""
        deadline, worker = time.monotonic() + FILING_WAIT_SECONDS, self._worker
        worker.task.wake()
        while time.monotonic() < deadline and self._queue.get(name):
            if worker.progress or name in worker.unfiled:
                return
            time.sleep(0.01)

    def cancel(self, name: str) -> RequestView:
        self._named(name)
        with self._worker.filing, Coordinator(self._fleet.file) as site:
            filed = site.fleet.registry().erasures.get(name)
            try:
                step_by_step.cancel(site, name)
            except InputError as error:
                raise ConflictError(str(error)) from error
            table, others = self._fleet.database.requests, self._known.open_erasures
            is_half_done = any(table.stage(other) not in ("filed", "excluded") for other in others)
            if filed and (self._worker.progress or is_half_done):  # Their run may have stopped at the change.
                self._worker.ask_for_run()
        if (now_known := self.request(name)).state != "cancelled":
            raise ConflictError(
                f"{name} is withdrawn. What now has that name is a command's, for other data."
            )
        return now_known

    def finish(self, name: str, delete_originals: bool) -> RequestView:
        """Asks the edges again what remains of a closed request, and may have them delete the originals."""
        if (state := self.request(name).state) != "closed":
            raise ConflictError(f"erasure request {name} is {state}, and only a closed one can be finished")
        if self._worker.progress:
            raise ConflictError("a run is under way. Try again when it has ended.")
        with holding_site_lock(self._fleet.folder, service=True), Coordinator(self._fleet.file) as site:
            follow_up.finish(site, name, delete_originals=delete_originals)
        return self.request(name)

    def records(self, name: str, previews: bool) -> Found:
        """Lists what the edges still have of a request. The previews are passed on, and stored nowhere."""
        if self.request(name).stage in ("queued", "cancelled"):
            raise ConflictError(f"no edge has erasure request {name} on its list")
        with self._previewing(), Coordinator(self._fleet.file) as site:
            return look_alikes.find(site, erasure=name, previews=previews)

    def decide(self, name: str, decision: Decision, samples: Sequence[str] | None) -> RequestView:
        if self.request(name).stage in ("queued", "cancelled"):
            raise ConflictError(f"no edge has erasure request {name} on its list")
        if self._worker.progress:
            raise ConflictError("a run is under way. Try again when it has ended.")
        with holding_site_lock(self._fleet.folder, service=True), Coordinator(self._fleet.file) as site:
            step_by_step.decide_on_samples(site, name, decision, samples)
        return self.request(name)

    def receipt(self, name: str) -> tuple[bytes, Checked]:
        """Returns the receipt of a closed request, if it passes its check, with what the check found."""
        if (state := self.request(name).state) != "closed":
            raise ConflictError(f"erasure request {name} is {state}, so it has no receipt")
        if not (path := stored_receipt(self._fleet, name)).exists():
            raise UnknownError(f"the receipt of {name} is not on this machine. Copy it to {path}.")
        self._fleet.keyring.follow()
        checked = check_content(content := path.read_bytes(), self._fleet.keyring.trust)
        filed = self._known.erasures[name]
        if not (found := checked.erasure) or (found.question.name, found.forget) != (name, filed.forget):
            raise IntegrityError(
                f"the receipt of {name} fails its check: {checked.problem or 'it is of another request'}"
            )
        return content, checked

    def has_new_model(self, name: str) -> bool:
        """Tells whether a model has been made without the request's data, which no cancellation undoes."""
        filed, versions = self._named(name), self._known.kept_or_marked_versions
        return isinstance(filed, ErasureRequest) and any(
            key != filed.before and name in (*known.without, *known.retrained_for)
            for key, known in versions.items()
        )

    def has_key(self, name: str) -> bool:
        filed = self._named(name)
        return isinstance(filed, ErasureRequest) and not filed.forget.classes and filed.contents is not None

    def receipt_key(self, name: str) -> str:
        self.receipt(name)
        samples = self._fleet.database.requests.samples(name)
        if not (samples and self.has_key(name)):
            raise UnknownError(f"the receipt of {name} has no key, since a class needs none")
        return f"{KEY_FORMAT}{samples.key}\n"
