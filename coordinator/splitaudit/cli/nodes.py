"""These commands run on a node's own machine."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from splitaudit.cli.commands import Shown, flag, option
from splitaudit.cli.terminal import say, table

Config = Annotated[Path, Option(metavar="FILE", help="The node's node.toml.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="In place of `device` in node.toml.")]


def server(config: Config, device: Device = None) -> None:
    """Run the server until it is stopped."""
    from splitaudit_server.process import run

    run(config, device)


def edge(
    config: Config,
    device: Device = None,
    http: str | None = option("Classify over HTTP too. A port alone is on loopback.", "PORT|HOST:PORT"),
    http_token_file: Path | None = option(
        "HTTP callers must send this token. It is made if missing.", "FILE"
    ),
) -> None:
    """Run an edge until it is stopped."""
    from splitaudit_edge.process import run

    run(config, device, http or "", http_token_file)


def health(
    config: Config, ready: bool = flag("--ready", "Only if it serves a version, and is in step.")
) -> None:
    """Exit 0 if this machine's node is serving."""
    from splitaudit.cluster.local import local_node

    with local_node(config) as node:
        node.ping(ready)
    say(f"{node.name} is serving.")


def classify(*, files: list[Path] = Argument(help="Image files."), config: Config) -> Shown:
    """Classify images on this machine's edge, through the server."""
    from splitaudit.cluster.local import Classified, classify_files

    def render(result: Classified) -> None:
        rows = [
            [prediction.file, prediction.label, f"{prediction.confidence:.3f}", prediction.version[:10]]
            for prediction in result.predictions
        ]
        table(["file", "class", "confidence", "version"], rows, words=2)

    return Shown(classify_files(config, files), render)


def doctor(
    config: Path | None = option("The node's node.toml. Without it, only the machine is checked.", "FILE"),
    device: Device = None,
    runtime: str | None = option("In place of `runtime` in node.toml.", "onnx|torch"),
) -> Shown:
    """Check the runtime, memory, disk, clock, certificates and the route to the server, and name each fix."""
    from splitaudit.provision.doctor.checks import Diagnosis
    from splitaudit.provision.doctor.diagnosing import diagnose

    def render(diagnosis: Diagnosis) -> None:
        for check in diagnosis.checks:
            style = {"ok": "", "warning": "yellow", "failed": "red"}[check.status]
            say(f"{check.status:8} {check.name:12} {check.found}", style)
            if check.fix:
                say(f"{'':21} Fix: {check.fix}")

    return Shown(diagnose(config, device, runtime), render)
