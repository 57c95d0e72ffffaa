"""`watch`: one attestation after another, each with the site's file read afresh."""

import time
from collections.abc import Iterator
from pathlib import Path

from splitaudit.erasure.commands import collect_confirmations
from splitaudit.reports.outcomes import Round
from splitaudit.workflows import rollout
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date
from splitaudit.workflows.status import status
from splitaudit_common.errors import SplitAuditError


def watch(site_file: Path, every: float, catch_up: bool = False) -> Iterator[Round]:
    with Coordinator(site_file):  # A file that is wrong from the start is an error.
        pass
    while True:
        due = time.monotonic() + every
        yield one_round(site_file, catch_up)
        time.sleep(max(0, due - time.monotonic()))


def one_round(site_file: Path, catch_up: bool) -> Round:
    found = None
    try:
        with Coordinator(site_file) as site:
            found = status(site)
            behind, confirming = found.behind(), site.fleet.database.requests.at_stage("confirming")
            if not (catch_up and (behind or confirming or found.untold)):
                return Round(time.time(), found)
            if found.untold:
                bring_up_to_date(site)
            closed = collect_confirmations(site, found.everyone).closed
            if behind:
                rollout.catch_up(site)
            found = status(site)
            moved = tuple(edge for edge in behind if edge in found.nodes and edge not in found.behind())
            return Round(time.time(), found, moved, closed=closed)
    except SplitAuditError as error:  # A watcher must report an error, and not stop.
        return Round(time.time(), found, error=error)
