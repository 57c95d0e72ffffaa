"""Defines the documents that the RPCs about an edge's data take and give. None of them is signed."""

import hashlib
import hmac
import posixpath
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from splitaudit_common.documents import Digest, Document, added, digest_of
from splitaudit_common.evidence.questions import Forget, Source
from splitaudit_common.names import as_posix, record_id

PROTOCOL = 5  # Raise it with any change to what nodes and coordinators say to each other.
# A keyed digest, which reveals nothing to anyone who lacks the key.
Keyed = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
# This is listed among a request's samples once one of them has gone from its place while the request is open.
# It may have come back altered on any edge, so every edge must then distrust what has arrived since.
RECORD_MOVED = "f" * 32
MOST_LISTED = 10_000  # An edge lists no more records than this in one answer.


# A picture's signature, encrypted under a request's key. Its first 32 digits are a keyed digest of it.
Sealed = Annotated[str, Field(pattern=r"^[0-9a-f]{32,1024}$")]
Decision = Literal["erase", "keep"]


def keyed_id(key: str, name: str) -> str:
    return hmac.new(key.encode(), record_id(name).encode(), hashlib.sha256).hexdigest()[:32]


def any_suffix(name: str) -> str:
    """Returns the id that stands for a file of this name under any suffix."""
    return f"{posixpath.splitext(as_posix(name))[0]}.*"


def salt_of(key: str) -> str:
    """Returns an extra entry for a list of ids, so that the list cannot be guessed from its digest."""
    return f"#{digest_of(key)}"


def all_that_is_told(samples: Iterable[str], subjects: Iterable[str], signatures: Iterable[str]) -> set[str]:
    """Returns keyed digests of all that an edge must look for. A receipt shows that each edge got them."""
    return {*samples, *subjects, *(sealed[:32] for sealed in signatures)}


def digest_of_contents(contents: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(set(contents))).encode()).hexdigest()


class Locating(Document):
    """Asks an edge for the keyed digests of the samples that an erasure request names."""

    lease: str
    # The request's name. If the edge already excludes it but was never given digests for it, the edge answers
    # with the samples that it excludes.
    erasure: str
    forget: Forget
    key: Digest
    ids: tuple[str, ...] = ()
    waited: float = 0  # The seconds since the request was recorded, if its ids could not be looked up then.
    by_likeness: bool = True  # The edge also gives the signatures of the samples.


class Located(Document):
    """Answers a Locating with the keyed digests of the samples that the edge found."""

    named: dict[int, tuple[Keyed, ...]]  # The samples that each id names, by the id's position in the list.
    others: tuple[Keyed, ...] = ()
    # The samples in `named` that may be somebody else's, and so must not be deleted.
    doubtful: tuple[Keyed, ...] = ()
    # The positions of the ids whose rows may have shifted while the request waited.
    unplaced: tuple[int, ...] = ()
    subjects: tuple[Keyed, ...] = ()  # The subjects that the ids name, whether or not they have records here.
    signatures: tuple[Sealed, ...] = ()
    released: tuple[Keyed, ...] = ()  # A person has decided that these look-alikes are other people's.
    other_spellings: tuple[str, ...] = ()  # These subjects differ from a named one only in their capitals.


class Excluding(Document):
    """Tells an edge to stop using the samples of an erasure request, or updates an exclusion that it has."""

    erasure: str = Field(max_length=300)
    forget: Forget
    key: Digest
    contents: tuple[Keyed, ...] = ()
    ids: tuple[str, ...] = ()
    doubtful: tuple[Keyed, ...] = ()  # This and `unplaced` have the same meanings as in Located.
    unplaced: tuple[int, ...] = ()
    released: tuple[Keyed, ...] = ()  # The samples in `contents` that have turned out to be other people's.
    # These stand in for `ids`, which are not kept once a request is closed.
    keyed_ids: tuple[Keyed, ...] = ()
    lift: bool = False  # The request was cancelled, so its data comes off the list.
    only_close: bool = False  # The edge has purged the data, and need only learn that the request is closed.
    # The edge is to delete the source files of a request that is already closed.
    delete_originals: bool = False
    closed: bool = False  # The request is closed, so the edge purges the data at once.
    # The edge was told of this request before, so if it does not know the request, it has lost its list.
    again: bool = False
    trial: str = ""  # In a dry run, this names the only lease under which the exclusion applies.
    subjects: tuple[Keyed, ...] = ()  # Every record of these people is excluded, whenever it comes.
    subjects_lifted: bool = False  # Their records that come from now on may be used.
    signatures: tuple[Sealed, ...] = ()  # So is every copy and look-alike of these pictures.
    decision: Decision | None = None  # This settles the look-alikes that the edge has found so far.
    decided: tuple[Keyed, ...] | None = None  # If this is set, the decision is for these samples only.
    listing: bool = False  # The answer is to list the records.
    previews: bool = False  # It is to show some of them too, if the edge's configuration allows that.
    # No original is deleted if one of these requests shares a file with it, and the answer names those.
    on_legal_hold: tuple[str, ...] = ()


