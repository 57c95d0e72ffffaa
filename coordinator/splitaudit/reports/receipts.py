"""A judged erasure with its sentences, for the terminal and for receipt.html. None of them is signed."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from splitaudit.judging import merging, results
from splitaudit.judging.attestation import Attestation
from splitaudit.judging.verdicts import PASS, Verdict
from splitaudit.reports import sentences
from splitaudit.reports.findings import Basis, weakest_basis
from splitaudit.reports.provenance import forgotten
from splitaudit_common.config import SERVER
from splitaudit_common.documents import computed
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Backup

_ALWAYS = (
    "A copy that was resized, cropped or compressed again. Only identical samples are recognised.",
    "Backups, exported models, and files that are no part of the data that a device has loaded.",
    "Blocks that a disk keeps after they were deleted or overwritten.",
    "A dishonest device. A signature shows which machine gave an answer, and not that the answer is true.",
)


def _classes(attestation: Attestation) -> tuple[str, ...]:
    return attestation.nodes[SERVER].measurement.classes


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _subject(forget: Forget, classes: tuple[str, ...], records: str) -> str:
    if forget.classes:
        return f"every sample of {forgotten(forget, classes)}"
    return records if forget.records else f"all the training data of the device {forget.edge}"


def _revoked(edges: tuple[str, ...]) -> list[str]:
    return [f"Revoked, and so not covered: {', '.join(edges)}."] if edges else []


def _backups(backups: Sequence[Backup]) -> list[str]:
    named = "; ".join(f"{each.file} of {each.time[:10]} ({short(each.id)})" for each in backups)
    return [f"These backups still hold a model that may know the data: {named}."] if backups else []


class ErasureReport(results.ErasureResult):
    """Of a request that was taken step by step."""

    @property
    def verdict(self) -> Verdict:
        return merging.of_receipt(self.verdicts)

    @property
    def forget(self) -> Forget:
        return self.question.request.forget

    @property
    def opened(self) -> datetime:
        return datetime.fromisoformat(self.question.request.opened)

    @computed
    def basis(self) -> Basis:
        return weakest_basis(each.retrained for each in self.verdicts.values())

    @computed
    def rules(self) -> int:
        """The oldest that any edge's verdict rests on."""
        return min((each.rules for each in self.verdicts.values()), default=1)

    @property
    def subject(self) -> str:
        return _subject(self.forget, _classes(self.attestation), "the records that the request lists")

    @property
    def grounds(self) -> list[str]:
        found = []
        if self.basis == "logged" or self.verdict != PASS:
            found.append(
                "Signed logs show that the model in service was trained from the start without the data."
            )
        if self.verdict == PASS:
            found.append(f"The model passed the tests of rules {self.rules} on every device.")
        if self.basis == "tested" and self.verdict == PASS:
            found.append(
                "It was changed to forget the data, or came from elsewhere. Tests are no proof of that."
            )
        if self.verdict != PASS:
            found.append("Tests could not tell whether it knows the data, so this rests on those logs alone.")
        return found

    @computed
    def conclusion(self) -> str:
        basis = (
            f"It passed rules {self.rules} on every edge, which is no proof of deletion."
            if self.verdict == PASS
            else "Verification could not decide, so this rests on signed logs of a retrain without the data."
        )
        return (
            f"Erasure request {self.question.name}, "
            f"for {forgotten(self.forget, _classes(self.attestation))}, "
            f"is complete: every node serves version {short(self.attestation.version or '')}, "
            "stores no other, "
            f"and has no decoded copy of the data. {basis}"
        )

    @property
    def originals(self) -> dict[str, str]:
        return {
            edge: f"{n:,} remain in its data files" if n else "none" for edge, n in self.in_source.items()
        }

    @property
    def caveats(self) -> list[str]:
        found = sentences.declarations(name for each in self.verdicts.values() for name in each.declared)
        if self.verdict == PASS and (self.rules, self.basis) == (1, "tested"):
            found.append("Rules 1 pass some models that still know the data, and no log shows a retrain.")
        if not self.forget.classes and (
            self.question.request.contents is None or self.question.request.unasked
        ):
            found.append("Copies on other edges were not looked for, since a node ran an earlier release.")
        return found + _revoked(self.question.revoked) + _backups(self.question.backups)

    @property
    def not_covered(self) -> list[str]:
        return [*self.caveats, *_ALWAYS]

    @computed
    def warnings(self) -> list[str]:
        needed = any(each.step in ("exclude", "unlearn", "verify") for each in self.left)
        advice = (
            "Keep them until the request is verified."
            if needed
            else "They are excluded, and yours to delete."
        )
        held = [(edge, count) for edge, count in self.in_source.items() if count]
        return [
            f"The files of {edge} still hold {n} erased samples. {advice}" for edge, n in held
        ] + self.caveats


