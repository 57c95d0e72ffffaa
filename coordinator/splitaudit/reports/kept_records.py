"""The coordinator keeps its own copy of each record that it has signed, for auditors to fetch."""

import hashlib
import re
from datetime import datetime
from pathlib import Path

from splitaudit.reports.record import Predicate
from splitaudit_common.documents import Document
from splitaudit_common.files import write_atomically

FOLDER = "_records"  # No node's folder starts with an underscore.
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
    """Lists the records that the coordinator keeps, newest first."""
    names = sorted((path.name for path in (site / FOLDER).glob("*.json")), reverse=True)
    matches = (re.fullmatch(r"((\d{8}T\d{6}Z)-(audit|verify)-\w+)\.json", name) for name in names)
    return [
        KeptRecord(id=match[1], kind=match[3], time=datetime.strptime(match[2], _TIME))
        for match in matches
        if match
    ]


def record_file(site: Path, record: str) -> Path | None:
    return site / FOLDER / f"{record}.json" if any(kept.id == record for kept in kept_records(site)) else None
