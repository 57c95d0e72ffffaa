"""The documents that the RPCs about data take and give. Only the answer to an `Asking` is signed."""

import hashlib
import hmac
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from splitaudit_common.documents import Digest, Document, digest_of
from splitaudit_common.evidence.questions import Enquiry, Forget
from splitaudit_common.names import record_id

PROTOCOL = 3  # Raise it with any change to what nodes and coordinators say to each other.
Keyed = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # a digest that says nothing without the key


def keyed_id(key: str, name: str) -> str:
    return hmac.new(key.encode(), record_id(name).encode(), hashlib.sha256).hexdigest()[:32]


def salt_of(key: str) -> str:
    """Goes with a list of ids as one more, so that the list cannot be guessed from its digest."""
    return f"#{digest_of(key)}"


def digest_of_contents(contents: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(set(contents))).encode()).hexdigest()


class Asking(Document):
    lease: str
    question: Annotated[Enquiry, Field(discriminator="kind")]


class Locating(Document):
    erasure: str  # if the edge already excludes it, what it excludes is found too
    forget: Forget
    key: Digest
    ids: tuple[str, ...] = ()


class Located(Document):
    named: dict[int, tuple[Keyed, ...]]  # by position in the list of ids
    others: tuple[Keyed, ...] = ()


class Excluding(Document):
    erasure: str = Field(max_length=300)
    forget: Forget
    key: Digest
    contents: tuple[Keyed, ...] = ()
    ids: tuple[str, ...] = ()
    lift: bool = False  # The request was cancelled, so its data comes off the list.
    closed: bool = False  # so the data is purged at once
    again: bool = False  # the edge was told before, and has lost its list
    trial: str = ""  # a lease, which alone is to know of it


class Matched(Document):
    """What an exclusion covers on one edge."""

    train: int
    test: int
    new_copies: int = 0  # training samples that it covers only now
    files: int = 0  # originals that could be deleted
    examples: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()  # some files that the edge may not delete
    sharded: bool = False  # deleting a file would move the later ones to other edges


class Wiping(Document):
    lease: str
    erasures: tuple[str, ...]
    keep: tuple[Digest, ...]  # states, besides those that it serves
    originals: tuple[str, ...] = ()  # the requests whose source files go too
    keep_rosters: bool = False  # that list the data
