"""The documents that the RPCs about an edge's data take and give. None of them is signed."""

import hashlib
import hmac
import posixpath
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from splitaudit_common.documents import Digest, Document, digest_of
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.names import as_posix, record_id

PROTOCOL = 3  # Raise it with any change to what nodes and coordinators say to each other.
Keyed = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # a digest that says nothing without the key
# This is listed among a request's samples once one of them has gone from its place while the request is open.
# It may have come back altered on any edge, so every edge must then distrust what has arrived since.
RECORD_MOVED = "f" * 32


def keyed_id(key: str, name: str) -> str:
    return hmac.new(key.encode(), record_id(name).encode(), hashlib.sha256).hexdigest()[:32]


def any_suffix(name: str) -> str:
    """Returns the id that stands for a file of this name under any suffix."""
    return f"{posixpath.splitext(as_posix(name))[0]}.*"


def salt_of(key: str) -> str:
    """Goes with a list of ids as one more, so that the list cannot be guessed from its digest."""
    return f"#{digest_of(key)}"


def digest_of_contents(contents: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(set(contents))).encode()).hexdigest()


class Locating(Document):
    lease: str
    erasure: str  # if the edge already excludes it, what it excludes is found too
    forget: Forget
    key: Digest
    ids: tuple[str, ...] = ()
    waited: float = 0  # The seconds since the request was recorded, if its ids could not be looked up then.


class Located(Document):
    named: dict[int, tuple[Keyed, ...]]  # by position in the list of ids
    others: tuple[Keyed, ...] = ()
    doubtful: tuple[Keyed, ...] = ()  # Those of `named` that may be somebody else's, and must not be deleted.
    # The positions of the ids whose rows may have shifted while the request waited.
    unplaced: tuple[int, ...] = ()


class Excluding(Document):
    erasure: str = Field(max_length=300)
    forget: Forget
    key: Digest
    contents: tuple[Keyed, ...] = ()
    ids: tuple[str, ...] = ()
    doubtful: tuple[Keyed, ...] = ()  # As in Located, like the next.
    unplaced: tuple[int, ...] = ()
    released: tuple[Keyed, ...] = ()  # Those of `contents` that have turned out to be other people's.
    keyed_ids: tuple[Keyed, ...] = ()  # In place of `ids`, which are not kept once a request is closed.
    lift: bool = False  # The request was cancelled, so its data comes off the list.
    only_close: bool = False  # The edge has purged the data, and need only learn that the request is closed.
    delete_originals: bool = False  # For a request that is closed already.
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


class Reviewing(Document):
    """Asks an edge to look at its data again."""

    lease: str = ""  # Without one, the edge waits only a moment for its data, and holds up no other command.
    accept_loss: bool = False  # The operator says that what is missing has gone for good.


class DataReport(Document):
    """What an operator needs to know about the state of one edge's data."""

    reading: bool = False  # The edge is still decoding changed files, so the rest may be out of date.
    lost: str = ""  # Why the edge counts as away, if it has lost much of its data.
    set_aside: int = 0  # Files and rows that cannot be read.
    set_aside_examples: tuple[str, ...] = ()  # Some of those, each with the reason.
    new_classes: dict[str, int] = Field(default_factory=dict)  # Training samples of classes not in node.toml.
    # The rest is by erasure request.
    moved: tuple[str, ...] = ()  # Open requests of which a sample has gone from this edge.
    altered: dict[str, int] = Field(default_factory=dict)  # As in Accounted, like the next.
    unplaced: dict[str, int] = Field(default_factory=dict)
    originals: dict[str, int] = Field(default_factory=dict)


class AddingClasses(Document):
    names: tuple[str, ...]  # Every class that the site has added, oldest first.


class Relocating(Document):
    """The operator's word that some of a request's records have these ids now."""

    lease: str
    erasure: str
    key: Digest
    ids: tuple[str, ...]
    no_others: bool  # Whatever else an edge has taken for those records is other people's data.
    trial: bool = False  # The edge only looks the ids up.


class Relocated(Document):
    found: tuple[int, ...]  # The positions of the ids that name a record on this edge.
    samples: tuple[Keyed, ...]
    rosters: tuple[Digest, ...]  # Those that list any of the samples.


class Wiping(Document):
    lease: str
    erasures: tuple[str, ...]
    keep: tuple[Digest, ...]  # states, besides those that it serves
    originals: tuple[str, ...] = ()  # the requests whose source files go too
    keep_rosters: bool = False  # that list the data
