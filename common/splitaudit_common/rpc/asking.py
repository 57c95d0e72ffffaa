"""Defines what the RPC Ask takes and gives."""

from typing import Annotated

from pydantic import Field

from splitaudit_common.documents import Document
from splitaudit_common.evidence.questions import Enquiry
from splitaudit_common.evidence.requests import Keyed
from splitaudit_common.identity.signing import Signed


class Asking(Document):
    """Asks one node a question that it can answer alone."""

    lease: str
    question: Annotated[Enquiry, Field(discriminator="kind")]
    records: tuple[str, ...] = ()  # For a Survey, these are the ids whose digest its forget set holds.
    # These are the samples that it names on any edge, as digests under `key`.
    samples: tuple[Keyed, ...] = ()
    key: str = ""


class Answered(Document):
    """Holds a node's reply to an `Asking`."""

    testimony: Signed
    held: tuple[int, ...] = ()  # For a Survey, these are the positions in `records` of the ids that it has.
