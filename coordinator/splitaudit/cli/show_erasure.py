"""Shows erasure requests on the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from splitaudit.cli.terminal import say, table, warn
from splitaudit.reports.remains import counted
from splitaudit_common.errors import listing, short

if TYPE_CHECKING:
    from splitaudit.reports.outcomes import Erased, ErasureStatus, Found, Requests
    from splitaudit.reports.remains import Remnant
    from splitaudit_common.evidence.requests import FoundRecord

MOST_SHOWN = 200  # A dry run prints no more records than this.


def _remains(remains: Sequence[Remnant]) -> None:
    if remains:
        say("What remains:", "yellow")
    for remnant in remains:
        say(f"  {remnant.sentence} {remnant.advice}", "yellow")


def status(status: ErasureStatus) -> None:
    if status.left:
        table(
            ["left", "what", "how"],
            [[pending.step, pending.what, pending.fix] for pending in status.left],
            words=3,
        )
    warn(status.warnings)
    if status.state != "open":
        receipt = f" The receipt is {status.receipt}." if status.receipt else ""
        say(
            f"Request {status.name} is {status.state}{', but not complete' * bool(status.remains)}.{receipt}",
            "bold",
        )
        if status.request.lifted:
            say(f"Records that have come from its subject since {status.request.lifted[:10]} may be used.")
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


def requests(listed: Requests) -> None:
    rows = []
    for request in listed.requests:
        days = (
            ""
            if request.age_days is None
            else f"{int(request.age_days)} of {(request.due - request.opened).days}"
        )
        state = "not complete" if request.remains else "tested only" if request.tested else request.state
        state = f"open: {request.stage}" if state == "open" else state
        if request.state == "open" and request.casework.is_paused:
            state = "on legal hold" if request.casework.legal_hold else "awaits approval"
        state = "OVERDUE" if request.overdue else state
        rows.append([request.name, state, request.what, request.opened.date(), request.due.date(), days])
    if rows:
        table(["request", "state", "what", "opened", "due", "days"], rows, words=5)
    waiting = sum(request.state == "open" for request in listed.requests)
    late = sum(request.overdue for request in listed.requests)
    unfinished = sum(bool(request.remains) for request in listed.requests)
    outstanding = f"{waiting} open" + (f" and {unfinished} not complete" if unfinished else "")
    say(f"{outstanding}, of which {late} overdue.", "bold red" if late else "bold")


def _missing(result: Erased) -> None:
    if result.missing:
        counts = listing([f"{count:,} on {edge}" for edge, count in result.missing.items()])
        say(
            f"Samples that the old training read are missing, and are left out of the retrain: {counts}.",
            "yellow",
        )


def _training(result: Erased, verb: str) -> None:
    if not result.steps and result.away:
        return say("No retrain is needed for the data of the edges at hand.")
    if not result.steps:
        return say("No retrain is needed: the live version never read the data.")
    start = f"version {short(result.start)}" if result.start else "the start"
    exactness = "exactly as before" if result.exact else "not exactly as before"
    if not result.passes:
        return say(f"{verb} from {start}, {exactness}, with no pass of training.")
    cost = f"{result.passes} epochs" + (
        f", about {result.samples:,} samples in all" if result.dry_run else ""
    )
    return say(f"{verb} from {start}, {exactness}: {cost}.")


def _records(records: Sequence[FoundRecord], more: int) -> None:
    if records:
        table(
            ["edge", "record", "found as"],
            [[record.edge, record.id, record.how] for record in records],
            words=3,
        )
    if more:
        say(f"There are {more:,} more. --json lists up to 10,000 for each edge.")


def found(result: Found, by_likeness: bool) -> None:
    _records(result.records, result.unlisted)
    warn(
        [
            *result.away.values(),
            *(f"{edge} cannot tell whose its records are." for edge in result.without_subjects),
        ]
    )
    say(f"Found {len(result.records) + result.unlisted:,}.", "bold")
    if by_likeness:
        say("A copy or a look-alike is the same picture. Other pictures of the same face are not found.")


def _preview(result: Erased) -> None:
    matches = [
        (name, edge, matched) for name, edges in result.matched.items() for edge, matched in edges.items()
    ]
    if not matches:
        return say("No erasure request is open.", "bold")
    rows = [[name, edge, matched.train, matched.test] for name, edge, matched in matches]
    table(["request", "edge", "training samples", "test samples"], rows, words=2)
    records = [record for _, _, matched in matches for record in matched.records]
    _records(
        records[:MOST_SHOWN],
        sum(matched.train + matched.test for _, _, matched in matches) - len(records[:MOST_SHOWN]),
    )
    if result.blocked:
        say(f"As things stand, {result.blocked}", "red")
    elif result.before:
        _training(result, "It would retrain")
    _missing(result)
    if result.before:
        versions = ", ".join(map(short, result.retired)) or "none"
        say(f"It would delete the decoded copies, and these versions: {versions}.")
    files = sum(matched.files for name, _, matched in matches if name in result.deleting)
    say(f"It would delete {files} source files." if files else "It would leave the source data as it is.")
    warn(
        f"{edge} may not delete {listing(matched.protected, 3)}."
        for name, edge, matched in matches
        if matched.protected and name in result.deleting
    )
    return say("Nothing was changed.", "bold")


def erased(result: Erased) -> None:
    if result.open:
        rows = [
            [name, pending.step, pending.what, pending.fix]
            for name, steps in result.open.items()
            for pending in steps
        ]
        table(["request", "left", "what", "how"], rows, words=4)
    warn([*result.away.values(), *result.warnings])
    if result.dry_run:
        return _preview(result)
    if result.before and (result.steps or result.closed):
        _training(result, "Retrained")
        _missing(result)
    if result.accuracy:
        say(result.accuracy.sentence)
    if result.version and result.before not in (None, result.version):
        say(f"Version {short(result.version)} is live.")
    for name, test in result.marks.items():
        say(f"It shows no mark of the {counted(test.samples, 'record')} of {name}: z is {test.served:.1f}.")
    if result.retired:
        say(f"Retired: {listing([short(version) for version in result.retired])}.")
    for name, receipt in result.receipts.items():
        state = "closed, but not complete" if result.remains[name] else "complete"
        style = "bold" if result.remains[name] else "bold green"
        if tally := result.tallies.get(name):
            say(tally)
        say(f"Request {name} is {state}. The receipt is {receipt}, with receipt.html beside it.", style)
        _remains(result.remains[name])
    if still_open := [name for name in result.open if name not in result.closed]:
        return say(f"Still open: {listing(still_open)}.", "bold")
    return None if result.closed else say("No erasure request is open.", "bold")
