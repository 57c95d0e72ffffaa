"""Tells the person who asked for an erasure what a receipt knows to be left of the data."""

from collections.abc import Mapping, Sequence
from typing import Literal

from splitaudit_common.documents import Document
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Accounted, Kinds
from splitaudit_common.evidence.version import Backup, Export

MOST_NAMED = 8  # The receipt's first lines name so many places of one kind, and its last page names all.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Holding(Document):
    """Counts the originals of a request's data that one edge still has, and those that it deleted."""

    originals: int  # These files and rows are the data.
    altered: int = 0  # These files and rows may be the data in another form, or other people's.
    unplaced: int = 0  # These rows may still be there, altered and at another place.
    deleted: int = 0
    source: str = "its data files"
    kinds: Kinds | None = None  # An edge of an earlier release, or a request for a class, has no such counts.

    @property
    def look_alikes(self) -> int:
        return self.kinds.undecided if self.kinds else 0

    @classmethod
    def of(cls, account: Accounted) -> "Holding":
        return cls(
            originals=account.in_source - account.altered,
            altered=account.altered,
            unplaced=account.unplaced,
            deleted=account.deleted,
            source=account.source,
            kinds=account.kinds,
        )

    @property
    def in_words(self) -> str:
        parts = (
            (self.deleted, f"{counted(self.deleted, 'file')} deleted"),
            (self.originals, f"{self.originals:,} still in {self.source}"),
            (self.altered - self.look_alikes, f"{self.altered - self.look_alikes:,} that may be the same"),
            (self.look_alikes, f"{counted(self.look_alikes, 'look-alike')} undecided"),
            (self.unplaced, f"{self.unplaced:,} unaccounted for"),
        )
        return "; ".join(words for count, words in parts if count) or "none"


class Remnant(Document):
    """Describes one kind of thing that keeps an erasure from being complete."""

    kind: Literal[
        "model",
        "kept models",
        "originals",
        "altered",
        "look-alikes",
        "no subjects",
        "unsearched",
        "unplaced",
        "revoked",
        "backups",
        "exports",
    ]
    where: tuple[str, ...]  # These are devices, files or versions.
    sentence: str  # This is written for the person who asked.
    advice: str  # This is written for the operator.


UNPROVEN_MODEL = Remnant(
    kind="model",
    where=(),
    sentence="The model in service may still know the data. It passed tests, but tests cannot prove that it "
    "has forgotten.",
    advice="To train it again without the data, open a new request with: splitaudit erase",
)


def kept_models(versions: Sequence[str]) -> list[Remnant]:
    if not versions:
        return []
    sentence = (
        f"The system now keeps {counted(len(versions), 'model')} that may have been trained on the data."
    )
    advice = f"Retire {listing([*map(short, versions)])}, or erase the data again under a new name."
    return [Remnant(kind="kept models", where=tuple(versions), sentence=sentence, advice=advice)]


def _devices(counts: Mapping[str, int]) -> str:
    named = listing([f"{edge} ({count:,})" for edge, count in counts.items()], MOST_NAMED)
    return f"the device{'s' * (len(counts) > 1)} {named}"


def on_edges(name: str, holdings: Mapping[str, Holding]) -> list[Remnant]:
    remnants = []
    if counts := {edge: holding.originals for edge, holding in holdings.items() if holding.originals}:
        sentence = f"Originals of the data are still stored on {_devices(counts)}. No training may use them."
        advice = (
            f"Delete files with `splitaudit erase {name} --delete-originals`. Rows of a larger file are "
            f"yours to delete; then run `splitaudit erase {name}`."
        )
        remnants.append(Remnant(kind="originals", where=tuple(counts), sentence=sentence, advice=advice))
    relocate = f"splitaudit erasure relocate {name} --forget-records FILE, or --gone"
    altered = {edge: holding.altered - holding.look_alikes for edge, holding in holdings.items()}
    if counts := {edge: count for edge, count in altered.items() if count}:
        sentence = (
            "Data that may be the same, changed or under another name, is still stored on "
            f"{_devices(counts)}. No training may use it."
        )
        advice = f"Delete it yourself, or say whether it is the same: {relocate}"
        remnants.append(Remnant(kind="altered", where=tuple(counts), sentence=sentence, advice=advice))
    if counts := {edge: holding.look_alikes for edge, holding in holdings.items() if holding.look_alikes}:
        sentence = (
            f"Pictures or records that may be the same are still stored on {_devices(counts)}, "
            "until somebody has looked at them. No training may use them."
        )
        advice = (
            f"List them with `splitaudit find --erasure {name}`. "
            f"Then: splitaudit erase {name} --look-alikes erase, or keep"
        )
        remnants.append(Remnant(kind="look-alikes", where=tuple(counts), sentence=sentence, advice=advice))
    if blind := [
        edge for edge, holding in holdings.items() if holding.kinds and holding.kinds.lacks_subjects
    ]:
        sentence = (
            f"Records of the person may still be on {listing(blind, MOST_NAMED)}, "
            "which cannot tell whose its records are."
        )
        advice = (
            "Set subject_pattern or subject_column in its node.toml, "
            "and erase the subject again under a new name."
        )
        remnants.append(Remnant(kind="no subjects", where=tuple(blind), sentence=sentence, advice=advice))
    if unread := [edge for edge, holding in holdings.items() if holding.kinds and holding.kinds.unsearched]:
        sentence = f"Records of the person may be in files that {listing(unread, MOST_NAMED)} does not read."
        advice = (
            "`splitaudit inspect --data` names the splits and files that are not used. Take the person out "
            f"of those, move them out of the edge's data, and run: splitaudit erase {name}"
        )
        remnants.append(Remnant(kind="unsearched", where=tuple(unread), sentence=sentence, advice=advice))
    if counts := {edge: holding.unplaced for edge, holding in holdings.items() if holding.unplaced}:
        sentence = f"Originals may still be stored on {_devices(counts)}, whose data has been rearranged."
        advice = f"Say where the records are now: {relocate}"
        remnants.append(Remnant(kind="unplaced", where=tuple(counts), sentence=sentence, advice=advice))
    return remnants


def _copied(
    kind: Literal["backups", "exports"], noun: str, files: Sequence[Backup | Export]
) -> list[Remnant]:
    if not files:
        return []
    names = listing([f"{copy.file} of {copy.time[:10]}" for copy in files], MOST_NAMED // 2)
    sentence = f"A model that may know the data is still in {counted(len(files), noun)}: {names}."
    advice = f"Once every copy of one is gone, say so: splitaudit {kind} --destroyed NAME"
    return [Remnant(kind=kind, where=tuple(copy.file for copy in files), sentence=sentence, advice=advice)]


def out_of_reach(
    revoked: Sequence[str], backups: Sequence[Backup], exports: Sequence[Export]
) -> list[Remnant]:
    remnants = []
    if revoked:
        sentence = (
            f"The data, or a model trained on it, may still be on {listing(list(revoked), MOST_NAMED)}, "
            "which left service without confirming."
        )
        advice = f"Once its disk is wiped, say so: splitaudit identity revoke {revoked[0]} --destroyed"
        remnants.append(Remnant(kind="revoked", where=tuple(revoked), sentence=sentence, advice=advice))
    return remnants + _copied("backups", "backup", backups) + _copied("exports", "exported file", exports)
