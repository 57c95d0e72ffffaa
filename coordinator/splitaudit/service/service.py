"""Puts the service's parts together, for one site."""

import fcntl
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from splitaudit.cluster.fleet import Fleet
from splitaudit.provision.identity.replacing import renew_own_if_due
from splitaudit.reports.metrics import Metrics
from splitaudit.reports.outcomes import Round, Versions
from splitaudit.service.backup_schedule import BackupPlan, BackupSchedule
from splitaudit.service.periodic_task import PeriodicTask
from splitaudit.service.request_api import RequestApi
from splitaudit.service.request_opener import RequestOpener
from splitaudit.service.request_reader import RequestReader
from splitaudit.service.tokens import own_folder
from splitaudit.service.views import RunStatus, SiteView, nodes_of
from splitaudit.service.watcher import Watcher
from splitaudit.service.webhooks import Webhooks
from splitaudit.service.worker import Worker
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError
from splitaudit_common.files import locked

LONGEST_SECONDS = 366 * 24 * 3600
STUCK_SECONDS = 900  # A round of attestation that is this late is taken to hang.


def _date(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(int(seconds), timezone.utc) if seconds else None


class Service:
    """Runs threads that attest, change the site, send webhooks and take backups."""

    def __init__(
        self,
        site: Path,
        attest_every: float,
        erase_every: float,
        erase_options: Mapping[str, Any],
        webhook: tuple[str, str] | None = None,
        backups: BackupPlan | None = None,
    ) -> None:
        """`webhook` is an address and a secret. `erase_options` are those of `erasure run`."""
        if not (0 < attest_every <= LONGEST_SECONDS and 0 <= erase_every <= LONGEST_SECONDS):
            raise InputError(
                "--attest-every and --erase-every take seconds, up to a year. Only the second may be 0."
            )
        if backups and not 1 <= backups.every <= LONGEST_SECONDS:
            raise InputError("--backup-every takes seconds, from one up to a year")
        lock = own_folder(site) / "lock"
        self._held, self._started = ExitStack(), time.time()
        try:
            self._held.enter_context(locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError as error:
            raise InputError(f"a service is already running on {site}") from error
        # The certificate may have expired while the service was off. If this fails, each round says so.
        with suppress(InputError):
            renew_own_if_due(site)
        self.fleet, self.metrics = Fleet(site), Metrics()
        self._webhooks = Webhooks(self.fleet.database, *webhook) if webhook else None
        self._watcher = Watcher(self.fleet.file, attest_every, self._after_round)
        self.worker = Worker(self.fleet, erase_every, erase_options, self._watcher.task.wake)
        self.reader = RequestReader(self.fleet, self.worker)
        self.requests = RequestApi(self.fleet, self.worker, self.reader)
        self.opener = RequestOpener(self.fleet, self.worker, self.reader, self.requests)
        self._sender = PeriodicTask(self._send)
        self._backups = backups and BackupSchedule(self.fleet, backups)
        self._tasks = [self._watcher.task, self.worker.task, self._sender]
        self._tasks += [PeriodicTask(self._backups.take_if_due)] if self._backups else []

    def start(self) -> None:
        for task in self._tasks:
            task.start()

    def _send(self) -> float:
        if self._webhooks:
            self._webhooks.send_due()
        return 1

    def _after_round(self, found: Round) -> None:
        self.metrics.last = found
        if found.status and SERVER in found.status.nodes:
            self.reader.classes = found.status.nodes[SERVER].measurement.classes
        if self._webhooks:
            self._webhooks.notice(found.status)
        self.worker.notice(found)

    @property
    def is_healthy(self) -> bool:
        """Whether this process works, whatever the nodes do."""
        return time.time() < max(self._started, self._watcher.last.time) + self._watcher.every + STUCK_SECONDS

    def erasing(self) -> RunStatus:
        doing, share = self.worker.progress or (None, None)
        next_run, fault = _date(self.worker.next_run), self.worker.fault or None
        return RunStatus(running=doing is not None, doing=doing, share=share, next_run=next_run, fault=fault)

    def status(self) -> SiteView:
        found = self._watcher.latest()
        status = found.status
        own = (
            *self._watcher.upkeep,
            *(each.fault for each in self._tasks),
            self._backups and self._backups.fault,
            self._webhooks and self._webhooks.fault,
        )
        return SiteView(
            checked=_date(found.time),
            coherent=bool(status and status.coherent and self.is_healthy),
            version=status.version if status else None,
            nodes=nodes_of(status, self.fleet.replicas) if status else (),
            away=status.away if status else {},
            problems=tuple(status.problems)
            if status
            else (str(found.error or "The nodes have yet to answer."),),
            warnings=(
                *(status.own_warnings + status.data_warnings(with_names=False) if status else ()),
                *(each for each in own if each),
            ),
            erasing=self.erasing(),
        )

    def versions(self) -> Versions:
        registry = self.fleet.registry()
        return Versions(live=self.status().version, versions=dict(registry.versions), tags=registry.site.tags)

    def versions_as_last_seen(self) -> Versions:
        """Asks no node, so that an auditor can have the evidence while the server is away."""
        registry, status = self.fleet.database.registry, self._watcher.last.status
        return Versions(
            live=status and status.version, versions=dict(registry.versions), tags=registry.site.tags
        )

    def ca(self) -> bytes:
        self.fleet.keyring.follow()
        return self.fleet.keyring.trust.pem()
