"""Commands that set a site up, look at it and change it."""

from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument, Option

from splitaudit.cli.options import (
    Checkpoint,
    CheckpointKey,
    Estimating,
    Forgetting,
    Json,
    ModelOptions,
    Publishing,
    Schedule,
    SiteFile,
    Target,
    given,
    open_site,
)
from splitaudit.cli.terminal import say, show, warn
from splitaudit_common.errors import InputError

Start = Annotated[
    str | None, Option("--from", metavar="VERSION", help="The version to start from. Default: live.")
]
Export = Annotated[Path | None, Option(metavar="FILE", help="Write the new version as a checkpoint.")]
Edge = Annotated[str | None, Option(metavar="NAME", help="Which edge, if there are several.")]
Unverified = Annotated[bool, Option("--unverified", help="Activate even if the deletion has not passed.")]
SkipAway = Annotated[bool, Option("--skip-away", help="Train without the edges that are away.")]


def need_a_home(target: Target, export: Path | None) -> None:
    from splitaudit.reports.writing import check_out

    if not (target.site or export):
        raise InputError("a testbed is thrown away, so keep the result with --export FILE")
    if export and export.is_dir():
        raise InputError(f"--export takes a file, and {export} is a folder")
    check_out(export and export.parent)


def init(
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    options: ModelOptions,
    checkpoint: Checkpoint = None,
    inventory: Annotated[Path | None, Option(metavar="FILE", help="Names, addresses and data paths.")] = None,
    as_json: Json = False,
) -> None:
    """Make a site: a CA, site.toml and a folder for each node. The default is compact-cnn on digits."""
    if inventory and options.edges:
        raise InputError("the inventory lists the edges, so leave --edges out")
    setup = options.setup(checkpoint=checkpoint)
    from splitaudit.provision import provisioning

    def render(made: provisioning.NewSite) -> None:
        warn(made.notes)
        say(f"Made the site {made.site}. The fingerprint of its CA is {made.ca_fingerprint}.")
        say("Start each node on its own machine, or in a terminal of its own:")
        for name, config in made.nodes.items():
            say(f"  splitaudit {'server' if name == 'server' else 'edge'} --config {quote(str(config))}")

    show(provisioning.init(folder, setup, inventory), as_json, render)


def status(
    site: SiteFile,
    wait: Annotated[float, Option(metavar="SECONDS", help="Give nodes this long to come up.")] = 0,
    as_json: Json = False,
) -> None:
    """List the versions, and what each node serves."""
    import time

    from splitaudit.cli.show_site import show_status

    deadline = time.monotonic() + wait
    with open_site(site) as opened:
        while (found := opened.status()).away and time.monotonic() < deadline:
            time.sleep(0.25)
    show(found, as_json, show_status, found.exit_code)


def attest(
    site: SiteFile,
    accept_log: Annotated[
        list[str] | None,
        Option(metavar="NODE", help="Take this node's log as it is now, as after a restore."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Have each node measure and sign what it serves, and check that it is one whole version."""
    from splitaudit.cli.show_site import show_attestation

    with open_site(site) as opened:
        found = opened.attest(accept_log or ())
    show(found, as_json, show_attestation, found.exit_code)


def log(
    site: SiteFile,
    nodes: Annotated[list[str] | None, Argument(help="Default: every node.")] = None,
    as_json: Json = False,
) -> None:
    """Show how each state came about: source, sample count, order and layers."""
    from splitaudit.cli.show_site import show_logs

    with open_site(site) as opened:
        found = opened.log(nodes or ())
    show(found, as_json, show_logs, 4 if found.findings else 0)


def snapshot(site: SiteFile, publishing: Publishing, as_json: Json = False) -> None:
    """Keep what the nodes have in memory as a version."""
    from splitaudit.cli.show_site import show_new_version

    with open_site(site) as opened:
        made = opened.snapshot(**vars(publishing))
    show(made, as_json, show_new_version, made.exit_code)


def import_checkpoint(
    file: Annotated[Path, Argument(help="A checkpoint of the whole model.")],
    site: SiteFile,
    publishing: Publishing,
    checkpoint_key: CheckpointKey = None,
    as_json: Json = False,
) -> None:
    """Split a checkpoint, and store it on the nodes as a version."""
    from splitaudit.cli.show_site import show_new_version

    with open_site(site, checkpoint_key) as opened:
        made = opened.import_checkpoint(file, **vars(publishing))
    show(made, as_json, show_new_version, made.exit_code)


def export(
    file: Annotated[Path, Argument(help="*.safetensors, or any other name for torch.save's format.")],
    site: SiteFile,
    version: Annotated[str, Option(help="A tag, an id or live.")] = "live",
    edge: Edge = None,
    as_json: Json = False,
) -> None:
    """Write a version as one checkpoint, which the unsplit model loads strictly."""
    from splitaudit.reports.outcomes import Named

    with open_site(site) as opened:
        written = Named(version=opened.export(file, version, edge=edge), name=str(file))
    show(written, as_json, lambda _: say(f"Wrote version {written.version[:10]} to {file}."))


def tag(
    version: Annotated[str, Argument(help="A tag, an id or live.")],
    name: Annotated[str, Argument(help="The tag. One that exists is moved.")],
    site: SiteFile,
    as_json: Json = False,
) -> None:
    """Give a version a name."""
    from splitaudit.reports.outcomes import Named

    with open_site(site) as opened:
        tagged = Named(version=opened.tag(version, name), name=name)
    show(tagged, as_json, lambda _: say(f"Version {tagged.version[:10]} is now called {name}."))


def recalibrate(
    target: Target,
    forgetting: Forgetting,
    estimating: Estimating,
    publishing: Publishing,
    location: Annotated[str, Option(metavar="edge|server|joint")] = "joint",
    calibration: Annotated[str, Option(metavar="all|forget|retain", help="Which training data.")] = "all",
    checkpoint: Checkpoint = None,
    start: Start = None,
    edge: Edge = None,
    export: Export = None,
    as_json: Json = False,
) -> None:
    """Derive a version with new running statistics and the same weights."""
    from splitaudit.cli.show_site import show_new_version

    need_a_home(target, export)
    model, forget = target.subject(checkpoint, start), forgetting.optional()
    settings = given(**vars(estimating), **vars(publishing))
    with target.open(checkpoint) as site:
        made = site.recalibrate(
            model, location=location, calibration=calibration, forget=forget, edge=edge, **settings
        )
        if export:
            site.export(export, made.version, edge=edge)
    show(made, as_json, lambda _: show_new_version(made, export, kept=bool(target.site)), made.exit_code)


def train(
    target: Target,
    schedule: Schedule,
    publishing: Publishing,
    checkpoint: Checkpoint = None,
    start: Annotated[
        str | None, Option("--from", metavar="VERSION", help="Default: untrained weights.")
    ] = None,
    export: Export = None,
    skip_away: SkipAway = False,
    as_json: Json = False,
) -> None:
    """Train across the split. Run it again after an interruption, and it carries on."""
    from splitaudit.cli.show_site import show_new_version

    need_a_home(target, export)
    with target.open(checkpoint) as site:
        made = site.train(
            checkpoint or start, skip_away=skip_away, **given(**vars(schedule), **vars(publishing))
        )
        if export:
            site.export(export, made.version)
    show(made, as_json, lambda _: show_new_version(made, export, kept=bool(target.site)), made.exit_code)
