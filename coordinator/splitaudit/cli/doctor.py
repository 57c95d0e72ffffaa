"""`splitaudit doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from splitaudit.cli.nodes import Device
from splitaudit.cli.options import Json
from splitaudit.cli.terminal import say, show

if TYPE_CHECKING:
    from splitaudit.provision.doctor.checks import Diagnosis

_STYLES = {"ok": "", "warning": "yellow", "failed": "red"}


def _render(diagnosis: "Diagnosis") -> None:
    for check in diagnosis.checks:
        say(f"{check.status:8} {check.name:12} {check.found}", _STYLES[check.status])
        if check.fix:
            say(f"{'':21} Fix: {check.fix}")


def doctor(
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="The node's node.toml. Without it, only the machine is checked."),
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Check torch, memory, disk, clock, certificates and the route to the server, and name each fix."""
    from splitaudit.provision.doctor.diagnosing import diagnose

    diagnosis = diagnose(config, device)
    show(diagnosis, as_json, _render, diagnosis.exit_code)
