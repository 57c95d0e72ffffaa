"""Builds and runs the `splitaudit` program."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer

from splitaudit.cli import (
    backups,
    callers,
    casework,
    coordinator,
    erasure,
    examining,
    exports,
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

# Commands are grouped by their panel in --help. Each is named as its function is, up to any underscore.
COMMANDS: dict[str, list[Callable[..., Any]]] = {
    "Audit": [scenarios.demo, examining.audit, examining.verify, examining.unlearn, scenarios.drill,
              scenarios.reproduce, scenarios.benchmark],
    "Offline": [offline.check, offline.inspect, offline.diff, offline.mark],
    "Site": [operating.init, operating.status, operating.attest, operating.log, operating.train,
             operating.recalibrate, operating.snapshot, operating.import_checkpoint, exports.export,
             exports.exports, exports.identify, operating.tag],
    "Erasure": [erasure.find, erasure.erase, erasure.replay],
    "Fleet": [releasing.versions, releasing.rollout, releasing.rollback, releasing.retire, releasing.watch],
    "Unattended": [coordinator.coordinator, callers.actions, backups.backup, backups.backups,
                   backups.restore, backups.recover],
    "On a node": [nodes.server, nodes.edge, nodes.classify, nodes.health, nodes.doctor],
}  # fmt: skip
GROUPS: dict[str, tuple[str, str, list[Callable[..., Any]]]] = {
    "erasure": ("Erasure", "Open requests, and take them to their end together or step by step.",
                [erasure.open_request, erasure.list_requests, erasure.run, erasure.status, erasure.accept,
                 erasure.purge, erasure.close, erasure.cancel, erasure.relocate,
                 erasure.decide, erasure.lift, casework.approve, casework.extend, casework.hold,
                 casework.release, casework.amend]),
    "identity": ("Fleet", "Add an edge, renew certificates, replace keys, or revoke an edge.",
                 [identity.request, identity.add, identity.renew, identity.replace, identity.revoke]),
    "token": ("Unattended", "Give programs tokens of their own for the service, and revoke those.",
              [callers.add, callers.list_tokens, callers.revoke]),
    "tpm": ("On a node", "Enrol a node's TPM: `key` on the node, then `enrol` on the coordinator.",
            [identity.key, identity.enrol]),
}  # fmt: skip
EXIT_CODES = "Exit codes: 0 nothing found, 1 a bug, 2 bad input, 3 a node failed, 4 a finding, 5 not settled."


def _program(wanted: str) -> typer.Typer:
    """Builds only the wanted command, if it exists, since building them all takes a tenth of a second."""
    app = typer.Typer(
        callback=lambda: None,  # With a callback, Typer still calls a lone command by its name.
        help="Tell a real deletion from a phantom in split learning.",
        epilog=EXIT_CODES,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    commands = {
        function.__name__.split("_")[0]: (function, panel)
        for panel in COMMANDS
        for function in COMMANDS[panel]
    }
    for name in [wanted] if wanted in (*commands, *GROUPS) else [*commands, *GROUPS]:
        if name in GROUPS:
            panel, help_text, functions = GROUPS[name]
            group = typer.Typer(help=help_text, no_args_is_help=True)
            app.add_typer(group, name=name, rich_help_panel=panel)
            for function in functions:
                own = function.__name__.split("_")[0]
                group.command(own)(as_command(function, f"{name} {own}"))
        else:
            app.command(name, rich_help_panel=commands[name][1])(as_command(commands[name][0], name))
    return app


def _without_flag_types(command: Any) -> Any:
    """Hides the `<bool>` that Typer would show beside a flag, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _without_flag_types(subcommand)
    return command


class _Notes(logging.Handler):
    """Shows the notes that the library logs as warnings on the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Logging by gRPC itself would repeat our messages.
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
