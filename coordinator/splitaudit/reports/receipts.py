"""Puts a judged erasure into sentences, for the terminal and for receipt.html. None of them is signed."""

from abc import abstractmethod
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from pydantic import Field

from splitaudit.judging import merging, results
from splitaudit.judging.attestation import Attestation
from splitaudit.judging.questions import ErasureQuestion, ExactQuestion, Particulars
from splitaudit.judging.verdicts import PASS, Verdict
from splitaudit.reports import remains, sentences
from splitaudit.reports.findings import Basis, weakest_basis
from splitaudit.reports.remains import Holding, Remnant, counted
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, added, computed
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Kinds
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Backup, Export

_ONLY_IDENTICAL = (
    "A copy under another name that was resized, cropped or compressed again. It is not recognised."
)
_ONLY_THE_SAME_PICTURE = (
    "Another picture of the same person, or a copy that was much altered. The search finds the same picture, "
    "and not the same face."
)
_ALWAYS = (
    "Copies that were made outside this system, and files that are no part of a device's data.",
    "Blocks that a disk keeps after they were deleted or overwritten.",
    "A dishonest device. A signature shows which machine gave an answer, and not that the answer is true.",
)


def _names(forget: Forget, stated: tuple[str, ...], attestation: Attestation) -> tuple[str, ...]:
    """Returns the names of the erased classes. Older receipts give a class only by its label."""
    classes = attestation.nodes[SERVER].measurement.classes
    return stated or tuple(classes[label] if label < len(classes) else str(label) for label in forget.classes)


class _Receipt(Document):
    """Holds what both kinds of receipt say about the data that remains."""

    later: results.FollowUpResult | None = added(None)

    @abstractmethod
    def _question(self) -> ErasureQuestion | ExactQuestion: ...

    @abstractmethod
    def _first_holdings(self) -> dict[str, Holding]:
        """Returns what each edge had when the request was closed."""

    @abstractmethod
    def _caveats(self) -> Iterator[str]:
        """Gives the reservations that belong to this kind of receipt."""

    @property
    @abstractmethod
    def by(self) -> Literal["subject", "photo"] | None:
        """Says whether the request named a person or a photo, and not records."""

    @property
    @abstractmethod
    def records(self) -> int: ...

    @property
    def rests_on_tests(self) -> bool:
        return False

    @property
    def destroyed(self) -> tuple[str, ...]:
        return (self.later.question if self.later else self._question()).destroyed

    @property
    def particulars(self) -> Particulars | None:
        return (self.later.question if self.later else self._question()).particulars

    @property
    def backups(self) -> tuple[Backup, ...]:
        return (self.later.question if self.later else self._question()).backups

    @property
    def exports(self) -> tuple[Export, ...]:
        return (self.later.question if self.later else self._question()).exports

    @property
    def holdings(self) -> dict[str, Holding]:
        """Returns each edge's last word on its originals."""
        holdings = self._first_holdings()
        if self.later:
            holdings = holdings | {edge: Holding.of(account) for edge, account in self.later.accounts.items()}
        return {edge: holding for edge, holding in holdings.items() if edge not in self.destroyed}

    @property
    def originals(self) -> dict[str, str]:
        return {edge: holding.in_words for edge, holding in self.holdings.items()}

    @computed
    def found(self) -> Kinds:
        """Returns what all the edges have found between them, by how they found it."""
        edges = [holding.kinds for holding in self.holdings.values() if holding.kinds]
        counts = ("named", "copies", "undecided", "erased", "kept")
        return Kinds(
            **{name: sum(getattr(kinds, name) for kinds in edges) for name in counts},
            pictures=max((kinds.pictures for kinds in edges), default=0),
            bars_subjects=bool(edges) and all(kinds.bars_subjects for kinds in edges),
            lacks_subjects=any(kinds.lacks_subjects for kinds in edges),
        )

    @property
    def tally(self) -> str:
        """Counts the records of each kind in a sentence, if the edges have counted them."""
        found = self.found
        if not any(holding.kinds for holding in self.holdings.values()):
            return ""
        look_alikes = found.undecided + found.erased + found.kept
        copies = f"{found.copies:,} {'copy' if found.copies == 1 else 'copies'}"
        decisions = f" ({found.erased:,} erased, {found.kept:,} kept, {found.undecided:,} undecided)" * bool(
            look_alikes
        )
        barred = (
            " Any record of the person that comes later is kept out of training too." * found.bars_subjects
        )
        if self.matched_nothing:
            return f"No record matched.{barred}"
        named = counted(found.named, "named record")
        return f"Found: {named}, {copies} and {counted(look_alikes, 'look-alike')}{decisions}.{barred}"

    @property
    def matched_nothing(self) -> bool:
        found = self.found
        has_any = found.named or found.copies or found.undecided or found.erased
        return self.by is not None and not (
            self.records or has_any or any(holding.deleted for holding in self.holdings.values())
        )

    @computed
    def remains(self) -> list[Remnant]:
        revoked = [node for node in self._question().revoked if node not in self.destroyed]
        return [
            *([remains.UNPROVEN_MODEL] if self.rests_on_tests else []),
            *remains.kept_models(self.later.question.models if self.later else ()),
            *remains.on_edges(self._question().name, self.holdings),
            *remains.out_of_reach(revoked, self.backups, self.exports),
        ]

    @computed
    def complete(self) -> bool:
        return not self.remains

    @property
    def headline(self) -> str:
        if self.rests_on_tests:
            return "The model has passed tests, which is no proof that the data has gone from it."
        if self.complete and self.matched_nothing:
            return "No record matched the request, so there was nothing to erase."
        if self.complete:
            return "The erasure is complete."
        if self.later and self.later.question.models:
            return "The data was removed from the model, but another model that may know it has come since."
        return "The data has been removed from the model in service, but some of it remains elsewhere."

    @property
    def caveats(self) -> list[str]:
        wiped = f"That the disk of {', '.join(self.destroyed)} was wiped is the operator's word."
        partly = [
            edge for edge, holding in self.holdings.items() if holding.kinds and holding.kinds.has_nameless
        ]
        nameless = f"Some records on {listing(partly)} name no person, and were only compared as pictures."
        return [*self._caveats(), *([wiped] if self.destroyed else []), *([nameless] if partly else [])]

    @property
    def not_covered(self) -> list[str]:
        return [*self.caveats, _ONLY_THE_SAME_PICTURE if self.found.pictures else _ONLY_IDENTICAL, *_ALWAYS]

    def _outcome(self, subject: str) -> str:
        opening = f"Erasure request {self._question().name}, for {subject}, is"
        if self.complete:
            return f"{opening} complete. {self.tally}".strip()
        parts = [f"{opening} not complete.", self.tally, *(remnant.sentence for remnant in self.remains)]
        return " ".join(filter(None, parts))


