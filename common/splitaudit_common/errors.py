"""Classifies errors by whose fault they are. Each carries the exit code that the command line gives."""


class SplitAuditError(Exception):
    """This is the base of all our errors. If it is raised itself, it reports a bug on another node."""

    exit_code = 1


class InputError(SplitAuditError):
    """A file, an option or a configuration is wrong."""

    exit_code = 2


class UnreadableError(InputError):
    """One sample's file is missing, damaged or half written. That says nothing about the others."""


class NodeError(SplitAuditError):
    """A node could not be reached, or refused."""

    exit_code = 3


class OutageError(NodeError):
    """A connection was lost, or a lease or job with it. The same command may work in a moment."""


class SilenceError(OutageError):
    """A call got no answer before its deadline."""


class LinkTimeoutError(OutageError):
    """A connection timed out, so that noticing the outage has already taken seconds."""


class OverBudgetError(NodeError):
    """A job would pass a node's memory budget, and its questions can be asked in waves."""


class DataLostError(NodeError):
    """An edge has lost much of its data, and counts as away until an operator accepts the loss."""

    edge = ""  # The coordinator sets this when the error reaches it.


class IntegrityError(SplitAuditError):
    """A state, a log, a signature or a record is not what it claims to be."""

    exit_code = 4


def not_installed(error: ModuleNotFoundError) -> str:
    """Returns advice to install a missing package.

    An edge's light install leaves out what only some data and models need.
    """
    module = (error.name or "").split(".")[0]
    package = module.replace("sklearn", "scikit-learn")
    return f"this needs {package}, which is not installed: pip install {package}"


def listing(names: list[str] | tuple[str, ...], most: int = 6) -> str:
    """Joins names for a message, and cuts the list short if there are many."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def short(digest: str) -> str:
    return digest[:10]
