"""Evidence from live nodes: it turns many questions into few jobs, and keeps several edges at work."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime, timezone
from functools import partial
from typing import Any, TypeVar

from splitaudit.cluster.attesting import signed_measurement
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.states import States
from splitaudit.cluster.tasks import Tasks
from splitaudit.judging.evidence import Asked, Evidence
from splitaudit_common.config import SERVER
from splitaudit_common.documents import D, Document
from splitaudit_common.errors import IntegrityError, OverBudgetError
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import Aligned, Derived
from splitaudit_common.evidence.questions import JobQuestion
from splitaudit_common.evidence.requests import Asking
from splitaudit_common.identity.signing import Signed
from splitaudit_common.rpc.jobs import JOB_KINDS, JobKind
from splitaudit_common.rpc.messages import to_message
from splitaudit_common.rpc.pieces import request_of
from splitaudit_common.rpc.v1 import node_pb2 as pb, questions_pb2

A = TypeVar("A")
T = TypeVar("T")
QUESTIONS_PER_JOB = 64
JOBS_AT_ONCE = 8  # each takes memory on the server


def _jobs(kind: JobKind, questions: Iterable[ask.Question]) -> Iterator[list[JobQuestion]]:
    groups: dict[object, list[JobQuestion]] = {}
    for each in (question for question in questions if isinstance(question, kind.question)):
        key = tuple(getattr(each, field) for field in kind.alike) if kind.alike else each
        groups.setdefault(key, []).append(each)
    for group in groups.values():
        yield from (group[n : n + QUESTIONS_PER_JOB] for n in range(0, len(group), QUESTIONS_PER_JOB))


class LiveEvidence(Evidence):
    def __init__(self, fleet: Fleet, states: States, tasks: Tasks) -> None:
        super().__init__(fleet.keyring.trust, states.leases.nonce)
        self._fleet, self._leases, self._states, self._tasks = fleet, states.leases, states, tasks
        self.records: Sequence[str] = ()  # the list behind a Forget's digest
        self.found_records: set[int] = set()  # the positions in it of those that some edge holds
        self._busy = {name: threading.Lock() for name in states.on}
        self._job_slots = {name: threading.Semaphore(JOBS_AT_ONCE) for name in (SERVER, *fleet.replicas)}
        self.replica_of: dict[str, str] = {}  # for edges whose jobs the primary does not take

    def each(self, work: Callable[[T], A], items: Sequence[T]) -> list[A]:
        return self._tasks.each(work, items)

    def fetch(self, missing: Sequence[Asked]) -> None:
        by_driver: dict[str, list[Asked]] = {}
        for name, question in missing:  # the server answers a job's question when the edge drives it
            by_driver.setdefault(getattr(question, "edge", name), []).append((name, question))
        self.each(lambda name: self._fetch_from(name, by_driver[name]), list(by_driver))

    def _fetch_from(self, name: str, wanted: Sequence[Asked]) -> None:
        with self._busy[name]:  # another thread may be asking just the same
            questions = list(dict.fromkeys(each[1] for each in wanted if not self.has(each)))
            for question in (each for each in questions if not isinstance(each, JobQuestion)):
                self._ask_alone(name, question)
            for kind in JOB_KINDS:
                jobs = list(_jobs(kind, questions))
                for done, job in enumerate(jobs):
                    with self._tasks.part_of("", done, len(jobs)):
                        self._run_in_waves(kind, name, job)

    def _run_in_waves(self, kind: JobKind, edge: str, questions: list[JobQuestion]) -> None:
        try:
            self._run_job(kind, edge, questions)
        except OverBudgetError:
            if not (middle := len(questions) // 2):
                raise
            for done, wave in enumerate((questions[:middle], questions[middle:])):
                with self._tasks.part_of("", done, 2):
                    self._run_in_waves(kind, edge, wave)

    def _ask_alone(self, name: str, question: ask.Question) -> None:
        node = self._fleet.nodes[name]
        if isinstance(question, ask.Attest):
            self._take(name, signed_measurement(self._fleet, node, self.attestation_nonce)[0])
        elif question == ask.TakeStock():
            self.run_on(name, "TakeStock", pb.Lease(id=self.nonce))
        elif isinstance(question, ask.Enquiry):
            self._states.bring(
                name, *([question.state] if isinstance(question, ask.Declare | ask.Freeze) else [])
            )
            self._take(name, self.exchange(name, "Ask", Asking(lease=self.nonce, question=question), Signed))
        elif isinstance(question, ask.Survey):
            records = self.records if question.forget.records else ()
            forget = to_message(question.forget, questions_pb2.Forget)
            survey = pb.SurveyRequest(lease=self.nonce, forget=forget, records=records)
            self.found_records.update(self.run_on(name, "Survey", survey))
        else:
            fields = ("base", "donor", "target", "before", "after")
            states = [getattr(question, each) for each in fields if hasattr(question, each)]
            if name == SERVER and self.replica_of:  # whichever made them
                servers = (SERVER, *self.replica_of.values())
                name = max(servers, key=lambda each: len(self._states.on[each].intersection(states)))
            self._states.bring(name, *states)
            message = to_message(question, getattr(questions_pb2, type(question).__name__))
            request = pb.DeriveRequest(lease=self.nonce, **{question.kind: message})
            self._take(name, node.read(Signed, self._leases.call(name, "Derive", request).json))

    def _run_job(self, kind: JobKind, edge: str, questions: list[JobQuestion]) -> None:
        self._states.bring(edge, *(pair.edge for question in questions for pair in question.pairs))
        server = (replica := self.replica_of.get(edge, "")) or SERVER
        if self.replica_of:
            self._states.bring(server, *(pair.server for question in questions for pair in question.pairs))
        request = kind.write(self.nonce, edge, questions, replica)
        report = partial(self._tasks.progress, kind.label)
        together = isinstance(questions[0], ask.Epoch) and questions[0].steps
        slot = nullcontext() if together else self._job_slots[server]  # those wait for each other
        with slot, self._leases.stream(server, kind.rpc, request) as on_server:
            next(on_server)  # the job is open
            with self._leases.stream(edge, kind.rpc, request) as on_edge:
                self._follow(edge, on_edge, report)
            self._follow(server, on_server, report)

    def run_on(self, name: str, method: str, request: Any) -> list[int]:
        """Long work of one node alone. Returns the positions of the listed records that it holds."""
        with self._leases.stream(name, method, request) as events:
            return self._follow(name, events, partial(self._tasks.progress, "Decoding the data"))

    def exchange(self, name: str, method: str, request: Document, kind: type[D]) -> D:
        content = bytearray()
        with self._leases.stream(name, method, request_of(request)) as events:
            for event in events:
                content += event.piece
                if event.HasField("progress"):
                    self._tasks.progress(
                        "Decoding the data", event.progress.done / max(1, event.progress.total)
                    )
        return self._fleet.nodes[name].read(kind, bytes(content))

    def _follow(self, name: str, events: Iterator[pb.JobEvent], report: Callable[[float], None]) -> list[int]:
        held: list[int] = []
        for event in events:
            if event.result.signed:
                self._take(name, self._fleet.nodes[name].read(Signed, event.result.signed))
            if event.HasField("progress"):
                report(event.progress.done / max(1, event.progress.total))
            held += event.result.held
        return held

    def _take(self, name: str, signed: Signed) -> None:
        testimony = self.admit(signed, datetime.now(timezone.utc))
        if testimony.node != name:
            raise IntegrityError(f"{name} answered with the testimony of {testimony.node}")
        made = (fact.answer for fact in testimony.facts)
        self._states.on[name].update([each.state for each in made if isinstance(each, Derived | Aligned)])
