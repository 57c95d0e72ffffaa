"""Requests that have been recorded, by the service or by a command, until the site can file them."""

import base64
import re
from contextlib import suppress
from datetime import date
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictInt, StrictStr, model_validator

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster, run_on_present
from splitaudit.inputs.id_lists import MOST_IDS
from splitaudit.inputs.records import Photo, Records, Subject
from splitaudit.reports.remains import counted
from splitaudit.requests import forget_sets
from splitaudit.requests.drafting import check_name, drafted
from splitaudit.requests.exclusions import exclude, why_undeletable
from splitaudit.requests.forget_sets import EdgeData, Erasure, Requested, as_list, class_indices
from splitaudit_common.documents import Document, added, checked
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.casework import Casework, Line, check_received
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import Matched
from splitaudit_common.evidence.version import DUE_DAYS, ErasureRequest
from splitaudit_common.names import tidy
from splitaudit_common.registry import transitions
from splitaudit_common.searches import kinds_in, spoken
from splitaudit_common.states.provenance import GENESIS

# Checking stops at the first bad item, since an error for each of a million would take gigabytes.
_Names = Annotated[tuple[StrictStr | StrictInt, ...], Field(fail_fast=True)]
MOST_STRUCTURE = 100  # The objects, arrays and keys in one request's JSON. A real one has under ten.


def refuse_if_oversized(content: bytes) -> None:
    """Counts the parts of a request's JSON without parsing it, which takes a hundred bytes for each."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') <= 2 * (MOST_IDS + MOST_STRUCTURE):
        outside_strings = re.sub(rb'"[^"]*"?', b"", unescaped)
        structure = sum(outside_strings.count(sign) for sign in b"{[:")
        if structure <= MOST_STRUCTURE and outside_strings.count(b",") <= MOST_IDS:
            return
    raise OversizedError(
        f"the body is over the limit of {MOST_IDS:,} values, or of {MOST_STRUCTURE} objects, arrays and keys"
    )


class OversizedError(InputError):
    """A request has more parts than any real one."""


class NewRequest(Document):
    """Exactly one of `subject`, `photo`, `records`, `classes` and `edge` says what is to be erased."""

    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a model that is built late.

    name: str = Field(description="Such as a ticket number: up to 64 letters, digits and . _ -")
    subject: StrictStr | StrictInt | None = added(None, description="A person's id: all their records")
    photo: StrictStr | None = added(None, description="An image file in base64: all copies of that picture")
    records: _Names | None = Field(None, description="PATH, ROW, EDGE:PATH or EDGE:ROW")
    column: str = added(
        "", max_length=300, description="If the data has this column, `records` are its cells"
    )
    classes: _Names | None = Field(None, description="Names, or indices")
    edge: str | None = Field(None, description="All that this edge trains on")
    due_days: StrictInt = Field(DUE_DAYS, ge=0, le=3650)
    delete_originals: StrictBool = False
    received: date | None = added(None, description="The days count from this date. Default: now")
    reference: Line = added("", description="Your own, which the receipt gives")
    corrects: str = added("", description="This open request is cancelled, and hands its dates on")

    @model_validator(mode="after")
    def _one_kind(self) -> "NewRequest":
        if (
            sum(
                each is not None for each in (self.subject, self.photo, self.records, self.classes, self.edge)
            )
            != 1
        ):
            raise ValueError("give exactly one of subject, photo, records, classes and edge")
        return self

    @classmethod
    def of(
        cls, name: str, erasure: Erasure, due_days: int, delete_originals: bool, **more: object
    ) -> "NewRequest":
        """`more` are further fields."""
        data: dict[str, object]
        if isinstance(erasure, Records):
            erasure.as_given()  # This refuses a list that is empty or too long.
            data = {"records": tuple(map(str, erasure.ids)), "column": erasure.column}
        elif isinstance(erasure, EdgeData):
            data = {"edge": erasure.name}
        else:
            assert not isinstance(erasure, Requested)
            data = {"classes": as_list(erasure)}
        return checked(cls, name=name, due_days=due_days, delete_originals=delete_originals, **data, **more)

    def reduced(self) -> "NewRequest":
        """Returns it with a subject or a photo as a list of one id. So the photo itself is never stored."""
        if self.subject is not None:
            return self.replacing(subject=None, records=Subject(self.subject).ids, column="")
        if self.photo is None:
            return self
        try:
            content = base64.b64decode(self.photo.rpartition(",")[2])
        except ValueError as error:
            raise InputError("the photo is not in base64") from error
        return self.replacing(photo=None, records=Photo(content).ids, column="")

    @property
    def erasure(self) -> Erasure:
        if self.records is not None:
            return Records([tidy(str(each)) for each in self.records], self.column)
        return EdgeData(self.edge) if self.edge is not None else self.classes or ()

    @property
    def what(self) -> str:
        if isinstance(erasure := self.erasure, Records):
            kinds, records = kinds_in(map(str, erasure.ids)), counted(len(set(erasure.ids)), "record")
            return "a person" if "subject" in kinds else "a photo" if "photo" in kinds else records
        return (
            f"the data of {self.edge}" if self.edge else f"class {listing([*map(str, self.classes or ())])}"
        )

    @property
    def data(self) -> object:
        """Is equal for two requests that name the same data."""
        if isinstance(erasure := self.erasure, Records):
            return erasure.as_given()
        return {*(self.classes or ())}, self.edge

    @property
    def essence(self) -> object:
        """Is equal for a request and a repeat of it."""
        return self.name, self.data, self.delete_originals

    def check(self) -> None:
        """Raises for any mistake that can be found without asking a node."""
        check_name(self.name)
        check_received(self.received)
        if re.search(
            "[\ud800-\udfff]", "".join(map(str, (*(self.records or self.classes or ()), self.edge)))
        ):
            raise InputError("the request holds half of a Unicode character")
        if isinstance(erasure := self.erasure, Records) and "" in erasure.as_given():
            raise InputError("one of the ids is empty")
        if self.classes == () or self.edge == "":
            raise InputError("the forget set is empty: name a class, or an edge")

    def is_filed_as(self, fleet: Fleet, filed: ErasureRequest) -> bool:
        if self.delete_originals and not filed.deletion_asked:
            return False
        if isinstance(erasure := self.erasure, Records):
            return forget_sets.lists(fleet, self.name, filed, erasure)
        if self.classes and filed.forget.classes:
            server = fleet.server.describe()
            classes = (*(server.first_layout or server.layout).classes, *fleet.registry().site.added_classes)
            return {*class_indices(self.classes, classes)} == {*filed.forget.classes}
        return self.edge == filed.forget.edge


class Preview(Document):
    """What a request would match on each edge."""

    name: str
    what: str
    matched: dict[str, Matched]  # By edge.
    away: tuple[str, ...]  # Edges that did not answer, and may hold more.
    unmatched: tuple[str, ...]  # Ids that only those edges could hold.
    undeletable: str | None  # Why the originals cannot be deleted, if that was asked and they cannot.

    @property
    def holding(self) -> list[str]:
        return [edge for edge, found in self.matched.items() if found.train or found.test]

    @property
    def in_tables(self) -> list[str]:
        """Returns the edges whose records are rows, and so have no files that could be deleted."""
        return [edge for edge in self.holding if not self.matched[edge].files]


def preview(fleet: Fleet, new: NewRequest) -> Preview:
    """Asks the edges what a request would match. That changes nothing, so it may run beside other work."""

    def work(cluster: Cluster) -> Preview:
        request = drafted(cluster, new.name, new.erasure, GENESIS, new.due_days)
        held = fleet.registry().on_legal_hold
        matched = exclude(cluster, request, cluster.edges, trial=True, listing=True, on_legal_hold=held)
        ids, found = (request.id_list.ids, {*request.id_list.found}) if request.id_list else ((), set())
        unmatched = tuple(spoken(each) for position, each in enumerate(ids) if position not in found)
        return Preview(
            name=new.name,
            what=counted(request.filed.records, "record")
            if request.id_list and not request.filed.by
            else new.what,
            matched=matched,
            away=tuple(cluster.away),
            unmatched=unmatched,
            undeletable=why_undeletable(matched) if new.delete_originals else None,
        )

    return run_on_present(fleet, work)


def check_against_the_edges(fleet: Fleet, new: NewRequest) -> None:
    """Raises what filing the request would raise, as for an id that no edge knows. It changes nothing."""
    run_on_present(fleet, lambda cluster: drafted(cluster, new.name, new.erasure, GENESIS, new.due_days))


class QueuedRequest(Document):
    """A request as it was given, with the time at which it came."""

    format: Literal[1]
    request: NewRequest
    time: str
    casework: Casework = added(Casework())

    @property
    def as_request(self) -> ErasureRequest:
        """Returns it in the registry's form, which does not yet say what data it names."""
        new = self.request
        return ErasureRequest(
            forget=Forget(),
            before=GENESIS,
            opened=self.time,
            edges=(),
            due_days=new.due_days,
            deletion_asked=new.delete_originals,
            casework=self.casework,
        )


