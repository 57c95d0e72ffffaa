"""Keeps one deletion from undoing, or covering for, an earlier one."""

from collections.abc import Mapping

from splitaudit.judging.verdicts import PASS
from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, short
from splitaudit_common.evidence.answers import DataSummary
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Claim
from splitaudit_common.registry.tables import Registry

Data = Mapping[str, DataSummary]


def training_digest(data: Data) -> str:
    return digest_of({edge: summary.train_digest for edge, summary in data.items()})


def _would_be_read(earlier: Claim, forget: Forget, data: Data, everyone: bool) -> bool:
    classes = set(earlier.forget.classes) - set(forget.classes)
    # Only the digest of a list of records is kept, so unchanged data is all that shows them to be there.
    records = bool(earlier.forget.records) and (not everyone or earlier.data == training_digest(data))
    held = any(summary.train[label] for summary in data.values() for label in classes)
    return records or held or earlier.forget.edge in data


def check_succession(
    registry: Registry, inherited: Claim | None, forget: Forget, data: Data, everyone: bool
) -> None:
    excluded = registry.erased_data
    for earlier in (claim for claim in registry.claims_of(inherited) if claim.forget != forget):
        together = f"forget both at once with --from {short(earlier.before)}"
        if earlier.forget not in excluded and _would_be_read(earlier, forget, data, everyone):
            raise InputError(
                "this version has already unlearned other data that the edges still hold, and training "
                f"would read it again. Delete that data, or {together}."
            )
        if earlier is inherited and earlier.verdict != PASS:
            raise InputError(f"an earlier deletion in this version has not passed. Verify it, or {together}.")
