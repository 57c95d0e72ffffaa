"""These commands change and watch what a site serves."""

import itertools
from typing import Annotated

from typer import Argument, Option

from splitaudit.cli import show_site
from splitaudit.cli.commands import Json, OpenSite, Shown, SiteFile, flag, option
from splitaudit.cli.operating import Unverified
from splitaudit.cli.terminal import say, warn
from splitaudit_common.errors import InputError

PastErasure = Annotated[
    bool, Option("--past-erasure", help="Even if the version may know erased data. This is logged.")
]


def versions(site: OpenSite) -> Shown:
    """List every version, with its tags and its verdict."""
    return Shown(site.versions(), show_site.versions)


def rollout(
    site: OpenSite,
    version: str = Argument("live", help="A tag or an id. `live` restores nodes that drifted or were away."),
    canary: list[str] | None = option("Only this edge. Repeatable.", "NAME", names=["--canary", "--edge"]),
    unverified: Unverified = False,
    past_erasure: PastErasure = False,
) -> Shown:
    """Make every node serve a version. Run it again after an interruption, and it carries on."""
    result = site.rollout(version, canaries=canary or (), unverified=unverified, past_erasure=past_erasure)
    return Shown(result, show_site.rollout)


def rollback(site: OpenSite, unverified: Unverified = False, past_erasure: PastErasure = False) -> Shown:
    """Undo a rollout that is under way, or else the last one."""
    return Shown(site.rollback(unverified=unverified, past_erasure=past_erasure), show_site.rollout)


def retire(
    site: OpenSite,
    chosen: list[str] | None = Argument(None, metavar="[VERSION]...", help="Tags or ids."),
    others: bool = flag("--others", "Every version but the live one."),
) -> Shown:
    """Stop serving versions, and delete their states for good."""
    retired = site.retire(chosen or (), others=others)

    def render(_: object) -> None:
        say(f"Retired: {', '.join(name[:10] for name in retired.versions) or 'none was left'}.", "bold")
        warn(f"State {state[:10]} stays, since another version uses it." for state in retired.shared)
        warn(
            f"{edge} is away. It deletes its states at its next rollout or catch-up." for edge in retired.away
        )

    return Shown(retired, render, 3 if retired.away else 0)


def watch(
    site: SiteFile,
    every: float = option("From one attestation to the next.", "SECONDS", default=60),
    metrics: str | None = option("Serve Prometheus metrics here.", "HOST:PORT"),
    catch_up: bool = flag("--catch-up", "Move edges that come back to the live version."),
    rounds: Annotated[int | None, Option(min=1, help="Stop after this many, and exit as `attest`.")] = None,
    as_json: Json = False,
) -> Shown:
    """Attest on a schedule, and report each change."""
    from splitaudit.erasure import watch as watching
    from splitaudit.reports.metrics import Metrics
    from splitaudit_common.documents import now

    if not 0 < every <= 366 * 24 * 3600:
        raise InputError(f"--every takes a number of seconds, above 0 and at most a year; got {every}")
    if as_json and not rounds:
        raise InputError("--json prints the last round, so it needs --rounds")
    exporter = Metrics(metrics) if metrics is not None else None
    previous_lines: list[str] = []
    for latest in itertools.islice(watching.watch(site, every, catch_up), rounds):
        if exporter:
            exporter.last = latest
        for line in latest.lines if latest.lines != previous_lines else ():
            say(f"{now()} {line}")
        previous_lines = latest.lines
    if latest.error:
        raise latest.error
    assert latest.status is not None
    return Shown(latest.status, lambda _: None, latest.status.exit_code)
