"""What is to be forgotten, from the user's words to a question that nodes understand."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from splitaudit.cluster.classes import site_classes
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.inputs.records import Records
from splitaudit.judging.site_summary import survey
from splitaudit.reports.provenance import forgotten
from splitaudit.reports.remains import counted
from splitaudit.requests.exclusions import locate_on, located
from splitaudit.requests.folder import FOLDER, SECRET_FILE
from splitaudit.requests.request import Request
from splitaudit.store.requests import RecordList, new_request_samples
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, NodeError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import MOST_LISTED, salt_of
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.files import locked, secret_in
from splitaudit_common.names import class_index, find_name
from splitaudit_common.searches import kinds_in, search_in, spoken, takes_all
from splitaudit_common.states.provenance import GENESIS

Classes = str | int | Sequence[str | int]
logger = logging.getLogger("splitaudit.notes")


@dataclass(frozen=True)
class EdgeData:
    """All the training data of one edge."""

    name: str


@dataclass(frozen=True)
class Requested:
    """The data of the open erasure request with this name."""

    name: str


Erasure = Classes | Records | EdgeData | Requested


def as_list(wanted: Classes) -> list[str | int]:
    return [wanted] if isinstance(wanted, str | int) else list(wanted)


def class_indices(wanted: Classes, classes: Sequence[str]) -> tuple[int, ...]:
    """Reads names or indices, in a list or separated by commas. A Python int is always an index."""
    texts: list[str] = []
    for each in as_list(wanted):
        if isinstance(each, int):
            texts.append(f"index:{each}")
        else:  # A name may itself hold a comma, as ImageNet's do.
            texts += [each] if find_name(each, classes) is not None else filter(str.strip, each.split(","))
    if not texts:
        raise InputError("the forget set is empty: name at least one class")
    return tuple(dict.fromkeys(class_index(text, classes) for text in texts))


def ids_of(cluster: Cluster, records: Records) -> tuple[str, ...]:
    """Returns the ids that edges are to look up. A list whose heading the data has means that column."""
    ids, reports = records.as_given(), cluster.review().values() if records.heading else ()
    if any(records.heading == report.subject_column for report in reports):
        return records.as_subjects()
    return records.as_cells() if any(records.heading in report.columns for report in reports) else ids


def not_found(unknown: list[str], listed: int, among: str = "training records") -> InputError:
    """Returns an error that names every unknown id, so that the list can be mended in one go."""
    how = "An id is a path below the data's folder, or a row number from 0"
    if (search := search_in(unknown[0])) and search.kind == "column":
        how = f"The ids were looked up in the data's column {search.value.partition('/')[0]}"
    names = listing([repr(spoken(record_id)) for record_id in unknown], MOST_LISTED)
    return InputError(
        f"{listed - len(unknown)} of {listed} ids matched: no edge has these among its {among}: {names}. "
        f"{how}, and may have its edge in front, as in edge-1:7. "
        "An edge sees new files when no other command is using its data."
    )


def show_matches(ids: Sequence[str], found: Collection[int]) -> None:
    """Tells the user which ids matched, so that one who gave the wrong list can see it."""
    if any(map(takes_all, ids)):
        return
    matched = [spoken(each) for n, each in enumerate(ids) if n in found]
    rest = ". The others wait for edges that are away" if len(matched) < len(ids) else ""
    logger.warning(
        f"{len(matched)} of {len(ids)} ids matched records: {listing(matched, 5) or 'none'}{rest}."
    )


def lists(fleet: Fleet, name: str, request: ErasureRequest, records: Records) -> bool:
    """Whether the request is for just these ids."""
    samples = fleet.database.requests.samples(name)
    salts = [(salt_of(samples.key),)] if samples else []
    return any(
        Forget.of_records((*ids, *salt)) == request.forget
        for ids in records.readings()
        for salt in ((), *salts)
    )


def what_it_names(fleet: Fleet, name: str, request: ErasureRequest, classes: Sequence[str]) -> str:
    """Returns a few words for a list of requests."""
    if request.class_names:
        return f"class {listing(request.class_names)}"
    if request.by:
        return (
            f"{'a person' if request.by == 'subject' else 'a photo'} ({counted(request.records, 'record')})"
        )
    listed = None if request.records else fleet.database.requests.ids(name)
    records = len(listed.ids) if listed else request.records
    return counted(records, "record") if records else forgotten(request.forget, classes)


def _salted(fleet: Fleet, ids: tuple[str, ...]) -> tuple[str, ...]:
    """Adds a secret to a list. Logs hold its digest, from which a short list could otherwise be guessed."""
    claims = (each.claim for each in fleet.registry().versions.values() if each.claim)
    if any(claim.forget == Forget.of_records(ids) for claim in claims):
        return ids  # An earlier release unlearnt this very list, and its claim must still be recognised.
    (folder := fleet.folder / FOLDER).mkdir(exist_ok=True)
    with locked(fleet.folder / ".secret.lock"):
        return (*ids, salt_of(secret_in(folder / SECRET_FILE)))


def _find_on_every_edge(cluster: Cluster, forget: Forget, ids: tuple[str, ...]) -> str | None:
    """Notes which samples are meant, so that each edge counts its copies in. Returns any ambiguity."""
    filed = ErasureRequest(forget=forget, before=GENESIS, opened=now(), edges=())
    draft = Request("", filed, RecordList(format=1, ids=ids, found=()), new_request_samples())
    found = located(cluster, draft, locate_on(cluster, draft, cluster.edges))
    assert found.known_samples is not None
    known = found.known_samples
    cluster.evidence.named_samples = (known.key, tuple(sorted(set(known.samples) - set(known.doubtful))))
    return found.ambiguity


def resolve(cluster: Cluster, erasure: Erasure, later: bool = False) -> Forget:
    """Returns the forget set that the user's words name.

    `later` is for an erasure request, which can wait for edges that are away and may hold the data.
    """
    fleet = cluster.fleet
    if isinstance(erasure, Records) and not later:
        records, requests = erasure, fleet.registry().open_erasures.items()
        erasure = next(
            (Requested(name) for name, filed in requests if lists(fleet, name, filed, records)), erasure
        )
    if isinstance(erasure, Requested):
        forget = fleet.registry().open_request(erasure.name).forget
        listed = Request.read(fleet, erasure.name).id_list
        cluster.evidence.records = listed.salted if listed else ()
        if listed:
            show_matches(listed.ids, set(listed.found))
        return forget
    if isinstance(erasure, EdgeData):
        edges = cluster.fleet.edges() if later else cluster.edges
        if cluster.fleet.edges([erasure.name])[0] in cluster.away and not later:
            raise NodeError(cluster.away[erasure.name])
        if erasure.name not in edges or len(edges) < 2:
            raise InputError(f"forgetting {erasure.name} needs that edge, and another whose data remains")
        if not later:
            _find_on_every_edge(cluster, Forget(edge=erasure.name), ())
        return Forget(edge=erasure.name)
    if not isinstance(erasure, Records):
        names = site_classes(cluster) if later else cluster.classes
        classes = class_indices(erasure, names)
        if len(classes) == len(names):
            raise InputError("every class is to be forgotten, so nothing would be retained")
        return Forget(classes=tuple(sorted(classes)))
    if "photo" in kinds_in(map(str, erasure.ids)):
        raise InputError("a photo names its copies only in a request. Open one, and give --erasure NAME.")
    cluster.evidence.records = _salted(fleet, ids := ids_of(cluster, erasure))
    forget = Forget.of_records(cluster.evidence.records)
    ambiguity = _find_on_every_edge(cluster, forget, ids) if len(cluster.edges) > 1 else None
    survey(cluster.evidence, cluster.edges, forget)
    unknown = [each for n, each in enumerate(ids) if n not in cluster.evidence.found_records]
    if unknown and cluster.away and not later:
        raise NodeError(
            f"no edge at hand has the records {listing([*map(spoken, unknown)])}; "
            f"{'; '.join(cluster.away.values())}"
        )
    if unknown and not cluster.away:
        raise not_found(unknown, len(ids))
    if ambiguity:
        raise InputError(ambiguity)
    show_matches(ids, cluster.evidence.found_records)
    return forget
