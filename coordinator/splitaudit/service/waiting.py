"""Says what a request is waiting for, in a privacy officer's words."""

from datetime import datetime, timezone
from typing import NamedTuple

from splitaudit.cluster.fleet import Fleet
from splitaudit.judging.results import PendingStep
from splitaudit.requests.confirmation import unconfirmed_by
from splitaudit.service.worker import Worker
from splitaudit_common.errors import listing
from splitaudit_common.evidence.casework import Casework

_DECISIONS = {
    "correction": "An officer to correct it, since an id matches no record, or more than one.",
    "decision": "An officer to decide on its look-alikes, of which there are many.",
    "relocation": "An engineer to say where its records are now, since the table that held them has changed.",
}


class Waiting(NamedTuple):
    sentence: str | None = None
    cause: str | None = None  # This is for an engineer, and may name records and commands.


def for_a_person(casework: Casework) -> Waiting | None:
    if casework.legal_hold:
        return Waiting("An officer to release the legal hold.")
    if awaited := casework.awaited:
        return Waiting(f"An officer other than {awaited[0].asked_by.name} to approve {awaited[0].of}.")
    return None


def in_the_queue(worker: Worker, name: str) -> Waiting:
    if (stuck := worker.unfiled.get(name)) is None:
        return Waiting("The end of the run that is under way." if worker.progress else "Filing.")
    if stuck.needs_correction:
        return Waiting("An officer to correct it, since the devices cannot tell what it names.", stuck.cause)
    return Waiting(f"{listing(worker.absent) or 'The server'} to answer. It is then filed.", stuck.cause)


def _after_a_run(worker: Worker, pending: list[PendingStep], cause: str) -> Waiting:
    needs_nodes = any(step.step == "away" for step in pending) if pending else worker.is_retrying
    if needs_nodes and worker.absent:
        return Waiting(
            f"{listing(worker.absent)} to be switched on or reconnected. The work then goes on.", cause
        )
    if needs_nodes:
        return Waiting("Another run, which will start by itself.", cause)
    if decisions := [_DECISIONS[step.needs] for step in pending if step.needs in _DECISIONS]:
        return Waiting(decisions[0], cause)
    if worker.outcome.held_back and pending:
        return Waiting("An engineer to accept the new model, which has lost accuracy or data.", cause)
    return Waiting("An engineer, since the last run could not finish it.", cause)


def once_filed(fleet: Fleet, worker: Worker, name: str) -> Waiting:
    """Is for an open request that is not paused."""
    if worker.progress:
        return Waiting("The run that is under way.")
    pending = [
        step for step in worker.outcome.open.get(name, ()) if step.needs not in ("approval", "release")
    ]
    if cause := "; ".join(f"{step.what} ({step.fix})" for step in pending) or worker.fault:
        return _after_a_run(worker, pending, cause)
    if fleet.database.requests.stage(name) == "confirming":
        return Waiting(f"A confirmation from {listing(unconfirmed_by(fleet, name)) or 'the machines'}.")
    if (due := worker.next_run) is None:
        return Waiting("Somebody to start a run.")
    return Waiting(f"The next run, at {datetime.fromtimestamp(due, timezone.utc):%Y-%m-%d %H:%M} UTC.")
