"""These commands say who may call the service, and who has done what."""

from contextlib import closing
from typing import Annotated

from typer import Argument

from splitaudit.cli.commands import Shown, SiteFile, option, required
from splitaudit.cli.terminal import say, table
from splitaudit_common.errors import listing

Name = Annotated[str, Argument(help="The program's name, which the log of actions gives.")]


def add(
    *,
    name: Name,
    site: SiteFile,
    role: list[str] = required("officer, auditor or operator. Repeatable.", "ROLE"),
) -> Shown:
    """Make a token and print it, once. A running service takes it at once."""
    from splitaudit.service.tokens import NamedTokens

    made = NamedTokens(site).add(name, role)
    return Shown(made, lambda _: print(made.token))


def list_tokens(site: SiteFile) -> Shown:
    """List the named tokens."""
    from splitaudit.service.tokens import NamedTokens

    listed = NamedTokens(site).listed()
    rows = [[token.name, listing(token.roles), token.made] for token in listed.tokens]
    return Shown(
        listed, lambda _: table(["token", "roles", "made"], rows, 3) if rows else say("There is no token.")
    )


def revoke(name: Name, site: SiteFile) -> Shown:
    """End a token, and every session that was begun with it."""
    from splitaudit.service.tokens import NamedTokens

    return Shown(NamedTokens(site).revoke(name), lambda _: say(f"The service refuses the token {name}."))


def actions(
    site: SiteFile, head: str | None = option("A hash that the log had earlier, and must still hold.", "HASH")
) -> Shown:
    """List who did what, and check that log. Exits 4 if it has been changed."""
    from splitaudit.cluster.fleet import Fleet

    with closing(Fleet(site)) as fleet:
        log = fleet.database.actions.checked(*([] if head is None else [head]))

    def render(_: object) -> None:
        rows = [
            [entry.time, entry.actor, entry.through, entry.action + " (failed)" * entry.failed, entry.about]
            for entry in log.entries
        ]
        table(["time", "who", "through", "did", "about"], rows, words=5)
        if log.problem:
            say(f"The log fails its check: {log.problem}", "red")
        else:
            say(f"The log is whole. Its head is {log.head}")

    return Shown(log, render)