class FoundRecord(Document):
    """One record that an exclusion covers, and why."""

    edge: str
    id: str
    how: Literal["named", "copy", "look-alike"]
    sample: str = added("")  # A decision names it by this keyed digest, which comes with the previews.
    preview: str = added("")  # A small JPEG, in base64.


class Matched(Document):
    """Answers an Excluding with what the exclusion covers on one edge."""

    train: int
    test: int
    new_copies: int = 0  # The number of training samples that the exclusion did not cover before.
    files: int = 0  # The number of originals that could be deleted.
    examples: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()  # Some of the files that the edge may not delete.
    held_by: tuple[str, ...] = added(())  # These requests are on legal hold, and cover some of the files too.
    # The edge reads one shard of a data set, so deleting a file would move the later ones to other edges.
    sharded: bool = False
    records: tuple[FoundRecord, ...] = added(())  # These are the first MOST_LISTED, if they were asked for.
    # The edge has found these samples by their subject or their likeness.
    found: tuple[Keyed, ...] = added(())


class Reviewing(Document):
    """Asks an edge to look at its data again."""

    # Without a lease, the edge waits only a moment for its data, and holds up no other command.
    lease: str = ""
    accept_loss: bool = False  # The operator says that what is missing has gone for good.


class DataReport(Document):
    """Tells an operator about the state of one edge's data."""

    reading: bool = False  # The edge is still decoding changed files, so the rest may be out of date.
    lost: str = ""  # The reason why the edge counts as away, if it has lost much of its data.
    set_aside: int = 0  # The number of files and rows that cannot be read.
    set_aside_examples: tuple[str, ...] = ()  # Some of the unreadable files and rows, each with the reason.
    # The number of training samples in each class that is not in node.toml.
    new_classes: dict[str, int] = Field(default_factory=dict)
    columns: tuple[str, ...] = ()  # The headings of the columns in which a record can be looked up.
    subject_column: str = ""
    knows_subjects: bool = False
    # The remaining fields name erasure requests, or are keyed by their names.
    moved: tuple[str, ...] = ()  # The open requests that have a sample which has gone from this edge.
    # This and `unplaced` have the same meanings as in Accounted.
    altered: dict[str, int] = Field(default_factory=dict)
    unplaced: dict[str, int] = Field(default_factory=dict)
    originals: dict[str, int] = Field(default_factory=dict)
    look_alikes: dict[str, int] = Field(default_factory=dict)  # Nobody has decided on these yet.
    crowded: tuple[str, ...] = ()  # These have so many look-alikes that they wait for the decision.
    unreported: tuple[str, ...] = ()  # The edge has learnt of samples of these, and `Locate` will tell.
    gains: dict[str, int] = Field(default_factory=dict)  # So many joined these classes after the closing.
    # These rosters list samples that turned out to be a request's only after it was closed.
    late_rosters: dict[str, tuple[Digest, ...]] = Field(default_factory=dict)


class AddingClasses(Document):
    """Tells an edge which classes the site has added to those of node.toml."""

    names: tuple[str, ...]  # Every class that the site has added, oldest first.


class Relocating(Document):
    """Gives an edge the operator's word that some of a request's records have moved to these ids."""

    lease: str
    erasure: str
    key: Digest
    ids: tuple[str, ...]
    no_others: bool  # Whatever else an edge has taken for those records is other people's data.
    trial: bool = False  # The edge only looks the ids up.


class Relocated(Document):
    """Answers a Relocating with what the ids name on one edge."""

    found: tuple[int, ...]  # The positions of the ids that name a record on this edge.
    samples: tuple[Keyed, ...]
    rosters: tuple[Digest, ...]  # The rosters that list any of the samples.


class Wiping(Document):
    """Tells a node to purge what it still holds of the data of some erasure requests."""

    lease: str
    erasures: tuple[str, ...]
    keep: tuple[Digest, ...]  # The states to keep, besides those that the node serves.
    originals: tuple[str, ...] = ()  # The requests whose source files are to be deleted too.
    on_legal_hold: tuple[str, ...] = ()  # This has the same meaning as in Excluding.
    # The rosters that list the data are kept, since a later erasure may have to repeat their steps.
    keep_rosters: bool = False
    keep_sums: tuple[Source, ...] = ()  # The server deletes the sums of every other roster.


class FileComparison(Document):
    """Says how two exported files did on the same test samples of an edge."""

    samples: int
    agreeing: int  # Both give the same class for this many.
    right: tuple[int, int]
