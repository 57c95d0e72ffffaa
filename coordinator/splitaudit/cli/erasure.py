"""Defines `splitaudit erase`, `erasure`, `find` and `replay`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

import splitaudit
from splitaudit.cli import options as opts, show_erasure
from splitaudit.cli.commands import OpenSite, Shown, flag, option, required
from splitaudit.cli.options import Forgetting, Out
from splitaudit.cli.terminal import agrees, say
from splitaudit_common.errors import InputError

if TYPE_CHECKING:
    from splitaudit_common.evidence.requests import Decision

Name = Annotated[str, Argument(help="The request's name, such as a ticket number.")]
DueDays = Annotated[int | None, Option(metavar="N", help="Until it is overdue. Default: 30.")]
Received = Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The days count from this date.")]
Reference = Annotated[str | None, Option(metavar="TEXT", help="Your own, which the receipt gives.")]
Yes = Annotated[bool, Option("--yes", help="Do not ask before erasing a class or an edge.")]


@dataclass
class Running:
    """Holds the options that `erase` and `erasure run` share."""

    out: Path | None = option("Write each receipt to DIR/NAME.", "DIR")
    dry_run: bool = flag("--dry-run", "Show what matches, the cost and what would be deleted.")
    delete_originals: bool = flag("--delete-originals", "Also delete the source files of the records.")
    look_alikes: str | None = option("Whether the look-alikes found so far are the data.", "erase|keep")
    skip_away: bool = flag("--skip-away", "Retrain without the data of edges that are away.")

    def settings(self, *groups: Any) -> dict[str, Any]:
        return {
            name: value
            for options in (vars(self), *(group.settings() for group in groups))
            for name, value in options.items()
        }


def _confirm(forgetting: Forgetting, yes: bool) -> None:
    """Asks before a class or an edge is erased, since one mistyped word would erase many people's data."""
    what = (
        f"class {', '.join(forgetting.forget)}" if forgetting.forget else f"the edge {forgetting.forget_edge}"
    )
    if (
        (forgetting.forget or forgetting.forget_edge)
        and not yes
        and not agrees(f"Erase all the data of {what}?")
    ):
        raise InputError("nothing was erased, since the answer was not yes")


def erase(
    *,
    name: Name,
    site: OpenSite,
    forgetting: Forgetting,
    running: Running,
    limit: opts.Limit,
    basing: opts.Basing,
    schedule: opts.Schedule,
    due_days: DueDays = None,
    received: Received = None,
    reference: Reference = None,
    yes: Yes = False,
    checkpoint_key: opts.CheckpointKey = None,
) -> Shown:
    """Erase data exactly, and write a signed receipt. Run it again to finish a request that is not complete.

    The options for training are for an imported model.
    """
    forget = forgetting.optional()
    _confirm(forgetting, yes or running.dry_run)
    settings = running.settings(limit, basing, schedule)
    settings |= opts.given(due_days=due_days, received=received, reference=reference)
    return Shown(site.erase(name, forget, **settings), show_erasure.erased)


def run(
    *,
    site: OpenSite,
    running: Running,
    limit: opts.Limit,
    basing: opts.Basing,
    schedule: opts.Schedule,
    checkpoint_key: opts.CheckpointKey = None,
) -> Shown:
    """Take every open request to its end, with one retrain. Run it again after an interruption."""
    return Shown(site.erasure.run(**running.settings(limit, basing, schedule)), show_erasure.erased)


def find(
    site: OpenSite,
    subject: str | None = option("Every record of this person.", "ID"),
    like: Path | None = option("Every copy of this picture. Faces are not compared.", "FILE"),
    match: str | None = option("Every record whose id fits this pattern, such as '*/cat/*.jpg'.", "GLOB"),
    erasure: str | None = option("What the edges still have of this request.", "NAME"),
) -> Shown:
    """List records with their edge, and say which are named, which are copies, and which only look alike."""
    found = site.find(subject=subject, like=like, match=match, erasure=erasure)
    return Shown(found, lambda _: show_erasure.found(found, by_likeness=match is None))


def decide(
    name: Name,
    site: OpenSite,
    look_alikes: str = required("Whether they are the request's data.", "erase|keep"),
    only: list[str] | None = option("Decide on this one only. Repeatable.", "EDGE:ID"),
) -> Shown:
    """Decide on a request's look-alikes, which `find --erasure` lists. Those that are kept are used again."""
    return Shown(
        site.erasure.decide(name, cast("Decision", look_alikes), only or None), show_erasure.status, 0
    )


def lift(name: Name, site: OpenSite) -> Shown:
    """Let the site train on what comes from an erased subject from now on. What was erased stays erased."""
    return Shown(site.erasure.lift(name), show_erasure.status, 0)


def replay(site: OpenSite, version: str = Argument("live", help="A tag or an id.")) -> Shown:
    """Run a version's training again. Exits 0 if the id is the same, 4 if not, and 5 if it cannot be told."""
    replayed = site.replay(version)
    return Shown(replayed, lambda _: say(f"Version {replayed.version[:10]}: {replayed.reason}", "bold"))


def list_requests(site: OpenSite) -> Shown:
    """List the requests, with each one's age and due date."""
    return Shown(site.erasure.list(), show_erasure.requests)


def open_request(
    name: Name,
    site: OpenSite,
    forgetting: Forgetting,
    due_days: DueDays = None,
    received: Received = None,
    reference: Reference = None,
    yes: Yes = False,
) -> Shown:
    """Exclude data from training and recalibration. Any number of requests may be open."""
    forget = forgetting.required()
    _confirm(forgetting, yes)
    terms = opts.given(due_days=due_days, received=received, reference=reference)
    return Shown(site.erasure.open(name, forget, **terms), show_erasure.status, 0)


def relocate(
    name: Name,
    site: OpenSite,
    forget_records: Path | None = option("The ids that its records have in today's data.", "FILE"),
    id_column: str | None = option("The column of --forget-records that holds the ids.", "NAME"),
    gone: bool = flag("--gone", "What has taken their place is other people's data."),
) -> Shown:
    """Say where a request's records are, now that they have been altered and an edge cannot tell."""
    if bool(forget_records) == gone:
        raise InputError("give either --forget-records FILE or --gone")
    records = splitaudit.Records.read(forget_records, id_column) if forget_records else None
    return Shown(site.erasure.relocate(name, records), show_erasure.status, 0)


def status(site: OpenSite, name: str | None = Argument(None, help="Default: the newest.")) -> Shown:
    """Show what is left to do. Exits 0 if nothing is, 3 if an edge is away, and otherwise 5."""
    return Shown(site.erasure.status(name), show_erasure.status)


def accept(name: Name, site: OpenSite) -> Shown:
    """Rest the request on a logged retrain, where the verdict is inconclusive. The receipt says so."""
    return Shown(site.erasure.accept(name), show_erasure.status, 0)


def purge(name: Name, site: OpenSite) -> Shown:
    """Delete decoded copies of the data, and leftover states and optimisers."""
    return Shown(site.erasure.purge(name), show_erasure.status)


def close(name: Name, site: OpenSite, out: Out = None) -> Shown:
    """Write the signed receipt. Refused until nothing is left."""
    return Shown(site.erasure.close(name, out), show_erasure.status)


def cancel(name: Name, site: OpenSite) -> Shown:
    """Withdraw a request that was opened by mistake. Its data may be trained on again."""
    return Shown(site.erasure.cancel(name), show_erasure.status)
