"""What a receipt knows to be left of the data, in words for the person who asked."""

from collections.abc import Mapping, Sequence
from typing import Literal

from splitaudit_common.documents import Document
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Accounted
from splitaudit_common.evidence.version import Backup, Export

MOST_NAMED = 8  # The receipt's first lines name so many places of one kind, and its last page names all.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Holding(Document):
    """The originals that one edge has of a request's data, and had."""

    originals: int  # Files and rows that are the data.
    altered: int = 0  # Files and rows that may be the data in another form, or other people's.
    unplaced: int = 0  # Rows that may still be there, altered and at another place.
    deleted: int = 0
    source: str = "its data files"

    @classmethod
    def of(cls, account: Accounted) -> "Holding":
        return cls(
            originals=account.in_source - account.altered,
            altered=account.altered,
            unplaced=account.unplaced,
            deleted=account.deleted,
            source=account.source,
        )

    @property
    def in_words(self) -> str:
        parts = (
            (self.deleted, f"{counted(self.deleted, 'file')} deleted"),
            (self.originals, f"{self.originals:,} still in {self.source}"),
            (self.altered, f"{self.altered:,} that may be the same"),
            (self.unplaced, f"{self.unplaced:,} unaccounted for"),
        )
        return "; ".join(words for count, words in parts if count) or "none"


class Remnant(Document):
    """One kind of thing that keeps an erasure from being complete."""

    kind: Literal["model", "kept models", "originals", "altered", "unplaced", "revoked", "backups", "exports"]
    where: tuple[str, ...]  # Devices or files.
    sentence: str  # For the person who asked.
    advice: str  # For the operator.


UNPROVEN_MODEL = Remnant(
    kind="model",
    where=(),
    sentence="The model in service may still know the data. It passed tests, but tests cannot prove that it "
    "has forgotten.",
    advice="To train it again without the data, open a new request with: splitaudit erase",
)


def kept_models(versions: Sequence[str]) -> list[Remnant]:
    sentence = (
        f"The system now keeps {counted(len(versions), 'model')} that may have been trained on the data."
    )
    advice = f"Retire {listing([*map(short, versions)])}, or erase the data again under a new name."
    return (
        [Remnant(kind="kept models", where=tuple(versions), sentence=sentence, advice=advice)]
        if versions
        else []
    )


def _devices(counts: Mapping[str, int]) -> str:
    named = listing([f"{edge} ({count:,})" for edge, count in counts.items()], MOST_NAMED)
    return f"the device{'s' * (len(counts) > 1)} {named}"


def on_edges(name: str, holdings: Mapping[str, Holding]) -> list[Remnant]:
    found = []
    if counts := {edge: each.originals for edge, each in holdings.items() if each.originals}:
        sentence = f"Originals of the data are still stored on {_devices(counts)}. No training may use them."
        advice = (
            f"Delete files with `splitaudit erase {name} --delete-originals`. Rows of a larger file are "
            f"yours to delete; then run `splitaudit erase {name}`."
        )
        found.append(Remnant(kind="originals", where=tuple(counts), sentence=sentence, advice=advice))
    relocate = f"splitaudit erasure relocate {name} --forget-records FILE, or --gone"
    if counts := {edge: each.altered for edge, each in holdings.items() if each.altered}:
        sentence = (
            "Data that may be the same, changed or under another name, is still stored on "
            f"{_devices(counts)}. No training may use it."
        )
        advice = f"Delete it yourself, or say whether it is the same: {relocate}"
        found.append(Remnant(kind="altered", where=tuple(counts), sentence=sentence, advice=advice))
    if counts := {edge: each.unplaced for edge, each in holdings.items() if each.unplaced}:
        sentence = f"Originals may still be stored on {_devices(counts)}, whose data has been rearranged."
        advice = f"Say where the records are now: {relocate}"
        found.append(Remnant(kind="unplaced", where=tuple(counts), sentence=sentence, advice=advice))
    return found


def _files(files: Sequence[Backup | Export]) -> str:
    return listing([f"{each.file} of {each.time[:10]}" for each in files], MOST_NAMED // 2)


def out_of_reach(
    revoked: Sequence[str], backups: Sequence[Backup], exports: Sequence[Export]
) -> list[Remnant]:
    found = []
    if revoked:
        sentence = (
            f"The data, or a model trained on it, may still be on {listing(list(revoked), MOST_NAMED)}, "
            "which left service without confirming."
        )
        advice = f"Once its disk is wiped, say so: splitaudit identity revoke {revoked[0]} --destroyed"
        found.append(Remnant(kind="revoked", where=tuple(revoked), sentence=sentence, advice=advice))
    if backups:
        files = counted(len(backups), "backup")
        sentence = f"A model that may know the data is still in {files}: {_files(backups)}."
        advice = "Once every copy of one is gone, say so: splitaudit backups --destroyed NAME"
        found.append(
            Remnant(kind="backups", where=tuple(e.file for e in backups), sentence=sentence, advice=advice)
        )
    if exports:
        files = counted(len(exports), "exported file")
        sentence = f"A model that may know the data is still in {files}: {_files(exports)}."
        advice = "Once every copy of one is gone, say so: splitaudit exports --destroyed NAME"
        found.append(
            Remnant(kind="exports", where=tuple(e.file for e in exports), sentence=sentence, advice=advice)
        )
    return found
