"""Takes a backup every so often. It deletes none, since only a person can say that every copy is gone."""

import logging
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal, NamedTuple

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.recovery.backup import backup
from splitaudit.workflows.coordinator import Coordinator
from splitaudit_common.documents import Document
from splitaudit_common.errors import SplitAuditError

logger = logging.getLogger("splitaudit.service")
LONGEST_PAUSE = 60


class BackupPlan(NamedTuple):
    folder: Path
    every: float
    key_file: Path | None


class _Taken(Document):
    format: Literal[1]
    last: float


class BackupSchedule:
    def __init__(self, fleet: Fleet, plan: BackupPlan) -> None:
        self._fleet, self._plan, self.fault = fleet, plan, ""

    def take_if_due(self) -> float:
        """Returns the seconds until it is to be called again."""
        fleet, plan = self._fleet, self._plan
        taken = fleet.database.service.get(_Taken, "backups")
        if taken and 0 <= (age := time.time() - taken.last) < plan.every:
            return min(plan.every - age, LONGEST_PAUSE)
        try:
            with holding_site_lock(fleet.folder, service=True), Coordinator(fleet.file) as site:
                file = plan.folder / f"site-{datetime.now(timezone.utc):%Y%m%dT%H%M%SZ}.backup"
                backup(site, file, plan.key_file)
        except (SplitAuditError, OSError) as error:
            if (fault := f"No backup could be taken, and it will be tried again: {error}") != self.fault:
                logger.warning(fault)
            self.fault = fault
        else:
            fleet.database.service.put("backups", _Taken(format=1, last=time.time()))
            logger.info(f"Wrote the backup {file}.")
            self.fault = ""
        return min(plan.every, LONGEST_PAUSE)
