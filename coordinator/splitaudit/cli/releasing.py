"""Commands that change and watch what a site serves."""

from typing import Annotated

from typer import Argument, Option

from splitaudit.cli.operating import Unverified
from splitaudit.cli.options import Json, SiteFile, open_site
from splitaudit.cli.terminal import say, show, warn
from splitaudit_common.errors import InputError

PastErasure = Annotated[
    bool, Option("--past-erasure", help="Even if the version may know erased data. This is logged.")
]


def versions(site: SiteFile, as_json: Json = False) -> None:
    """List every version, with its tags and its verdict."""
    from splitaudit.cli.show_site import show_versions

    with open_site(site) as opened:
        show(opened.versions(), as_json, show_versions)


def rollout(
    site: SiteFile,
    version: Annotated[
        str, Argument(help="A tag or an id. `live` restores nodes that have drifted or were away.")
    ] = "live",
    canary: Annotated[
        list[str] | None,
        Option("--canary", "--edge", metavar="NAME", help="Only this edge, for now. Repeatable."),
    ] = None,
    unverified: Unverified = False,
    past_erasure: PastErasure = False,
    as_json: Json = False,
) -> None:
    """Make every node serve a version. Run it again after an interruption, and it carries on."""
    from splitaudit.cli.show_site import show_rollout

    with open_site(site) as opened:
        done = opened.rollout(
            version, canaries=canary or (), unverified=unverified, past_erasure=past_erasure
        )
    show(done, as_json, show_rollout, done.exit_code)


def rollback(
    site: SiteFile, unverified: Unverified = False, past_erasure: PastErasure = False, as_json: Json = False
) -> None:
    """Undo a rollout that is under way, or else the last one."""
    from splitaudit.cli.show_site import show_rollout

    with open_site(site) as opened:
        done = opened.rollback(unverified=unverified, past_erasure=past_erasure)
    show(done, as_json, show_rollout, done.exit_code)


def retire(
    site: SiteFile,
    chosen: Annotated[list[str] | None, Argument(metavar="[VERSION]...", help="Tags or ids.")] = None,
    others: Annotated[bool, Option("--others", help="Every version but the live one.")] = False,
    as_json: Json = False,
) -> None:
    """Stop serving versions, and delete their states for good."""
    with open_site(site) as opened:
        done = opened.retire(chosen or (), others=others)

    def render(_: object) -> None:
        say(f"Retired: {', '.join(name[:10] for name in done.versions) or 'none was left'}.", "bold")
        warn(f"State {state[:10]} stays, since another version uses it." for state in done.shared)
        warn(f"{edge} is away. It deletes its states at its next rollout or catch-up." for edge in done.away)

    show(done, as_json, render, 3 if done.away else 0)


def watch(
    site: SiteFile,
    every: Annotated[float, Option(metavar="SECONDS", help="From one attestation to the next.")] = 60,
    metrics: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")] = None,
    catch_up: Annotated[
        bool, Option("--catch-up", help="Move edges that come back to the live version.")
    ] = False,
    rounds: Annotated[int | None, Option(min=1, help="Stop after this many, and exit as `attest`.")] = None,
    as_json: Json = False,
) -> None:
    """Attest on a schedule, and report each change."""
    import itertools

    from splitaudit.reports.metrics import Metrics
    from splitaudit.workflows import watch as watching
    from splitaudit_common.documents import now

    if not 0 < every <= 366 * 24 * 3600:
        raise InputError(f"--every takes a number of seconds, above 0 and at most a year; got {every}")
    if as_json and not rounds:
        raise InputError("--json prints the last round, so it needs --rounds")
    served, said = Metrics(metrics) if metrics is not None else None, list[str]()
    for found in itertools.islice(watching.watch(site, every, catch_up), rounds):
        if served:
            served.last = found
        for line in found.lines if found.lines != said else ():
            say(f"{now()} {line}")
        said = found.lines
    if found.error:
        raise found.error
    assert found.status is not None
    show(found.status, as_json, lambda _: None, found.status.exit_code)