class ExactReport(results.ExactResult):
    """Of a request that `erase` or `erasure run` took to its end."""

    @property
    def verdict(self) -> str:
        return "complete"

    @property
    def forget(self) -> Forget:
        return self.question.forget

    @property
    def opened(self) -> datetime:
        return self.question.opened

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
        return {edge: each.in_source for edge, each in self.accounts.items()}

    @property
    def subject(self) -> str:
        count = len(self.question.ids)
        records = f"{counted(count, 'record')}, and every identical copy of {'it' if count == 1 else 'them'}"
        return _subject(self.forget, _classes(self.attestation), records)

    def _grounds(self) -> Iterator[str]:
        if (retraining := self.question.retraining) is None and self.question.unchanged:
            yield "The model in service was never trained on the data, so it did not need to change."
        elif retraining is None:
            yield "The model was replaced while the request was open, by one that never read the data."
        elif retraining.exact:
            yield (
                "The model was trained again, in the same way as before, as if the data had never been there."
            )
        elif retraining.afresh:
            yield "The old model's training could not be repeated, so a new one was trained without the data."
        else:
            yield "The model was trained again, by the same steps as before, without the data."
        yield "Signed logs show that no model which the machines still keep was trained on the data."

    @property
    def grounds(self) -> list[str]:
        return list(self._grounds())

    @computed
    def conclusion(self) -> str:
        return (
            f"Erasure request {self.question.name}, for {self.subject}, is complete. "
            f"{' '.join(self.grounds)} "
            f"The live version is {short(self.question.version.digest())}, and no node has a decoded copy."
        )

    @property
    def originals(self) -> dict[str, str]:
        found = {}
        for edge, each in self.accounts.items():
            said = [f"{counted(each.deleted, 'file')} deleted"] if each.deleted else []
            said += [f"{each.in_source:,} still in {each.source}"] if each.in_source else []
            found[edge] = "; ".join(said) or "none"
        return found

    def _caveats(self) -> Iterator[str]:
        if self.bases:
            yield (
                f"Training began from {listing(self.bases)}. "
                "That it holds none of the data is the operator's word."
            )
        yield from sentences.declarations(self.declared)
        yield from _revoked(self.question.revoked)
        yield from _backups(self.question.backups)
        if self.forget.edge and self.forget.edge not in self.accounts:
            yield f"Copies on other edges may remain, since {self.forget.edge} did not confirm what it held."

    @property
    def departures(self) -> list[str]:
        """From the training that the old model had."""
        found, retraining = [], self.question.retraining
        if retraining and retraining.skipped:
            found.append(f"Skipped in retraining, since away or revoked: {', '.join(retraining.skipped)}.")
        if retraining and retraining.deleted:
            found.append(
                f"Retraining also left out {counted(retraining.deleted, 'other sample')}, deleted since."
            )
        if retraining and retraining.other_platform:
            found.append("Retraining ran on another platform or thread count, which changes its rounding.")
        return found

    @property
    def not_covered(self) -> list[str]:
        return [*self._caveats(), *_ALWAYS]

    @computed
    def warnings(self) -> list[str]:
        remaining = [
            f"Originals remain on {edge}: {each.in_source:,} in {each.source}. They are excluded, "
            "and yours to delete."
            for edge, each in self.accounts.items()
            if each.in_source
        ]
        return [*remaining, *self.departures, *self._caveats()]
