"""`check --records` says whether a receipt covers some ids. Without its key, nobody can tell or guess."""

from collections.abc import Sequence
from pathlib import Path

from splitaudit.inputs.records import Records
from splitaudit.reports.receipts import ErasureReport, ExactReport
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import keyed_id, salt_of
from splitaudit_common.files import read_text
from splitaudit_common.searches import spoken

KEY_FILE = "receipt.key"
KEY_FORMAT = "splitaudit-key-1:"


class Covered(Document):
    """Says how many different ids were listed, and which of them the receipt does not cover."""

    listed: int
    missing: tuple[str, ...]


def read_key(path: Path, why_needed: str) -> str:
    if not path.is_file():
        raise InputError(f"there is no {path}, and {why_needed}")
    return read_text(path).strip().removeprefix(KEY_FORMAT)


def _key(path: Path) -> str:
    return read_key(path, "ids can be checked only with the receipt's key. Put it there, or give --key.")


def _covered(receipt: ErasureReport | ExactReport, ids: Sequence[str], key_file: Path) -> Covered:
    # This kind of receipt holds one digest of the whole list, so it covers all of the ids or none.
    if isinstance(receipt, ErasureReport):
        whole = receipt.forget == Forget.of_records(ids)
        if not whole and receipt.question.request.contents is not None:
            whole = receipt.forget == Forget.of_records([*ids, salt_of(_key(key_file))])
        return Covered(listed=len(ids), missing=() if whole else tuple(map(spoken, ids)))
    key, covered = _key(key_file), set(receipt.question.ids)
    if keyed_id(key, "") != receipt.question.key:
        raise InputError(f"{key_file} is not the key of this receipt")
    missing = tuple(spoken(record_id) for record_id in ids if keyed_id(key, record_id) not in covered)
    return Covered(listed=len(ids), missing=missing)


def covered_by(receipt: ErasureReport | ExactReport | None, records: Records, key_file: Path) -> Covered:
    if receipt is None or not receipt.forget.records:
        raise InputError("--records goes with the receipt of a request for records, and this is none")
    if not records.ids:
        raise InputError("the list holds no record")
    readings = [tuple(dict.fromkeys(map(str, records.ids))), *records.readings()[1:]]
    return min(
        (_covered(receipt, ids, key_file) for ids in readings), key=lambda covered: len(covered.missing)
    )
