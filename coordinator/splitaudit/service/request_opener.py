"""Takes new requests, repeats of them and corrections."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime

from splitaudit.cluster.fleet import Fleet
from splitaudit.requests.approvals import approvals_for
from splitaudit.requests.drafting import NewClassError
from splitaudit.requests.queue import (
    NewRequest,
    Preview,
    QueuedRequest,
    RequestQueue,
    check_against_the_edges,
    preview,
)
from splitaudit.service.refusals import ConflictError
from splitaudit.service.request_api import RequestApi
from splitaudit.service.request_reader import RequestReader
from splitaudit.service.views import RequestView
from splitaudit.service.worker import Worker
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.casework import Casework, Person, check_received
from splitaudit_common.evidence.version import ErasureRequest

MOST_QUEUED = 10_000
FILING_WAIT_SECONDS = 3


class RequestOpener:
    """Previews requests and puts them in the queue. The `Worker` files and erases them."""

    def __init__(self, fleet: Fleet, worker: Worker, reader: RequestReader, api: RequestApi) -> None:
        self._fleet, self._worker, self._reader, self._api = fleet, worker, reader, api
        self._queue, self._queueing = RequestQueue(fleet), threading.Lock()

    def _with_inherited_terms(self, new: NewRequest) -> NewRequest:
        """Gives a correction those terms of the request that it replaces which it does not name itself."""
        if not new.corrects:
            return new
        mistaken = self._reader.entry(new.corrects)
        check_received(new.received, mistaken.opened)
        terms = {"due_days": mistaken.due_days, "delete_originals": mistaken.deletion_asked}
        left_out = {term: value for term, value in terms.items() if term not in new.model_fields_set}
        return new.replacing(**left_out)

    def _checked(self, new: NewRequest) -> NewRequest:
        new = self._with_inherited_terms(new).reduced()
        new.check()
        return new

    def _is_repeat(self, new: NewRequest) -> bool:
        if (found := self._reader.find(new.name)) is None:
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

    def is_repeat(self, new: NewRequest) -> bool:
        return self._is_repeat(self._checked(new))

    @contextmanager
    def _trying(self, new: NewRequest) -> Iterator[Fleet]:
        """Yields the nodes on which to try a request that has not been opened."""
        with self._api.previewing(), closing(Fleet(self._fleet.file)) as fleet, fleet.in_a_command():
            fleet.registry()  # Another coordinator may have used the name.
            if self._is_repeat(new):
                raise ConflictError(f"erasure request {new.name} has been opened already")
            yield fleet

    def preview(self, new: NewRequest) -> Preview:
        new = self._checked(new)
        if new.corrects:
            self._reader.correctable(new.corrects)
        with self._trying(new) as fleet:
            return preview(fleet, new)

    def _casework_of(self, new: NewRequest, by: Person) -> Casework:
        """A correction keeps the dates of the request that it replaces, so that it buys no time."""
        earlier = Casework()
        if new.corrects:
            replaced = self._reader.correctable(new.corrects)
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
                    self._api.cancel(new.corrects)
            except ConflictError:
                if self._reader.request(new.corrects).state != "cancelled":
                    self._queue.remove(new.name)
                    raise

    def open(self, new: NewRequest, by: Person) -> tuple[RequestView, bool]:
        """Queues a request, and returns it with whether it is new. The nodes need not be reachable."""
        new = self._checked(new)
        if self._is_repeat(new):
            return self._reader.request(new.name), False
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
        return self._reader.request(new.name), is_new

    def _wait_for_filing(self, name: str) -> None:
        """Gives an idle worker a moment, so that the answer can say that the data is excluded already."""
        deadline, worker = time.monotonic() + FILING_WAIT_SECONDS, self._worker
        worker.task.wake()
        while time.monotonic() < deadline and self._queue.get(name):
            if worker.progress or name in worker.unfiled:
                return
            time.sleep(0.01)
