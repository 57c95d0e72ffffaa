"""Attests on a schedule, and keeps the certificates fresh. It waits for no retrain."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from splitaudit.cluster.config import SiteConfig
from splitaudit.erasure.watch import one_round
from splitaudit.provision.identity.replacing import keep_current, renew_own_if_due
from splitaudit.reports.outcomes import Round
from splitaudit.service.periodic_task import PeriodicTask
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import SplitAuditError

logger = logging.getLogger("splitaudit.service")
QUICK_SECONDS = 3
UNWELL_SECONDS = 10  # The longest pause between rounds while the server cannot be asked.


class Watcher:
    """Attests the site at least once in `every` seconds, and gives each round to `then`."""

    def __init__(self, site_file: Path, every: float, then: Callable[[Round], None]) -> None:
        self._file, self.every, self._then = site_file, every, then
        self.last, self.began, self.upkeep = Round(0, None), 0.0, list[str]()
        self._done, self._said = threading.Condition(), list[str]()
        self.task = PeriodicTask(self._round)

    def latest(self) -> Round:
        """Returns a new round of attestation if the last one was quick, and otherwise that last one."""
        with self._done:
            if self.last.time - self.began < QUICK_SECONDS:
                asked = time.time()
                self.task.wake()
                self._done.wait_for(lambda: self.began > asked, 3 * QUICK_SECONDS)
            return self.last

    def _renew(self, found: Round) -> list[str]:
        """Renews the nodes' certificates and keys that are due, and returns what could not be done."""
        if not (found.status and found.status.registry):
            return []
        done = keep_current(self._file, found.status.certificates)
        if done and done.renewed:
            logger.info(f"Renewed the certificate of {', '.join(done.renewed)}.")
        if done and done.replaced:
            logger.info(f"Replaced the key of {', '.join(done.replaced)}. Take a new backup.")
        return [f"A key or certificate is waiting: {why}" for why in (done.waiting.values() if done else ())]

    def _round(self) -> float:
        began, upkeep = time.time(), []
        try:
            renew_own_if_due(self._file)
        except SplitAuditError as error:
            upkeep.append(f"The coordinator's certificate cannot be renewed: {error}")
        found = one_round(self._file, catch_up=False)
        with self._done:
            self.last, self.began = found, began
            self._done.notify_all()
        try:
            upkeep += self._renew(found)
        except SplitAuditError as error:
            upkeep.append(f"Certificates cannot be renewed: {error}")
        lines, self.upkeep = [*found.lines, *upkeep], upkeep
        for line in (each for each in lines if each not in self._said):
            logger.info(line)
        self._said = lines
        self._then(found)
        pauses = [self.every, read_toml(SiteConfig, self._file).lifetime.total_seconds() / 8]
        pauses += [] if found.status and found.status.registry else [UNWELL_SECONDS]
        return min(pauses) - max(0, time.time() - began)  # The clock may have been put back meanwhile.
