"""What an officer does with a request once it has been opened."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure import casework, follow_up, look_alikes, step_by_step
from splitaudit.reports.outcomes import Found
from splitaudit.service.refusals import ConflictError
from splitaudit.service.request_reader import RequestReader
from splitaudit.service.views import RequestView
from splitaudit.service.worker import Worker
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.casework import Person
from splitaudit_common.evidence.requests import Decision

PREVIEWS_AT_ONCE = 2  # A node takes only eight commands at once.
PREVIEW_WAIT_SECONDS = 15


class RequestApi:
    """Runs the commands that change one request, in turn with the `Worker` where they would disturb it."""

    def __init__(self, fleet: Fleet, worker: Worker, reader: RequestReader) -> None:
        self._fleet, self._worker, self._reader = fleet, worker, reader
        self._previews = threading.Semaphore(PREVIEWS_AT_ONCE)

    @contextmanager
    def previewing(self) -> Iterator[None]:
        if not self._previews.acquire(timeout=PREVIEW_WAIT_SECONDS):
            raise NodeError("the edges are busy with other previews. Try again in a moment.")
        try:
            yield
        finally:
            self._previews.release()

    @contextmanager
    def _between_runs(self) -> Iterator[None]:
        if self._worker.progress:
            raise ConflictError("a run is under way. Try again when it has ended.")
        with holding_site_lock(self._fleet.folder, service=True):
            yield

    def cancel(self, name: str) -> RequestView:
        self._reader.named(name)
        with self._worker.filing, Coordinator(self._fleet.file) as site:
            filed = site.fleet.registry().erasures.get(name)
            try:
                step_by_step.cancel(site, name)
            except InputError as error:
                raise ConflictError(str(error)) from error
            table, others = self._fleet.database.requests, self._fleet.database.registry.open_erasures
            is_half_done = any(table.stage(other) not in ("filed", "excluded") for other in others)
            if filed and (self._worker.progress or is_half_done):  # Their run may have stopped at the change.
                self._worker.ask_for_run()
        if (now_known := self._reader.request(name)).state != "cancelled":
            raise ConflictError(
                f"{name} is withdrawn. What now has that name is a command's, for other data."
            )
        return now_known

    def note(self, name: str, work: Callable[[Coordinator, str], object]) -> RequestView:
        """Does some casework on a request, such as `casework.release`. That may happen during a run."""
        self._reader.named(name)
        with self._worker.filing, Coordinator(self._fleet.file) as site:
            try:
                work(site, name)
            except InputError as error:
                raise ConflictError(str(error)) from error
        return self._reader.request(name)

    def approve(self, name: str, delete_originals: bool, by: Person) -> RequestView:
        request = self._reader.request(name)
        needs_edges = request.state == "closed" or any(
            entry.look_alikes for entry in request.casework.awaited
        )
        with self._between_runs() if needs_edges else nullcontext():
            return self.note(name, partial(casework.approve, delete_originals=delete_originals, by=by))

    def finish(self, name: str, delete_originals: bool, by: Person) -> RequestView:
        """Asks the edges again what remains of a closed request, and may have them delete the originals."""
        if (state := self._reader.request(name).state) != "closed":
            raise ConflictError(f"erasure request {name} is {state}, and only a closed one can be finished")
        with self._between_runs(), Coordinator(self._fleet.file) as site:
            follow_up.finish(site, name, delete_originals=delete_originals, by=by)
        return self._reader.request(name)

    def records(self, name: str, previews: bool) -> Found:
        """Lists what the edges still have of a request. The previews are passed on, and stored nowhere."""
        if self._reader.request(name).stage in ("queued", "cancelled"):
            raise ConflictError(f"no edge has erasure request {name} on its list")
        with self.previewing(), Coordinator(self._fleet.file) as site:
            return look_alikes.find(site, erasure=name, previews=previews)

    def decide(self, name: str, decision: Decision, samples: Sequence[str] | None, by: Person) -> RequestView:
        if self._reader.request(name).stage in ("queued", "cancelled"):
            raise ConflictError(f"no edge has erasure request {name} on its list")
        with self._between_runs(), Coordinator(self._fleet.file) as site:
            step_by_step.decide_on_samples(site, name, decision, samples, by)
        return self._reader.request(name)
