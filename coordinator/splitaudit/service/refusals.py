"""Turns an error into an HTTP status, and into words for a page."""

from typing import NamedTuple

from splitaudit.requests.drafting import NoSubjectsError
from splitaudit_common.errors import InputError, NodeError


class UnknownError(InputError):
    """The caller has named something that does not exist."""


class ConflictError(InputError):
    """What the caller has named exists, but its state does not allow the call."""


_STATUSES = {UnknownError: 404, ConflictError: 409, InputError: 422, NodeError: 503}


class Cause(NamedTuple):
    sentence: str
    for_an_engineer: str = ""  # This may have commands and settings.


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def in_plain_words(cause: str | Exception) -> Cause:
    if isinstance(cause, NoSubjectsError):
        return Cause("No device knows whose its records are, until an engineer has set that up.", str(cause))
    if isinstance(cause, str | InputError):
        return Cause(str(cause))
    if isinstance(cause, NodeError):
        return Cause("The machines are busy, or did not answer. Try again in a moment.", str(cause))
    return Cause("Something is wrong that only an engineer can mend.", str(cause))
