"""Erasure requests on the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from splitaudit.cli.terminal import say, table, warn
from splitaudit_common.errors import listing, short

if TYPE_CHECKING:
    from splitaudit.reports.outcomes import Erased, ErasureStatus, Requests
    from splitaudit.reports.remains import Remnant


def _remains(remains: Sequence[Remnant]) -> None:
    if remains:
        say("What remains:", "yellow")
    for remnant in remains:
        say(f"  {remnant.sentence} {remnant.advice}", "yellow")


def status(status: ErasureStatus) -> None:
    if status.left:
        table(["left", "what", "how"], [[each.step, each.what, each.fix] for each in status.left], words=3)
    warn(status.warnings)
    if status.state != "open":
        receipt = f" The receipt is {status.receipt}." if status.receipt else ""
        say(
            f"Request {status.name} is {status.state}{', but not complete' * bool(status.remains)}.{receipt}",
            "bold",
        )
        _remains(status.remains)
    elif status.left:
        say(
            f"Request {status.name} is open. Take the first step that is left, or all: "
            "splitaudit erasure run",
            "bold",
        )
    else:
        say(f"No step is left. Finish with: splitaudit erasure close {status.name}", "bold green")
        _remains(status.remains)


def requests(found: Requests) -> None:
    rows = []
    for each in found.requests:
        days = "" if each.age_days is None else f"{int(each.age_days)} of {(each.due - each.opened).days}"
        state = "not complete" if each.remains else "tested only" if each.tested else each.state
        state = "OVERDUE" if each.overdue else state
        rows.append([each.name, state, each.what, each.opened.date(), each.due.date(), days])
    if rows:
        table(["request", "state", "what", "opened", "due", "days"], rows, words=5)
    waiting, late = sum(e.state == "open" for e in found.requests), sum(e.overdue for e in found.requests)
    unfinished = sum(bool(each.remains) for each in found.requests)
    outstanding = f"{waiting} open" + (f" and {unfinished} not complete" if unfinished else "")
    say(f"{outstanding}, of which {late} overdue.", "bold red" if late else "bold")


def _missing(done: Erased) -> None:
    if done.missing:
        counts = listing([f"{count:,} on {edge}" for edge, count in done.missing.items()])
        say(
            f"Samples that the old training read are missing, and are left out of the retrain: {counts}.",
            "yellow",
        )


def _training(done: Erased, verb: str) -> None:
    if not done.steps:
        return say("No retrain is needed: the live version never read the data.")
    start = f"version {short(done.start)}" if done.start else "the start"
    how = "exactly as before" if done.exact else "not exactly as before"
    cost = f"{done.passes} epochs" + (f", about {done.samples:,} samples in all" if done.dry_run else "")
    return say(f"{verb} from {start}, {how}: {cost}.")


def _preview(done: Erased) -> None:
    found = [(name, edge, each) for name, edges in done.matched.items() for edge, each in edges.items()]
    if not found:
        return say("No erasure request is open.", "bold")
    rows = [[name, edge, listing(each.examples, 3), each.train, each.test] for name, edge, each in found]
    table(["request", "edge", "files", "training samples", "test samples"], rows, words=3)
    if done.blocked:
        say(f"As things stand, {done.blocked}", "red")
    elif done.before:
        _training(done, "It would retrain")
    _missing(done)
    if done.before:
        versions = ", ".join(map(short, done.retired)) or "none"
        say(f"It would delete the decoded copies, and these versions: {versions}.")
    files = sum(each.files for name, _, each in found if name in done.deleting)
    say(f"It would delete {files} source files." if files else "It would leave the source data as it is.")
    warn(
        f"{edge} may not delete {listing(each.protected, 3)}."
        for n, edge, each in found
        if each.protected and n in done.deleting
    )
    return say("Nothing was changed.", "bold")


def erased(done: Erased) -> None:
    if done.open:
        rows = [[name, each.step, each.what, each.fix] for name, left in done.open.items() for each in left]
        table(["request", "left", "what", "how"], rows, words=4)
    warn([*done.away.values(), *done.warnings])
    if done.dry_run:
        return _preview(done)
    if done.before and (done.steps or done.closed):
        _training(done, "Retrained")
        _missing(done)
    if done.accuracy:
        say(done.accuracy.sentence)
    if done.version and done.before not in (None, done.version):
        say(f"Version {short(done.version)} is live.")
    if done.retired:
        say(f"Retired: {listing([short(each) for each in done.retired])}.")
    for name, receipt in done.receipts.items():
        state, style = (
            ("closed, but not complete", "bold") if done.remains[name] else ("complete", "bold green")
        )
        say(f"Request {name} is {state}. The receipt is {receipt}, with receipt.html beside it.", style)
        _remains(done.remains[name])
    if still_open := [name for name in done.open if name not in done.closed]:
        return say(f"Still open: {listing(still_open)}.", "bold")
    return None if done.closed else say("No erasure request is open.", "bold")