class RequestQueue:
    """The requests that wait to be filed."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._table = fleet, fleet.database.requests

    def get(self, name: str) -> QueuedRequest | None:
        """Returns the queued request of this name, in any letter case."""
        check_name(name)
        return next(
            iter(self._table.queued.where(QueuedRequest, "key = ? COLLATE NOCASE", name).values()), None
        )

    def __len__(self) -> int:
        return len(self._table.queued)

    def all(self) -> list[QueuedRequest]:
        """Returns every queued request, oldest first."""
        return sorted(self._table.queued.where(QueuedRequest).values(), key=lambda queued: queued.time)

    def is_filed(self, queued: QueuedRequest) -> bool:
        """Tells whether the registry has this very request, and not merely one of its name."""
        filed = self._fleet.database.registry.erasures.get(queued.request.name)
        if filed is None:
            return False
        was_withdrawn = filed.state == "cancelled" and filed.forget == Forget()
        return was_withdrawn or queued.request.is_filed_as(self._fleet, filed)

    def forget_filed(self) -> None:
        """Drops the requests that have been filed, as by another coordinator, and with them their ids."""
        for queued in self.all():
            with suppress(InputError):  # It names a class that the site lacks, and so is not the filed one.
                if self.is_filed(queued):
                    self.hand_over(queued.request.name)

    def hand_over(self, name: str) -> None:
        """Drops a request that has been filed, but keeps any hold or other casework that it got meanwhile."""
        queued, filed = self.get(name), self._fleet.database.registry.erasures[name]
        if queued and (casework := filed.casework.merged(queued.casework)) != filed.casework:
            self._fleet.change(transitions.NoteCasework(name=name, seen=filed, casework=casework))
        self.remove(name)

    def put(self, queued: QueuedRequest) -> None:
        self._table.queued.put(queued.request.name, queued)

    def remove(self, name: str) -> None:
        if queued := self.get(name):
            self._table.unqueue(queued.request.name)
