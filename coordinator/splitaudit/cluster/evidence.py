"""Fetches evidence from live nodes, turning many questions into few jobs on several edges at once."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime, timezone
from functools import partial
from typing import TypeVar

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
from splitaudit_common.evidence.requests import FileComparison
from splitaudit_common.identity.signing import Signed
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.asking import Answered, Asking
from splitaudit_common.rpc.jobs import JOB_KINDS, JobKind, JobRequest
from splitaudit_common.rpc.pieces import in_pieces
from splitaudit_common.rpc.v1 import node_pb2 as pb

A = TypeVar("A")
T = TypeVar("T")
QUESTIONS_PER_JOB = 64
JOBS_AT_ONCE = 8  # Each open job takes memory on the server.


def _jobs(kind: JobKind, questions: Iterable[ask.Question]) -> Iterator[list[JobQuestion]]:
    """Groups the questions of one kind into as few jobs as possible."""
    groups: dict[object, list[JobQuestion]] = {}
    for question in questions:
        if isinstance(question, kind.question):
            key = tuple(getattr(question, field) for field in kind.alike) if kind.alike else question
            groups.setdefault(key, []).append(question)
    for group in groups.values():
        yield from (group[n : n + QUESTIONS_PER_JOB] for n in range(0, len(group), QUESTIONS_PER_JOB))


def _states_needed(question: ask.Enquiry) -> tuple[str, ...]:
    """Returns the states that a node must be given, if it lacks them, before it is asked this."""
    if isinstance(question, ask.Mix):
        return question.base, question.donor
    if isinstance(question, ask.Align):
        return question.base, question.target
    if isinstance(question, ask.Compare):
        return question.before, question.after
    if isinstance(question, ask.Solve):
        return (question.pair.server,)
    if isinstance(question, ask.Declare | ask.Freeze):
        return (question.state,)
    return ()


def _read_answer(events: Iterable[pb.JobEvent], report: Callable[[float], None]) -> bytes:
    """Reports a call's progress as it comes, and returns the document with which the call ends."""
    content = bytearray()
    for event in events:
        content += event.piece
        if event.HasField("progress"):
            report(event.progress.done / max(1, event.progress.total))
    return bytes(content)


