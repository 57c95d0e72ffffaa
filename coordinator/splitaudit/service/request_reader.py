"""Reads the requests and their receipts as last seen, so that the pages need no server."""

from contextlib import suppress
from datetime import datetime

from splitaudit.cluster.fleet import Fleet
from splitaudit.inputs.records import Records
from splitaudit.reports.checking import Checked, check_content
from splitaudit.reports.coverage import KEY_FORMAT
from splitaudit.requests.closing import stored_receipt
from splitaudit.requests.forget_sets import what_it_names
from splitaudit.requests.queue import (
    QueuedRequest,
    RequestQueue,
)
from splitaudit.service.refusals import ConflictError, UnknownError
from splitaudit.service.views import RequestView
from splitaudit.service.waiting import Waiting, for_a_person, in_the_queue, once_filed
from splitaudit.service.worker import Worker
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.version import ErasureRequest


class RequestReader:
    """Looks requests up in the queue and in the coordinator's copy of the registry. It changes nothing."""

    def __init__(self, fleet: Fleet, worker: Worker) -> None:
        self._fleet, self._worker, self._queue = fleet, worker, RequestQueue(fleet)
        self._known = fleet.database.registry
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

    def find(self, name: str) -> tuple[str, QueuedRequest | ErasureRequest] | None:
        """Finds a request by its name in any letter case. As in `requests`, the queue is read first."""
        if queued := self._queue.get(name):
            return queued.request.name, queued
        filed = self._known.request_in_any_case(name)
        return (filed, self._known.erasures[filed]) if filed else None

    def named(self, name: str) -> QueuedRequest | ErasureRequest:
        found = None
        with suppress(InputError):  # No request can have that name.
            found = self.find(name)
        if not found or found[0] != name:
            raise UnknownError(f"there is no erasure request {name!r:.80}")
        return found[1]

    def entry(self, name: str) -> ErasureRequest:
        """Returns a request in the registry's form, even if it is still queued."""
        found = self.named(name)
        return found.as_request if isinstance(found, QueuedRequest) else found

    def request(self, name: str) -> RequestView:
        found = self.named(name)
        return self._of_queued(found) if isinstance(found, QueuedRequest) else self._of_filed(name, found)

    def correctable(self, name: str) -> ErasureRequest:
        """Returns a request in whose place another may be opened."""
        request = self.entry(name)
        if request.state != "open" or request.delete_originals:
            raise ConflictError(f"erasure request {name} has gone too far to be corrected")
        if request.casework.legal_hold:
            raise ConflictError(f"{name} is on legal hold, which must be released first")
        return request

    def as_given(self, name: str) -> Records:
        """Returns the ids that an open request lists, for an officer who is to correct them."""
        if isinstance(found := self.named(name), QueuedRequest):
            return Records(found.request.records or (), found.request.column)
        listed = self._fleet.database.requests.ids(name)
        return Records(listed.ids if listed else ())

    def receipt(self, name: str) -> tuple[bytes, Checked]:
        """Returns the receipt of a closed request, if it passes its check, with what the check found."""
        if (state := self.request(name).state) != "closed":
            raise ConflictError(f"erasure request {name} is {state}, so it has no receipt")
        self._fleet.keyring.follow()  # A key that has only just been replaced may have signed it.
        if not (path := stored_receipt(self._fleet, name)).exists():
            raise UnknownError(f"the receipt of {name} is not on this machine. Copy it to {path}.")
        checked = check_content(content := path.read_bytes(), self._fleet.keyring.trust)
        filed = self._known.erasures[name]
        if not (found := checked.erasure) or (found.question.name, found.forget) != (name, filed.forget):
            raise IntegrityError(
                f"the receipt of {name} fails its check: {checked.problem or 'it is of another request'}"
            )
        return content, checked

    def has_new_model(self, name: str) -> bool:
        """Tells whether a model has been made without the request's data, which no cancellation undoes."""
        filed, versions = self.named(name), self._known.kept_or_marked_versions
        return isinstance(filed, ErasureRequest) and any(
            key != filed.before and name in (*known.without, *known.retrained_for)
            for key, known in versions.items()
        )

    def has_key(self, name: str) -> bool:
        filed = self.named(name)
        return isinstance(filed, ErasureRequest) and not filed.forget.classes and filed.contents is not None

    def receipt_key(self, name: str) -> str:
        self.receipt(name)
        samples = self._fleet.database.requests.samples(name)
        if not (samples and self.has_key(name)):
            raise UnknownError(f"the receipt of {name} has no key, since a class needs none")
        return f"{KEY_FORMAT}{samples.key}\n"
