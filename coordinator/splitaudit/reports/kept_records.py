"""The coordinator's own copy of each record that it has signed, for auditors to fetch."""

import hashlib
import re
from datetime import datetime
from pathlib import Path

from splitaudit.reports.record import Predicate
from splitaudit_common.documents import Document
from splitaudit_common.files import write_atomically

FOLDER = "_records"  # no node's folder starts so
_TIME = "%Y%m%dT%H%M%S%z"


class KeptRecord(Document):
    id: str
    kind: str
    time: datetime


def keep_record(site: Path, predicate: Predicate, content: bytes) -> None:
    digest = hashlib.sha256(content).hexdigest()[:12]
    name = f"{predicate.time:%Y%m%dT%H%M%SZ}-{predicate.question.kind}-{digest}.json"
    write_atomically(site / FOLDER / name, content)


def kept_records(site: Path) -> list[KeptRecord]:
    """Newest first."""
    names = sorted((path.name for path in (site / FOLDER).glob("*.json")), reverse=True)
    found = (re.fullmatch(r"((\d{8}T\d{6}Z)-(audit|verify)-\w+)\.json", name) for name in names)
    return [KeptRecord(id=m[1], kind=m[3], time=datetime.strptime(m[2], _TIME)) for m in found if m]


def record_file(site: Path, record: str) -> Path | None:
    return site / FOLDER / f"{record}.json" if any(each.id == record for each in kept_records(site)) else None
