"""What the service changes, one thing at a time: it files requests, erases, and catches edges up."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure.filing import file_queued
from splitaudit.erasure.options import ErasureOptions
from splitaudit.erasure.pipeline import carry_out
from splitaudit.erasure.watch import one_round
from splitaudit.reports.outcomes import Erased, Round
from splitaudit.requests.notes import leave_notes_now
from splitaudit.requests.queue import RequestQueue
from splitaudit.requests.restore_sync import hold_on
from splitaudit.service.periodic_task import PeriodicTask
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError, NodeError, SplitAuditError, listing

logger = logging.getLogger("splitaudit.service")
FIRST_PAUSE, LONGEST_PAUSE = 2, 60  # The seconds before work that a node's absence stopped is tried again.


class _Schedule(Document):
    format: Literal[1]
    last: float  # When the last run that came to an end had begun.
    asked: float = 0  # When somebody last asked for a run.
    awaited: tuple[str, ...] = ()  # The last run lacked these nodes.
    waiting: tuple[str, ...] = ()  # It left these requests open for want of them.


class Unfiled(NamedTuple):
    """Says why a queued request could not be filed, and when that is tried again."""

    cause: str
    retry_at: float
    needs_correction: bool = False


class Worker:
    """The one thread of the service that changes the site, so that no new request can spoil a retrain."""

    def __init__(
        self, fleet: Fleet, every: float, options: Mapping[str, Any], changed: Callable[[], None]
    ) -> None:
        ErasureOptions.of(**options)  # A mistake must show at the start, and not at the first run.
        self._fleet, self._every, self._options, self._changed = fleet, every, options, changed
        self._queue, self._noting = RequestQueue(fleet), threading.Lock()
        self._schedule = fleet.database.service.get(_Schedule, "schedule") or _Schedule(
            format=1, last=time.time()
        )
        self._save_schedule()
        self.filing = threading.RLock()  # It is held while a request leaves the queue.
        self.unfiled: dict[str, Unfiled] = {}
        self.progress: tuple[str, float] | None = None  # The stage and share of a run that is under way.
        self.outcome, self.fault = Erased(), ""  # The last run's result, or the error that stopped it.
        self._not_before, self._pause = 0.0, FIRST_PAUSE
        self._behind = self._rebuilding = self._lacks_notes = False
        self._present: set[str] = set()
        self.absent: tuple[str, ...] = ()  # These nodes were away at the last attestation.
        self.task = PeriodicTask(self._work)

    def _save_schedule(self, **changes: object) -> None:
        with self._noting:
            schedule = self._schedule.replacing(**changes)
            self._fleet.database.service.put("schedule", schedule)
            self._schedule = schedule

    def _clamp_future_times(self) -> None:
        """Brings back any time that a fast clock has left in the future, where it would hold up every run."""
        now, schedule = time.time(), self._schedule
        if max(schedule.last, schedule.asked) > now:
            was_asked = schedule.asked > schedule.last
            self._save_schedule(last=min(schedule.last, now - 1), asked=now if was_asked else 0)
        self._not_before = min(self._not_before, now + LONGEST_PAUSE)
        for name, stuck in list(self.unfiled.items()):
            self.unfiled[name] = stuck._replace(retry_at=min(stuck.retry_at, now + LONGEST_PAUSE))

    @property
    def next_run(self) -> float | None:
        schedule = self._schedule
        if schedule.asked > schedule.last:
            return max(schedule.asked, self._not_before)
        return max(schedule.last + self._every, self._not_before) if self._every else None

    @property
    def is_retrying(self) -> bool:
        """Tells whether the last run was stopped by a node, and will be tried again."""
        return self._pause > FIRST_PAUSE

    def ask_for_run(self) -> None:
        """Asks for a run as soon as possible. That is stored, so that it outlives a restart."""
        self._clamp_future_times()
        self._save_schedule(asked=time.time())
        self._not_before, self.unfiled = 0, {}
        self.task.wake()

    def notice(self, found: Round) -> None:
        """Takes from an attestation whether edges must catch up, or a restored site needs its model again."""
        self.absent = tuple(found.status.away) if found.status else ()
        if not ((status := found.status) and status.registry):
            return
        is_back = set(self._schedule.awaited).intersection(status.everyone).difference(status.away)
        still_open = self._fleet.database.registry.open_erasures.keys() & self._schedule.waiting
        if is_back and still_open and not self.progress:
            self._save_schedule(asked=time.time(), awaited=())
        registry, confirming = (
            self._fleet.database.registry,
            self._fleet.database.requests.at_stage("confirming"),
        )
        self._behind = bool((status.version and status.behind()) or status.untold or confirming)
        if set(status.everyone) - self._present:  # A node that was away may have missed a backup's notes.
            self._lacks_notes = True
        self._present = set(status.everyone)
        stopped = registry.site.restored and not status.version
        if stopped and not (self._rebuilding or hold_on(self._fleet, registry, registry.open_erasures)):
            self._rebuilding = True
            self.ask_for_run()

    def _file_all(self) -> bool:
        """Files the queued requests, and returns whether the nodes could be asked. None is ever dropped."""
        names = [each.request.name for each in self._queue.all()]
        for name in (n for n in names if self.unfiled.get(n, Unfiled("", 0)).retry_at <= time.time()):
            try:
                with (
                    holding_site_lock(self._fleet.folder, service=True),
                    self.filing,
                    Coordinator(self._fleet.file) as site,
                ):
                    if taken := self._queue.get(name):
                        file_queued(site, taken)
                        logger.info(f"Opened erasure request {name}.")
                self.unfiled.pop(name, None)
            except NodeError as error:
                self.unfiled = self.unfiled | dict.fromkeys(
                    names, Unfiled(str(error), time.time() + FIRST_PAUSE)
                )
                return False
            except SplitAuditError as error:
                self.unfiled[name] = Unfiled(
                    str(error), time.time() + LONGEST_PAUSE, isinstance(error, InputError)
                )
        return True

    def _report(self, label: str, share: float) -> None:
        self.progress = label, share

    def _note_the_end(self, began: float) -> None:
        waiting = [name for name, steps in self.outcome.open.items() if any(s.step == "away" for s in steps)]
        if waiting:  # A node that attests and still fails must not keep the worker busy.
            self._not_before = time.time() + FIRST_PAUSE
        self._save_schedule(last=began, waiting=waiting, awaited=sorted({*self.outcome.away, *self.absent}))

    def _run(self, began: float) -> None:
        try:
            with Coordinator(self._fleet.file, self._report) as site:
                if (registry := site.fleet.registry()).open_erasures or (
                    self._rebuilding and registry.site.restored
                ):
                    self.progress = "Starting", 0
                    with holding_site_lock(self._fleet.folder, service=True):
                        self.outcome = carry_out(site, ErasureOptions.of(**self._options))
                    if self.outcome.closed:
                        logger.info(f"Closed erasure request {listing(self.outcome.closed)}.")
                    if self.outcome.held_back:
                        logger.warning("A new version was held back. Each open request's page says why.")
                    self._changed()
                else:
                    self.outcome = Erased()
            self.fault, self._pause = "", FIRST_PAUSE
        except SplitAuditError as error:
            if str(error) != self.fault:
                logger.warning(f"The erasure run stopped: {error}")
            self.fault = str(error)
            if isinstance(error, NodeError):  # Any other error needs a person.
                self._not_before, self._pause = time.time() + self._pause, min(2 * self._pause, LONGEST_PAUSE)
                return
            self._pause = FIRST_PAUSE
        finally:
            self.progress = None
        self._note_the_end(began)

    def _catch_up(self) -> None:
        self._behind = False
        with holding_site_lock(self._fleet.folder, service=True):
            done = one_round(self._fleet.file, catch_up=True)
        if done.caught_up or done.closed:
            logger.info("; ".join(done.lines[: len(done.caught_up) + len(done.closed)]))
            self._changed()

    def _work(self) -> float:
        """Does what is due, and returns the seconds until it is to be called again."""
        self._clamp_future_times()
        # The time is read before filing, so that a run takes every request that came before it was due.
        began, due = time.time(), self.next_run
        pausing = any(0 < stuck.retry_at - began <= FIRST_PAUSE for stuck in self.unfiled.values())
        if self._file_all() and not pausing and due is not None and due <= began:
            self._run(began)
        if self._lacks_notes:
            self._lacks_notes = False
            leave_notes_now(self._fleet.file)
        if self._behind:
            self._catch_up()
        return 1