class LiveEvidence(Evidence):
    """Evidence that asks the nodes for any answer that it does not have yet."""

    def __init__(self, fleet: Fleet, states: States, tasks: Tasks) -> None:
        super().__init__(fleet.keyring.trust, states.leases.nonce)
        self._fleet, self._leases, self._states, self._tasks = fleet, states.leases, states, tasks
        self.records: Sequence[str] = ()  # These are the ids whose digest a Forget holds.
        self.named_samples: tuple[str, tuple[str, ...]] = (
            "",
            (),
        )  # A key, and their samples' digests under it.
        self.found_records: set[int] = set()  # Some edge holds the ids at these positions in `records`.
        self._busy = {name: threading.Lock() for name in states.on}
        self._job_slots = {name: threading.Semaphore(JOBS_AT_ONCE) for name in (SERVER, *fleet.replicas)}
        self.may_fold = False  # This is as in JobRequest. Only an audit sets it.
        self.replica_of: dict[str, str] = {}  # The jobs of these edges go to a replica, not the primary.

    def each(self, work: Callable[[T], A], items: Sequence[T]) -> list[A]:
        return self._tasks.each(work, items)

    def fetch(self, missing: Sequence[Asked]) -> None:
        by_driver: dict[str, list[Asked]] = {}
        for name, question in missing:  # The server answers a job's question when the edge drives the job.
            by_driver.setdefault(getattr(question, "edge", name), []).append((name, question))
        self.each(lambda name: self._fetch_from(name, by_driver[name]), list(by_driver))

    def _fetch_from(self, name: str, wanted: Sequence[Asked]) -> None:
        with self._busy[name]:  # Another thread may be asking the same questions.
            questions = list(dict.fromkeys(asked[1] for asked in wanted if not self.has(asked)))
            for question in questions:
                if isinstance(question, ask.Attest):
                    node = self._fleet.nodes[name]
                    self._take(name, signed_measurement(self._fleet, node, self.attestation_nonce)[0])
                elif isinstance(question, ask.Enquiry):
                    self._ask_alone(name, question)
            for kind in JOB_KINDS:
                jobs = list(_jobs(kind, questions))
                for number, job in enumerate(jobs):
                    with self._tasks.part_of("", number, len(jobs)):
                        self._run_in_waves(kind, name, job)

    def _run_in_waves(self, kind: JobKind, edge: str, questions: list[JobQuestion]) -> None:
        """Runs a job, and halves it for as long as a node finds it too large for its memory."""
        try:
            self._run_job(kind, edge, questions)
        except OverBudgetError:
            if not (middle := len(questions) // 2):
                raise
            for number, wave in enumerate((questions[:middle], questions[middle:])):
                with self._tasks.part_of("", number, 2):
                    self._run_in_waves(kind, edge, wave)

    def _ask_alone(self, name: str, question: ask.Enquiry) -> None:
        states = _states_needed(question)
        if name == SERVER and isinstance(question, ask.Derivation):
            # A replica may have made these states, and asking it saves copying them.
            servers = (SERVER, *self.replica_of.values())
            name = max(servers, key=lambda server: len(self._states.on[server].intersection(states)))
        self._states.bring(name, *states)
        asking = Asking(lease=self.nonce, question=question)
        if isinstance(question, ask.Survey) and (question.forget.records or question.forget.edge):
            (key, samples), records = self.named_samples, self.records if question.forget.records else ()
            asking = asking.replacing(records=records, key=key, samples=samples)
        answered = self.exchange(name, "Ask", asking, Answered)
        self._take(name, answered.testimony)
        self.found_records.update(answered.held)

    def _run_job(self, kind: JobKind, edge: str, questions: list[JobQuestion]) -> None:
        self._states.bring(edge, *(pair.edge for question in questions for pair in question.pairs))
        server = (replica := self.replica_of.get(edge, "")) or SERVER
        if self.replica_of:
            self._states.bring(server, *(pair.server for question in questions for pair in question.pairs))
        job = JobRequest(
            lease=self.nonce, edge=edge, questions=tuple(questions), replica=replica, may_fold=self.may_fold
        )
        request, report = pb.Json(json=job.to_json()), partial(self._tasks.progress, kind.label)

        def take_answer(name: str, events: Iterator[pb.JobEvent]) -> None:
            self._take(name, self._fleet.nodes[name].read(Signed, _read_answer(events, report)))

        # Edges that train together wait for each other, so none of them may be left waiting for a slot.
        together = isinstance(questions[0], ask.Epoch) and questions[0].steps
        slot = nullcontext() if together else self._job_slots[server]
        with slot, self._leases.stream(server, "RunJob", request) as on_server:
            next(on_server)  # The server's first event says that the job is open.
            with self._leases.stream(edge, "RunJob", request) as on_edge:
                take_answer(edge, on_edge)
            take_answer(server, on_server)

    def _send(self, name: str, method: str, request: Document) -> bytes:
        with self._leases.stream(name, method, in_pieces(request)) as events:
            return _read_answer(events, partial(self._tasks.progress, "Decoding the data"))

    def exchange(self, name: str, method: str, request: Document, kind: type[D]) -> D:
        """Sends a document to one of a node's RPCs, and returns the document that it answers with."""
        return self._fleet.nodes[name].read(kind, self._send(name, method, request))

    def compare_files(self, edge: str, state: str, files: Sequence[bytes]) -> FileComparison:
        """Has an edge run two exported files on its test samples, of the classes that `state` has."""
        head = pb.Packet(trial=pb.StateName(lease=self.nonce, state=state))
        for file in files:
            head.tensors.add(dtype="uint8", shape=[len(file)])
        with self._leases.stream(
            edge, "CompareFiles", packets.split(head, [memoryview(file) for file in files])
        ) as events:
            answer = _read_answer(events, partial(self._tasks.progress, "Testing the export"))
        return self._fleet.nodes[edge].read(FileComparison, answer)

    def _take(self, name: str, signed: Signed) -> None:
        """Checks and admits a node's signed answers, and notes the states that it has made."""
        testimony = self.admit(signed, datetime.now(timezone.utc))
        if testimony.node != name:
            raise IntegrityError(f"{name} answered with the testimony of {testimony.node}")
        answers = (fact.answer for fact in testimony.facts)
        made = [answer.state for answer in answers if isinstance(answer, Derived | Aligned)]
        self._states.on[name].update(made)
