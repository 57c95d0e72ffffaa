"""Drafts a request from what a user wants erased. Nothing is stored here, so a dry run can use it too."""

import re
from collections.abc import Mapping

from splitaudit.cluster.classes import new_classes, site_classes
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.inputs.records import Records
from splitaudit.judging.site_summary import survey
from splitaudit.requests import forget_sets
from splitaudit.requests.exclusions import locate_on, located, seconds_since
from splitaudit.requests.folder import FOLDER, SECRET_FILE
from splitaudit.requests.forget_sets import EdgeData, Erasure, Requested, resolve
from splitaudit.requests.request import Request
from splitaudit.store.requests import RecordList, RequestSamples, new_request_samples
from splitaudit_common.documents import checked, digest_of, now
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import Located, salt_of
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.files import secret_in
from splitaudit_common.names import as_posix, find_name, folded
from splitaudit_common.searches import kinds_in, spoken


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise InputError(f"the name {name!r:.80} must be at most 64 letters, digits and . _ -")


def exists_already(cluster: Cluster, name: str, erasure: Erasure, states: tuple[str, ...]) -> bool:
    """Whether this very request exists, in one of these states. Any other of that name is an error."""
    registry = cluster.fleet.registry()
    if (taken := registry.request_in_any_case(name)) is None:
        return False
    if taken != name:
        raise InputError(f"there is already an erasure request called {taken}")
    known = registry.erasures[name]
    if isinstance(erasure, Records):
        same = forget_sets.lists(cluster.fleet, name, known, erasure)
    else:
        same = erasure == Requested(name) or known.forget == resolve(cluster, erasure, later=True)
    if not same or known.state not in states:
        other = "" if same else " and for other data"
        raise InputError(f"there is already an erasure request called {name}, which is {known.state}{other}")
    return True


def _could_hold(fleet: Fleet, edge: str, ids: tuple[str, ...]) -> bool:
    """Whether any of the ids may be on this edge, since it does not begin with the name of another."""
    others = tuple(f"{each}:" for each in fleet.edges() if each != edge)
    return not all(as_posix(each).startswith(others) for each in ids)


def _contents_for(fleet: Fleet, name: str, ids: tuple[str, ...]) -> RequestSamples:
    """Derives the request's key, so that one which is taken again after a restore gets the same key."""
    if not (path := fleet.folder / FOLDER / SECRET_FILE).exists():
        return new_request_samples()
    return RequestSamples(format=1, key=digest_of([secret_in(path, make=False), name, *ids]))


class NoSubjectsError(InputError):
    """A request names a person, and no edge has been told how to find out whose a record is."""


def _require_subjects(cluster: Cluster, request: Request, answers: Mapping[str, Located]) -> None:
    """Refuses a subject that matches nothing only for want of a setting, or because of its capitals."""
    if not any(report.knows_subjects for report in cluster.review().values()):
        raise NoSubjectsError(
            "no edge knows whose its records are. Set subject_pattern or subject_column in the [data] table "
            "of each edge's node.toml, and restart it."
        )
    spellings = sorted({spelling for found in answers.values() for spelling in found.other_spellings})
    if spellings and not request.samples:
        others = listing([*map(repr, spellings)])
        raise InputError(
            f"no record has that subject, but some have {others}. If that is who is meant, write it so."
        )


def _require_each_known_once(cluster: Cluster, request: Request) -> None:
    """Raises an error that names every id which is unknown or ambiguous, and the edge of every other."""
    listed, samples = request.id_list, request.known_samples
    assert listed is not None and samples is not None
    away = request.filed.unasked
    unknown = [
        name for name in listed.unknown if not any(_could_hold(cluster.fleet, edge, (name,)) for edge in away)
    ]
    faults = [str(forget_sets.not_found(unknown, len(listed.ids), "records"))] if unknown else []
    faults += [f"{request.ambiguity}."] if request.ambiguity else []
    good = [position for position in listed.found if position not in samples.ambiguous]
    places = [f"{spoken(listed.ids[position])} on {samples.holders[position]}" for position in good]
    if faults:
        raise InputError(" ".join([*faults, *([f"Found: {listing(places, 20)}."] if places else [])]))


def _of_records(
    cluster: Cluster, name: str, filed: ErasureRequest, records: Records, waited: float
) -> Request:
    ids = forget_sets.ids_of(cluster, records)
    contents, kinds = _contents_for(cluster.fleet, name, ids), kinds_in(ids)
    # An edge that is away may yet turn out to have a column of the list's heading.
    heading = records.heading if cluster.away and not kinds else ""
    listed = RecordList(format=1, ids=ids, found=(), salt=salt_of(contents.key), heading=heading)
    filed = filed.replacing(
        forget=Forget.of_records(listed.salted),
        unasked=[edge for edge in cluster.away if _could_hold(cluster.fleet, edge, ids)],
        by="subject" if "subject" in kinds else "photo" if kinds == {"photo"} else None,
    )
    request = Request(name, filed, listed, contents)
    request = located(cluster, request, answers := locate_on(cluster, request, cluster.edges, waited))
    if filed.by == "subject":
        _require_subjects(cluster, request, answers)
    _require_each_known_once(cluster, request)
    assert request.id_list is not None
    forget_sets.show_matches(ids, set(request.id_list.found))
    return request


class NewClassError(InputError):
    """A request names a class that some edge has, and that the site has no label for until it is filed."""


def new_classes_in(cluster: Cluster, erasure: Erasure) -> list[str]:
    if isinstance(erasure, Records | EdgeData | Requested):
        return []
    known = site_classes(cluster)
    typed = [part for each in forget_sets.as_list(erasure) for part in {str(each), *str(each).split(",")}]
    unlabelled = (name for name in new_classes(cluster) if find_name(name, known) is None)
    return [name for name in unlabelled if folded(name) in map(folded, typed)]


def drafted(
    cluster: Cluster, name: str, erasure: Erasure, before: str, due_days: int, opened: str | None = None
) -> Request:
    """Asks the edges what the request names. `opened` is when it was recorded, if it was queued."""
    if isinstance(erasure, Requested):
        raise InputError(f"there is no erasure request {name}. Say what to forget.")
    edges = tuple(dict.fromkeys((*cluster.fleet.edges(), *cluster.away)))
    fields = {"before": before, "opened": opened or now(), "edges": edges, "due_days": due_days}
    filed = checked(ErasureRequest, forget=Forget(), **fields)
    if isinstance(erasure, Records):
        return _of_records(cluster, name, filed, erasure, seconds_since(opened) if opened else 0)
    if names := new_classes_in(cluster, erasure):
        raise NewClassError(
            f"the model has not learnt the class {listing(names)} yet, so there is no preview"
        )
    forget, classes = resolve(cluster, erasure, later=True), site_classes(cluster)
    class_names = tuple(classes[label] for label in forget.classes)
    request = Request(name, filed.replacing(forget=forget, class_names=class_names))
    if any(label >= len(cluster.classes) for label in forget.classes):
        return request  # The edges count only the samples of the live version's classes.
    if isinstance(erasure, EdgeData):
        unasked = request.filed.replacing(unasked=(forget.edge,))
        present = [edge for edge in cluster.edges if edge == forget.edge]
        request = Request(name, unasked, None, _contents_for(cluster.fleet, name, ()))
        request = located(cluster, request, locate_on(cluster, request, present))
    # An edge whose files are gone still names what it trained on.
    summaries = survey(cluster.evidence, cluster.edges, forget).values()
    if not (cluster.away or request.samples or any(each.forget for each in summaries)):
        raise InputError("the forget set is empty: no edge has training samples of it")
    return request
