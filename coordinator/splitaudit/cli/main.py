"""The `splitaudit` program."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer

from splitaudit.cli import (
    backups,
    coordinator,
    erasure,
    examining,
    identity,
    nodes,
    offline,
    operating,
    releasing,
    scenarios,
)
from splitaudit.cli.commands import as_command
from splitaudit.cli.terminal import say, warn
from splitaudit.provision.scratch import sweep
from splitaudit_common.errors import InputError, SplitAuditError, not_installed

# By their panel in --help. A command's name is its function's, up to any underscore.
COMMANDS: dict[str, list[Callable[..., Any]]] = {
    "Audit": [scenarios.demo, examining.audit, examining.verify, examining.unlearn, scenarios.drill,
              scenarios.reproduce, scenarios.benchmark],
    "Offline": [offline.check, offline.inspect, offline.diff],
    "Site": [operating.init, operating.status, operating.attest, operating.log, operating.train,
             operating.recalibrate, operating.snapshot, operating.import_checkpoint, operating.export,
             operating.exports, operating.tag],
    "Erasure": [erasure.erase, erasure.replay],
    "Fleet": [releasing.versions, releasing.rollout, releasing.rollback, releasing.retire, releasing.watch],
    "Unattended": [coordinator.coordinator, backups.backup, backups.backups, backups.restore,
                   backups.recover],
    "On a node": [nodes.server, nodes.edge, nodes.classify, nodes.health, nodes.doctor],
}  # fmt: skip
GROUPS: dict[str, tuple[str, str, list[Callable[..., Any]]]] = {
    "erasure": ("Erasure", "Open requests, and take them to their end together or step by step.",
                [erasure.open_request, erasure.list_requests, erasure.run, erasure.status, erasure.accept,
                 erasure.purge, erasure.close, erasure.cancel, erasure.relocate]),
    "identity": ("Fleet", "Add an edge, renew certificates, replace keys, or revoke an edge.",
                 [identity.request, identity.add, identity.renew, identity.replace, identity.revoke]),
    "tpm": ("On a node", "Enrol a node's TPM: `key` on the node, then `enrol` on the coordinator.",
            [identity.key, identity.enrol]),
}  # fmt: skip
EXIT_CODES = (
    "Exit codes: 0 nothing found, 1 a bug, 2 bad input, 3 a node failed, 4 a finding, 5 inconclusive."
)


def _program(wanted: str) -> typer.Typer:
    """With just the command that is wanted, if there is one: building them all takes a tenth of a second."""
    app = typer.Typer(
        callback=lambda: None,  # so that one command is still called by its name
        help="Tell a real deletion from a phantom in split learning.",
        epilog=EXIT_CODES,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    commands = {each.__name__.split("_")[0]: (each, panel) for panel in COMMANDS for each in COMMANDS[panel]}
    for name in [wanted] if wanted in (*commands, *GROUPS) else [*commands, *GROUPS]:
        if name in GROUPS:
            panel, help_text, functions = GROUPS[name]
            app.add_typer(
                group := typer.Typer(help=help_text, no_args_is_help=True), name=name, rich_help_panel=panel
            )
            for function in functions:
                group.command(function.__name__.split("_")[0])(as_command(function))
        else:
            app.command(name, rich_help_panel=commands[name][1])(as_command(commands[name][0]))
    return app


def _without_flag_types(command: Any) -> Any:
    """Typer would show `<bool>` beside a flag, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for each in getattr(command, "commands", {}).values():
        _without_flag_types(each)
    return command


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own logging would repeat our messages
    notes = logging.getLogger("splitaudit.notes")
    notes.addHandler(_Notes())
    notes.propagate = False
    # An exception unwinds a testbed, and so stops its nodes and deletes its keys.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sweep()
        _without_flag_types(typer.main.get_command(_program("".join(sys.argv[1:2]))))(prog_name="splitaudit")
    except SplitAuditError as error:
        say(f"error: {error}", "red", errors=True)
        sys.exit(error.exit_code)
    except (ModuleNotFoundError, OSError) as error:
        say(f"error: {error if isinstance(error, OSError) else not_installed(error)}", "red", errors=True)
        sys.exit(InputError.exit_code)
