"""What is to be forgotten, from the user's words to a question that nodes understand."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.present import Cluster
from splitaudit.judging.site_summary import survey
from splitaudit.workflows.steps.exclusions import located, new_contents
from splitaudit.workflows.steps.requests import RecordList, Request, RequestFolder, open_request
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, NodeError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.names import class_index, find_name
from splitaudit_common.states.provenance import GENESIS
from splitaudit_common.tables import read_table

Classes = str | int | Sequence[str | int]
MOST_RECORD_BYTES = 3 << 20  # the list travels in one message
_HEADINGS = (
    "record", "recordid", "records", "path", "filepath", "imagepath", "filename", "file", "id", "row", "index"
)  # fmt: skip


@dataclass(frozen=True)
class Records:
    """Records by id: a path below the data's folder, or a row number from 0. `EDGE:` may go first."""

    ids: Sequence[str | int]

    @classmethod
    def read(cls, path: Path) -> "Records":
        """One id a line, or a table with a column called record, path or id."""
        if path.exists() and path.stat().st_size > 4 * MOST_RECORD_BYTES:
            raise InputError(f"{path} is over the limit of {4 * MOST_RECORD_BYTES >> 20} MiB")
        header, rows = read_table(path, _HEADINGS)
        columns = [header.index(name) for name in _HEADINGS if name in header] or [0]
        if len(columns) > 1 and not header[columns[0]].startswith("record"):
            names = listing([header[column] for column in columns])
            raise InputError(
                f"{path}: any of the columns {names} could hold the ids. Call that one `record`."
            )
        for line, cells in rows:
            if any(cells[len(header) or 1 :]):
                raise InputError(
                    f"{path}, line {line}: more cells than expected. Put one id on each line, in quotes "
                    "if it holds a comma, or give the column of ids the heading `record`."
                )
            if not "".join(cells[columns[0] : columns[0] + 1]):
                raise InputError(f"{path}, line {line}: the id is missing")
        return cls([cells[columns[0]] for _, cells in rows])


@dataclass(frozen=True)
class EdgeData:
    """All the training data of one edge."""

    name: str


@dataclass(frozen=True)
class Requested:
    """The data of the open erasure request with this name."""

    name: str


Erasure = Classes | Records | EdgeData | Requested


def class_indices(wanted: Classes, classes: Sequence[str]) -> tuple[int, ...]:
    """Names or indices, in a list or separated by commas. A Python int is always an index."""
    texts: list[str] = []
    for each in [wanted] if isinstance(wanted, str | int) else wanted:
        if isinstance(each, int):
            texts.append(f"index:{each}")
        else:  # a name may itself hold a comma, as ImageNet's do
            texts += [each] if find_name(each, classes) is not None else filter(str.strip, each.split(","))
    if not texts:
        raise InputError("the forget set is empty: name at least one class")
    return tuple(dict.fromkeys(class_index(text, classes) for text in texts))


def ids_of(records: Records) -> tuple[str, ...]:
    ids = tuple(sorted({str(each) for each in records.ids}))
    if not ids:
        raise InputError("the forget set is empty: the list holds no record")
    if sum(len(each.encode()) + 3 for each in ids) > MOST_RECORD_BYTES:
        raise InputError(f"the ids take over {MOST_RECORD_BYTES >> 20} MiB, which is the limit of one list")
    return ids


def not_found(unknown: list[str], among: str = "training records") -> InputError:
    return InputError(
        f"no edge has these among its {among}: {listing(unknown)}. "
        "An id is a path below the data's folder, or "
        "a row number from 0, and may have its edge in front, as in edge-1:7. "
        "An edge sees new files when no other command is using its data."
    )


def lists(fleet: Fleet, name: str, request: ErasureRequest, ids: tuple[str, ...]) -> bool:
    """Whether the request is for just these ids."""
    folder = RequestFolder(fleet, name)
    return bool(request.forget.records) and folder.has_list and folder.listed().ids == ids


def resolve(cluster: Cluster, erasure: Erasure, later: bool = False) -> Forget:
    """With `later`, edges that are away may hold the data: an erasure request waits for them."""
    fleet = cluster.fleet
    if isinstance(erasure, Records) and not later:
        ids, requests = ids_of(erasure), fleet.registry().open_erasures
        erasure = next((Requested(n) for n, each in requests.items() if lists(fleet, n, each, ids)), erasure)
    if isinstance(erasure, Requested):
        forget = open_request(fleet.registry(), erasure.name).forget
        cluster.evidence.records = (
            RequestFolder(fleet, erasure.name).listed().salted if forget.records else ()
        )
        return forget
    if isinstance(erasure, EdgeData):
        edges = cluster.fleet.edges() if later else cluster.edges
        if cluster.fleet.edges([erasure.name])[0] in cluster.away and not later:
            raise NodeError(cluster.away[erasure.name])
        if erasure.name not in edges or len(edges) < 2:
            raise InputError(f"forgetting {erasure.name} needs that edge, and another whose data remains")
        return Forget(edge=erasure.name)
    if not isinstance(erasure, Records):
        classes = class_indices(erasure, cluster.classes)
        if len(classes) == len(cluster.classes):
            raise InputError("every class is to be forgotten, so nothing would be retained")
        return Forget(classes=tuple(sorted(classes)))
    cluster.evidence.records = ids = ids_of(erasure)
    forget = Forget.of_records(ids)
    survey(cluster.evidence, cluster.edges, forget)
    unknown = [repr(each) for n, each in enumerate(ids) if n not in cluster.evidence.found_records]
    if unknown and cluster.away and not later:
        raise NodeError(
            f"no edge at hand has the records {listing(unknown)}; {'; '.join(cluster.away.values())}"
        )
    if unknown and not cluster.away:
        raise not_found(unknown)
    if len(cluster.edges) > 1 and cluster.is_current():
        filed = ErasureRequest(forget=forget, before=GENESIS, opened=now(), edges=())
        draft = Request("", filed, RecordList(format=1, ids=ids, found=()), new_contents())
        if ambiguity := located(cluster, draft, cluster.edges).ambiguity:
            raise InputError(ambiguity)
    return forget
