"""The service's requests: it takes, lists and cancels them, and hands their receipts over."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure import casework, follow_up, look_alikes, step_by_step
from splitaudit.inputs.records import Records
from splitaudit.reports.checking import Checked, check_content
from splitaudit.reports.coverage import KEY_FORMAT
from splitaudit.reports.outcomes import Found
from splitaudit.requests.approvals import approvals_for
from splitaudit.requests.closing import stored_receipt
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
from splitaudit.service.waiting import Waiting, for_a_person, in_the_queue, once_filed
from splitaudit.service.worker import Worker
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.casework import Casework, Person, check_received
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

    def _view(self, name: str, request: ErasureRequest, what: str, waiting: Waiting) -> RequestView:
        waiting = (request.is_outstanding and for_a_person(request.casework)) or waiting
        return RequestView(
            name=name,
            state=request.state,
            stage=self._fleet.database.requests.stage(name),
            what=what,
            opened=datetime.fromisoformat(request.opened),
            due=request.due,
            closed=datetime.fromisoformat(request.closed) if request.closed else None,
            late=request.was_late,
            delete_originals=request.deletion_asked,
            deleting=request.delete_originals,
            excluded=request.state != "cancelled",
            complete=request.is_complete,
            remains=request.remains or (),
            tested=request.tested,
            carried=request.carried,
            waiting_for=waiting.sentence,
            cause=waiting.cause,
            casework=request.casework,
        )

    def _of_queued(self, queued: QueuedRequest) -> RequestView:
        new = queued.request
        view = self._view(new.name, queued.as_request, new.what, in_the_queue(self._worker, new.name))
        return view.replacing(stage="queued", excluded=False)  # A filed request may have the same name.

    def _of_filed(self, name: str, filed: ErasureRequest) -> RequestView:
        waiting = once_filed(self._fleet, self._worker, name) if filed.state == "open" else Waiting()
        return self._view(name, filed, what_it_names(self._fleet, name, filed, self.classes), waiting)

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
        if not known.casework.agrees_with(new.received, new.reference, new.corrects):
            raise ConflictError(
                f"erasure request {name} was opened with another date, reference or correction"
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
        new = self._checked(new)
        if new.corrects:
            self.correctable(new.corrects)
        with self._trying(new) as fleet:
            return preview(fleet, new)

    def correctable(self, name: str) -> ErasureRequest:
        """Returns a request in whose place another may be opened."""
        found = self._named(name)
        request = found.as_request if isinstance(found, QueuedRequest) else found
        if request.state != "open" or request.delete_originals:
            raise ConflictError(f"erasure request {name} has gone too far to be corrected")
        if request.casework.legal_hold:
            raise ConflictError(f"{name} is on legal hold, which must be released first")
        return request

    def as_given(self, name: str) -> Records:
        """Returns the ids that an open request lists, for an officer who is to correct them."""
        if isinstance(found := self._named(name), QueuedRequest):
            return Records(found.request.records or (), found.request.column)
        listed = self._fleet.database.requests.ids(name)
        return Records(listed.ids if listed else ())

    def _with_inherited_terms(self, new: NewRequest) -> NewRequest:
        """Gives a correction those terms of the request that it replaces which it does not name itself."""
        if not new.corrects:
            return new
        found = self._named(new.corrects)
        mistaken = found.as_request if isinstance(found, QueuedRequest) else found
        check_received(new.received, mistaken.opened)
        terms = {"due_days": mistaken.due_days, "delete_originals": mistaken.deletion_asked}
        return new.replacing(
            **{term: value for term, value in terms.items() if term not in new.model_fields_set}
        )

    def _checked(self, new: NewRequest) -> NewRequest:
        (new := self._with_inherited_terms(new).reduced()).check()
        return new

    def is_repeat(self, new: NewRequest) -> bool:
        return self._is_repeat(self._checked(new))

    def _casework_of(self, new: NewRequest, by: Person) -> Casework:
        """A correction keeps the dates of the request that it replaces, so that it buys no time."""
        earlier = Casework()
        if new.corrects:
            replaced = self.correctable(new.corrects)
            opened_on = datetime.fromisoformat(replaced.opened).date()
            earlier = replaced.casework.replacing(received=replaced.casework.received or opened_on)
        return earlier.replacing(
            received=new.received or earlier.received,
            reference=new.reference or earlier.reference,
            corrects=new.corrects,
            approvals=approvals_for(self._fleet, "the request", by),
        )

    def _enqueue(self, new: NewRequest, by: Person) -> None:
        if len(self._queue) >= MOST_QUEUED:
            raise NodeError(f"{MOST_QUEUED:,} requests are waiting to be filed, which is the limit")
        self._queue.put(QueuedRequest(format=1, request=new, time=now(), casework=self._casework_of(new, by)))

    def _replace(self, new: NewRequest, by: Person) -> None:
        """Queues a correction, and cancels the mistake at once, since a run may be at work on it.

        If the server cannot be asked, or this process dies, filing the correction cancels the mistake.
        """
        with self._worker.filing:
            self._enqueue(new, by)
            try:
                with suppress(NodeError):
                    self.cancel(new.corrects)
            except ConflictError:
                if self.request(new.corrects).state != "cancelled":
                    self._queue.remove(new.name)
                    raise

    def open(self, new: NewRequest, by: Person) -> tuple[RequestView, bool]:
        """Queues a request, and returns it with whether it is new. The nodes need not be reachable."""
        new = self._checked(new)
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
                (self._replace if new.corrects else self._enqueue)(new, by)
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

    def note(self, name: str, work: Callable[[Coordinator, str], object]) -> RequestView:
        """Does some casework on a request, such as `casework.release`. That may happen during a run."""
        self._named(name)
        with self._worker.filing, Coordinator(self._fleet.file) as site:
            try:
                work(site, name)
            except InputError as error:
                raise ConflictError(str(error)) from error
        return self.request(name)

    @contextmanager
    def _between_runs(self) -> Iterator[None]:
        if self._worker.progress:
            raise ConflictError("a run is under way. Try again when it has ended.")
        with holding_site_lock(self._fleet.folder, service=True):
            yield

    def approve(self, name: str, delete_originals: bool, by: Person) -> RequestView:
        request = self.request(name)
        needs_edges = request.state == "closed" or any(
            entry.look_alikes for entry in request.casework.awaited
        )
        with self._between_runs() if needs_edges else nullcontext():
            return self.note(name, partial(casework.approve, delete_originals=delete_originals, by=by))

    def finish(self, name: str, delete_originals: bool, by: Person) -> RequestView:
        """Asks the edges again what remains of a closed request, and may have them delete the originals."""
        if (state := self.request(name).state) != "closed":
            raise ConflictError(f"erasure request {name} is {state}, and only a closed one can be finished")
        with self._between_runs(), Coordinator(self._fleet.file) as site:
            follow_up.finish(site, name, delete_originals=delete_originals, by=by)
        return self.request(name)

    def records(self, name: str, previews: bool) -> Found:
        """Lists what the edges still have of a request. The previews are passed on, and stored nowhere."""
        if self.request(name).stage in ("queued", "cancelled"):
            raise ConflictError(f"no edge has erasure request {name} on its list")
        with self._previewing(), Coordinator(self._fleet.file) as site:
            return look_alikes.find(site, erasure=name, previews=previews)

    def decide(self, name: str, decision: Decision, samples: Sequence[str] | None, by: Person) -> RequestView:
        if self.request(name).stage in ("queued", "cancelled"):
            raise ConflictError(f"no edge has erasure request {name} on its list")
        with self._between_runs(), Coordinator(self._fleet.file) as site:
            step_by_step.decide_on_samples(site, name, decision, samples, by)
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
