"""Commands that run on a node's own machine."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from splitaudit.cli.options import Json
from splitaudit.cli.terminal import say, show, table

Config = Annotated[Path, Option(metavar="FILE", help="The node's node.toml.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="In place of `device` in node.toml.")]


def server(config: Config, device: Device = None) -> None:
    """Run the server until it is stopped."""
    from splitaudit_server.process import run

    run(config, device)


def edge(config: Config, device: Device = None) -> None:
    """Run an edge until it is stopped."""
    from splitaudit_edge.process import run

    run(config, device)


def health(config: Config) -> None:
    """Exit 0 if this machine's node is serving."""
    from splitaudit.cluster.local import local_node

    with local_node(config) as node:
        node.ping()
    say(f"{node.name} is serving.")


def classify(
    files: Annotated[list[Path], Argument(help="Image files.")], config: Config, as_json: Json = False
) -> None:
    """Classify images on this machine's edge, through the server."""
    from splitaudit.cluster.local import Classified, classify_files

    def render(result: Classified) -> None:
        rows = [
            [each.file, each.label, f"{each.confidence:.3f}", each.version[:10]]
            for each in result.predictions
        ]
        table(["file", "class", "confidence", "version"], rows, words=2)

    show(classify_files(config, files), as_json, render)
