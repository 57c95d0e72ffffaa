"""These commands write a model to a file, and keep track of such files."""

from pathlib import Path
from typing import TYPE_CHECKING

from typer import Argument

from splitaudit.cli import options as opts
from splitaudit.cli.commands import OpenSite, Shown, flag, option
from splitaudit.cli.operating import Edge
from splitaudit.cli.terminal import say, table
from splitaudit_common.errors import listing, short

if TYPE_CHECKING:
    from splitaudit.reports.outcomes import Exported, Identified


def _show_export(written: "Exported") -> None:
    say(f"Wrote version {short(written.version)} to {written.name}.")
    if (fitted := written.calibrated) and (tested := written.int8):
        in_floats, in_int8 = (right / tested.samples for right in tested.right)
        say(
            f"Its ranges were fitted to {fitted.samples:,} training samples of {fitted.edge}. On "
            f"{tested.samples:,} test samples it is {in_int8:.1%} accurate, against {in_floats:.1%} "
            "in floats."
        )


def export(
    *,
    file: Path = Argument(help="*.onnx, *.safetensors, or any other name for torch.save's format."),
    site: OpenSite,
    version: str = option("A tag, an id or live.", default="live"),
    edge: Edge = None,
    int8: bool = flag("--int8", "Quantise an ONNX file, with ranges from an edge's training data."),
) -> Shown:
    """Write a version as one ONNX file, or as a checkpoint which the unsplit model loads strictly."""
    from splitaudit.workflows.exports import write_export

    return Shown(write_export(site, file, version, edge, int8), _show_export)


def exports(
    site: OpenSite,
    destroyed: list[str] | None = option("Every copy of this one is gone. Repeatable.", "NAME|ID"),
) -> Shown:
    """List the models that were exported, with the erased data that each may still know."""
    listed = site.exports(destroyed or ())
    rows = [
        [
            short(entry.id),
            entry.time,
            entry.file,
            short(entry.version),
            listing([*entry.erased, *(f"{name} (open)" for name in entry.asked)]),
        ]
        for entry in listed.exports
    ]
    headings = ["export", "written", "file", "version", "may know the data of"]
    return Shown(listed, lambda _: table(headings, rows, words=5) if rows else say("There is no export."))


def _show_identity(found: "Identified") -> None:
    if found.version is None:
        say(f"{found.file} is no version of this site, or has been changed.", "yellow")
        return
    names = [*found.tags, *(["live"] if found.live else [])]
    version = f"version {short(found.version)}" + (f" ({listing(names)})" if names else "")
    if found.by == "label":
        say(f"{found.file} says that it is {version}, but it differs from every listed export.", "yellow")
    else:
        say(f"{found.file} is {version}.")
    if found.retired:
        say(f"That version was retired on {found.retired[:10]}. Replace the file.", "red")
    if found.erased:
        say(f"It may know the data that was erased for {listing(found.erased)}.", "red")
    if found.asked:
        say(f"It may know the data of {listing(found.asked)}, which is still to be erased.", "yellow")
    if found.doubt:
        say(f"It may know more erased data than the site can tell: {found.doubt}", "yellow")


def identify(
    *,
    file: Path = Argument(help="An ONNX file or a checkpoint."),
    site: OpenSite,
    checkpoint_key: opts.CheckpointKey = None,
) -> Shown:
    """Say which version a file is. Exits 4 if it must be replaced, and 5 if the site cannot tell."""
    return Shown(site.identify(file), _show_identity)