def _subject(forget: Forget, class_names: tuple[str, ...], records: int, by: str | None, alike: bool) -> str:
    if forget.classes:
        return f"every sample of class {listing(class_names)}"
    if forget.edge:
        return f"all the training data of the device {forget.edge}"
    copy = "copy" if alike else "identical copy"
    if by:
        return (
            f"every record of one person, and every {copy} of those"
            if by == "subject"
            else "every copy of one picture"
        )
    if not records:
        return "the records that the request lists"
    return f"{counted(records, 'record')}, and every {copy} of {'it' if records == 1 else 'them'}"


class ErasureReport(results.ErasureResult, _Receipt):
    """Reports on a request that was taken step by step."""

    def _question(self) -> ErasureQuestion:
        return self.question

    def _first_holdings(self) -> dict[str, Holding]:
        return {
            edge: Holding(
                originals=count - self.altered.get(edge, 0),
                altered=self.altered.get(edge, 0),
                unplaced=self.unplaced.get(edge, 0),
                kinds=self.kinds.get(edge),
            )
            for edge, count in self.in_source.items()
        }

    @property
    def verdict(self) -> Verdict:
        return merging.of_receipt(self.verdicts)

    @property
    def forget(self) -> Forget:
        return self.question.request.forget

    @property
    def opened(self) -> datetime:
        return datetime.fromisoformat(self.question.request.opened)

    @property
    def records(self) -> int:
        return self.question.request.records

    @property
    def by(self) -> Literal["subject", "photo"] | None:
        return self.question.request.by

    @property
    def class_names(self) -> tuple[str, ...]:
        return _names(self.forget, self.question.request.class_names, self.attestation)

    @property
    def replaced(self) -> str | None:
        """Returns the version that was live before, and that the erasure deleted."""
        before, version = self.question.request.before, self.question.version
        return None if version and version.digest() == before else before

    @computed
    def basis(self) -> Basis:
        return weakest_basis("logged" if judged.retrained else "tested" for judged in self.verdicts.values())

    @property
    def rests_on_tests(self) -> bool:
        return self.basis == "tested" and self.verdict == PASS

    @computed
    def rules(self) -> int:
        """Returns the number of the oldest rules that any edge's verdict rests on."""
        return min((judged.rules for judged in self.verdicts.values()), default=1)

    @property
    def subject(self) -> str:
        return _subject(self.forget, self.class_names, self.records, self.by, bool(self.found.pictures))

    @property
    def grounds(self) -> list[str]:
        reasons = []
        if not self.rests_on_tests:
            reasons.append(
                "Signed logs show that the model in service was trained from the start without the data."
            )
        if self.verdict == PASS and (self.rules < 3 or self.rests_on_tests):
            reasons.append("The model passed the tests on every device.")
        elif self.verdict != PASS:
            reasons.append(
                "Tests could not tell whether it knows the data, so this rests on those logs alone."
            )
        if self.rests_on_tests:
            reasons.append(
                "It was changed to forget the data, or came from elsewhere. Tests are no proof of that."
            )
        return reasons

    @computed
    def conclusion(self) -> str:
        version = short(self.attestation.version or "")
        footing = "which is no proof of deletion" if self.rests_on_tests else "and signed logs show a retrain"
        basis = (
            f"It passed rules {self.rules} on every edge, {footing}."
            if self.verdict == PASS
            else "Verification could not decide, so this rests on signed logs of a retrain without the data."
        )
        return (
            f"{self._outcome(self.subject)} Every node serves version {version}, "
            f"stores no other, and has no decoded copy of the data. {basis}"
        )

    def _caveats(self) -> Iterator[str]:
        yield from sentences.declarations(
            name for judged in self.verdicts.values() for name in judged.declared
        )
        if self.rests_on_tests and self.rules == 1:
            yield "Rules 1 pass some models that still know the data, and no log shows a retrain."
        request = self.question.request
        if not self.forget.classes and (request.contents is None or request.unasked):
            yield "Copies on other edges were not looked for, since not every edge said what it held."

    @computed
    def warnings(self) -> list[str]:
        needed = any(pending.step in ("exclude", "unlearn", "verify") for pending in self.left)
        advice = (
            ["Keep the originals until the request is verified."]
            if needed and any(self.in_source.values())
            else []
        )
        return advice + self.caveats


