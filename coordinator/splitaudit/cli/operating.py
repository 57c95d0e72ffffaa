"""These commands set a site up, look at it and change it."""

import time
from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument, Option

import splitaudit
from splitaudit.cli import options as opts, show_site
from splitaudit.cli.commands import OpenSite, Shown, flag, option
from splitaudit.cli.terminal import say, warn
from splitaudit_common.errors import InputError

Start = Annotated[str | None, Option("--from", metavar="VERSION", help="Where to start from. Default: live.")]
Export = Annotated[Path | None, Option(metavar="FILE", help="Write the new version as a checkpoint.")]
Edge = Annotated[str | None, Option(metavar="NAME", help="Which edge, if there are several.")]
Unverified = Annotated[bool, Option("--unverified", help="Activate even if the deletion has not passed.")]
SkipAway = Annotated[bool, Option("--skip-away", help="Train without the edges that are away.")]


def need_a_home(target: opts.Target, export: Path | None) -> None:
    """Refuses to start work whose result would be thrown away, or could not be written."""
    from splitaudit_common.files import check_out

    if not (target.site or export):
        raise InputError("a testbed is thrown away, so keep the result with --export FILE")
    if export and export.is_dir():
        raise InputError(f"--export takes a file, and {export} is a folder")
    check_out(export and export.parent)


def init(
    *,
    folder: Path = Argument(help="A new or empty folder."),
    options: opts.ModelOptions,
    checkpoint: opts.Checkpoint = None,
    inventory: Path | None = option("Names, addresses and data paths.", "FILE"),
    receipts: list[Path] | None = option("Exclude what an old site's receipts erased. Repeatable.", "DIR"),
    marks: bool = flag("--marks", "Each edge marks what it trains on, so that it can test any model for it."),
) -> Shown:
    """Make a site: a CA, site.toml and a folder for each node. The default is compact-cnn on digits."""
    if inventory and options.edges:
        raise InputError("the inventory lists the edges, so leave --edges out")
    setup = options.setup(checkpoint=checkpoint, marks=marks)
    from splitaudit.provision import provisioning

    def render(made: provisioning.NewSite) -> None:
        warn(made.notes)
        say(f"Made the site {made.site}. The fingerprint of its CA is {made.ca_fingerprint}.")
        say("Start each node on its own machine, or in a terminal of its own:")
        for name, config in made.nodes.items():
            say(f"  splitaudit {'server' if name == 'server' else 'edge'} --config {quote(str(config))}")

    return Shown(splitaudit.init(folder, setup, inventory, receipts or ()), render)


def status(site: OpenSite, wait: float = option("Give nodes this long to come up.", "SECONDS", 0)) -> Shown:
    """List the versions, and what each node serves."""
    deadline = time.monotonic() + wait
    # An edge that has lost its data has answered, and waiting will not bring that back.
    while (current := site.status()).away.keys() - current.everyone and time.monotonic() < deadline:
        time.sleep(0.25)
    return Shown(current, show_site.status)


def attest(
    site: OpenSite,
    accept_log: list[str] | None = option("Take this node's log as it is now, as after a restore.", "NODE"),
    accept_loss: list[str] | None = option("The data that this edge has lost is gone for good.", "EDGE"),
) -> Shown:
    """Have each node measure and sign what it serves, and check that it is one whole version."""
    return Shown(site.attest(accept_log or (), accept_loss or ()), show_site.attestation)


def log(site: OpenSite, nodes: list[str] | None = Argument(None, help="Default: every node.")) -> Shown:
    """Show how each state came about: source, sample count, order and layers."""
    logs = site.log(nodes or ())
    return Shown(logs, show_site.logs, 4 if logs.findings else 0)


def snapshot(site: OpenSite, publishing: opts.Publishing) -> Shown:
    """Keep what the nodes have in memory as a version."""
    return Shown(site.snapshot(**vars(publishing)), show_site.new_version)


def import_checkpoint(
    *,
    file: Path = Argument(help="A checkpoint of the whole model."),
    site: OpenSite,
    publishing: opts.Publishing,
    checkpoint_key: opts.CheckpointKey = None,
) -> Shown:
    """Split a checkpoint, and store it on the nodes as a version."""
    return Shown(site.import_checkpoint(file, **vars(publishing)), show_site.new_version)


def tag(
    *,
    version: str = Argument(help="A tag, an id or live."),
    name: str = Argument(help="The tag. One that exists is moved."),
    site: OpenSite,
) -> Shown:
    """Give a version a name."""
    from splitaudit.reports.outcomes import Named

    tagged = Named(version=site.tag(version, name), name=name)
    return Shown(tagged, lambda _: say(f"Version {tagged.version[:10]} is now called {name}."))


def recalibrate(
    target: opts.Target,
    forgetting: opts.Forgetting,
    estimating: opts.Estimating,
    publishing: opts.Publishing,
    location: str = option(
        "Whose running statistics to estimate again; joint is both halves.",
        "edge|server|joint",
        default="joint",
    ),
    calibration: str = option("Which training data.", "all|forget|retain", default="all"),
    checkpoint: opts.Checkpoint = None,
    start: Start = None,
    edge: Edge = None,
    export: Export = None,
) -> Shown:
    """Derive a version with new running statistics and the same weights."""
    need_a_home(target, export)
    checkpoint = target.weights(checkpoint)
    model, forget = target.subject(checkpoint, start), forgetting.optional()
    settings = opts.given(**vars(estimating), **vars(publishing))
    with target.open(checkpoint) as site:
        made = site.recalibrate(
            model, location=location, calibration=calibration, forget=forget, edge=edge, **settings
        )
        if export:
            site.export(export, made.version, edge=edge)
    return Shown(made, lambda _: show_site.new_version(made, export, kept=bool(target.site)))


def train(
    target: opts.Target,
    schedule: opts.Schedule,
    publishing: opts.Publishing,
    basing: opts.Basing,
    limit: opts.Limit,
    checkpoint: opts.Checkpoint = None,
    start: str | None = option(
        "Keeps that version's options and frozen part. Default: untrained weights.",
        "VERSION",
        names=["--from"],
    ),
    solve: bool = flag(
        "--solve", "Freeze all but the last layer, and solve that. An erasure then subtracts."
    ),
    export: Export = None,
    skip_away: SkipAway = False,
) -> Shown:
    """Train across the split. Run it again after an interruption, and it carries on."""
    need_a_home(target, export)
    settings = schedule.settings() | basing.settings() | limit.settings() | opts.given(**vars(publishing))
    with target.open(checkpoint) as site:
        made = site.train(checkpoint or start, skip_away=skip_away, solve=solve, **settings)
        if export:
            site.export(export, made.version)
    return Shown(made, lambda _: show_site.new_version(made, export, kept=bool(target.site)))