class ExactReport(results.ExactResult, _Receipt):
    """Reports on a request that `erase` or `erasure run` took to its end."""

    layout: int = Field(exclude=True)  # This is the format number of its receipt.

    def _question(self) -> ExactQuestion:
        return self.question

    def _first_holdings(self) -> dict[str, Holding]:
        return {edge: Holding.of(account) for edge, account in self.accounts.items()}

    @property
    def verdict(self) -> str:
        """Returns whether the erasure is complete. Before format 3, a receipt judged the model alone."""
        return "complete" if self.complete or self.layout < 3 else "incomplete"

    @property
    def forget(self) -> Forget:
        return self.question.forget

    @property
    def opened(self) -> datetime:
        return self.question.opened

    @property
    def records(self) -> int:
        return self.question.records or (0 if self.by else len(self.question.ids))

    @property
    def by(self) -> Literal["subject", "photo"] | None:
        return self.question.by

    @property
    def class_names(self) -> tuple[str, ...]:
        return _names(self.forget, self.question.class_names, self.attestation)

    @property
    def replaced(self) -> str | None:
        """Returns the version that was live before, if the erasure trained another in its place."""
        retraining = self.question.retraining
        return (
            retraining.before if retraining and retraining.before != self.question.version.digest() else None
        )

    @computed
    def basis(self) -> Basis:
        return "logged"

    @computed
    def rules(self) -> int:
        return 2

    @computed
    def exact(self) -> bool:
        return self.question.retraining.exact if self.question.retraining else self.question.unchanged

    @computed
    def in_source(self) -> dict[str, int]:
        return {edge: holding.originals + holding.altered for edge, holding in self.holdings.items()}

    @property
    def subject(self) -> str:
        return _subject(self.forget, self.class_names, self.records, self.by, bool(self.found.pictures))

    def _how_the_model_changed(self) -> str:
        retraining = self.question.retraining
        if retraining is None and self.question.unchanged:
            return "The model in service was never trained on the data, so it did not need to change."
        if retraining is None:
            return "The model was replaced while the request was open, by one that never read the data."
        if retraining.exact:
            return (
                "The model was trained again, in the same way as before, as if the data had never been there."
            )
        if retraining.afresh:
            return (
                "The old model's training could not be repeated, so a new one was trained without the data."
            )
        return "The model was trained again, by the same steps as before, without the data."

    @property
    def grounds(self) -> list[str]:
        return [
            self._how_the_model_changed(),
            "Signed logs show that no model which the machines then kept was trained on the data.",
        ]

    @computed
    def conclusion(self) -> str:
        return (
            f"{self._outcome(self.subject)} {' '.join(self.grounds)} "
            f"The live version is {short(self.question.version.digest())}, and no node has a decoded copy."
        )

    def _caveats(self) -> Iterator[str]:
        if self.bases:
            bases = listing(self.bases)
            yield f"Training began from {bases}. That it holds none of the data is the operator's word."
        yield from sentences.declarations(self.declared)
        if self.forget.edge and self.forget.edge not in self.accounts:
            yield f"Copies on other edges may remain, since {self.forget.edge} did not confirm what it held."

    @property
    def departures(self) -> list[str]:
        """Says how the retrain differed from the training that the old model had."""
        retraining = self.question.retraining
        lines = []
        if retraining and retraining.skipped:
            lines.append(f"Skipped in retraining, since away or revoked: {', '.join(retraining.skipped)}.")
        if retraining and retraining.deleted:
            lines.append(
                f"Retraining also left out {counted(retraining.deleted, 'other sample')}, deleted since."
            )
        if retraining and retraining.altered:
            lines.append(
                f"Retraining read {counted(retraining.altered, 'other sample')} that had changed since."
            )
        if retraining and retraining.other_platform:
            lines.append(
                "Retraining had another platform, thread count or key of marks, which changes its bits."
            )
        return lines

    @computed
    def warnings(self) -> list[str]:
        return [*self.departures, *self.caveats]


ReceiptReport = ErasureReport | ExactReport
