"""Evidence from live nodes: it turns many questions into few jobs, under one lease on each node."""

import secrets
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from functools import partial
from typing import Any, TypeVar

from splitaudit.judging.evidence import Asked, Evidence
from splitaudit.site.attesting import signed_measurement
from splitaudit.site.client import NodeClient
from splitaudit.site.fleet import Fleet
from splitaudit_common.config import SERVER
from splitaudit_common.documents import short
from splitaudit_common.errors import IntegrityError, NodeError
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import Aligned, Derived
from splitaudit_common.evidence.description import Description
from splitaudit_common.identity.signing import Signed
from splitaudit_common.rpc.channels import CALL_SECONDS
from splitaudit_common.rpc.messages import to_message
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1 import questions_pb2

T = TypeVar("T")
QUESTIONS_PER_JOB = 64
Report = Callable[[float], None]


def _waves(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterator[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in dict.fromkeys(items):
        groups.setdefault(key(item), []).append(item)
    for group in groups.values():
        yield from (group[n : n + QUESTIONS_PER_JOB] for n in range(0, len(group), QUESTIONS_PER_JOB))


class Workbench(Evidence):
    def __init__(self, fleet: Fleet, edges: Sequence[str], exit_stack: ExitStack) -> None:
        super().__init__(fleet.keyring.ca, secrets.token_hex(32))
        self.fleet, self.edges = fleet, tuple(edges)
        self.nodes = {name: fleet.nodes[name] for name in (SERVER, *edges)}
        self.descriptions: dict[str, Description] = {}
        self._holdings: dict[str, set[str]] = {}
        self.records: Sequence[str] = ()  # the list behind a Forget's digest
        self.found_records: set[int] = set()
        self._progress = fleet.progress
        for name, node in self.nodes.items():
            self.descriptions[name] = node.describe()
            self._holdings[name] = set(self.descriptions[name].stored)
            next(exit_stack.enter_context(node.stream(node.stub.Hold, pb.Lease(id=self.nonce))))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.descriptions[SERVER].layout.classes

    def name(self, state: str) -> pb.StateName:
        return pb.StateName(lease=self.nonce, state=state)

    def put(self, node: str, packets: Iterable[pb.Packet]) -> str:
        client = self.nodes[node]
        state: str = client.call(client.stub.PutState, iter(packets)).state
        self._holdings[node].add(state)
        return state

    def get(self, node: str, state: str) -> list[pb.Packet]:
        self.bring(node, state)
        client = self.nodes[node]
        with client.stream(client.stub.GetState, self.name(state), CALL_SECONDS) as packets:
            return list(packets)

    def snapshot(self, node: str) -> str:
        client = self.nodes[node]
        state: str = client.call(client.stub.Snapshot, pb.Lease(id=self.nonce)).state
        self._holdings[node].add(state)
        return state

    def bring(self, node: str, *states: str) -> None:
        """Copies to `node` those states that only another edge has."""
        for state in set(states) - self._holdings[node]:
            source = next((name for name, held in self._holdings.items() if state in held), None)
            if source is None:
                raise NodeError(f"neither {node} nor any other node at hand holds state {short(state)}")
            packets = self.get(source, state)
            packets[0].upload.lease, packets[0].upload.source = self.nonce, f"copied from {source}"
            if self.put(node, packets) != state:
                raise IntegrityError(f"{node} gives state {short(state)} another id: its [model] differs")

    def keep(self, node: str, state: str) -> None:
        self.bring(node, state)
        self.nodes[node].call(self.nodes[node].stub.Keep, self.name(state))

    def drop(self, node: str, state: str) -> None:
        self.nodes[node].call(self.nodes[node].stub.Drop, self.name(state))
        self._holdings[node].discard(state)

    def _take(self, node: NodeClient, signed: Signed) -> None:
        testimony = self.admit(signed, datetime.now(timezone.utc))
        if testimony.node != node.name:
            raise IntegrityError(f"{node.name} answered with the testimony of {testimony.node}")
        made = (fact.answer for fact in testimony.facts)
        self._holdings[node.name].update(each.state for each in made if isinstance(each, Derived | Aligned))

    def _follow(self, node: NodeClient, events: Iterator[pb.JobEvent], report: Report) -> None:
        for event in events:
            if event.HasField("result"):
                self._take(node, node.read(Signed, event.result.signed))
                self.found_records.update(event.result.held)
            else:
                report(event.progress.done / max(1, event.progress.total))

    def _job(self, method: str, request: Any, edge: str, states: Iterable[str], report: Report) -> None:
        self.bring(edge, *states)
        server, driver = self.nodes[SERVER], self.nodes[edge]
        with server.stream(getattr(server.stub, method), request) as on_server:
            next(on_server)  # the job is open
            with driver.stream(getattr(driver.stub, method), request) as on_edge:
                self._follow(driver, on_edge, report)
            self._follow(server, on_server, report)

    def _recalibrate(self, wave: list[ask.Recalibration], report: Report) -> None:
        questions = [to_message(question, questions_pb2.Recalibration) for question in wave]
        request = pb.RecalibrateRequest(lease=self.nonce, questions=questions)
        self._job("Recalibrate", request, wave[0].edge, (question.pair.edge for question in wave), report)

    def _evaluate(self, wave: list[tuple[str, ask.Count]], report: Report) -> None:
        questions = [to_message(question, questions_pb2.Count) for _, question in wave]
        request = pb.EvaluateRequest(lease=self.nonce, edge=wave[0][0], questions=questions)
        states = (pair.edge for _, q in wave for pair in (q.pair, q.before, q.after, q.reference) if pair)
        self._job("Evaluate", request, request.edge, states, report)

    def _train(self, epoch: ask.Epoch, report: Report) -> None:
        request = pb.TrainRequest(lease=self.nonce, question=to_message(epoch, questions_pb2.Epoch))
        self._job("Train", request, epoch.edge, [epoch.pair.edge], report)

    def _survey(self, edge: str, forget: ask.Forget, report: Report) -> None:
        node, records = self.nodes[edge], self.records if forget.records else ()
        request = pb.SurveyRequest(
            lease=self.nonce, forget=to_message(forget, questions_pb2.Forget), records=records
        )
        with node.stream(node.stub.Survey, request) as events:
            self._follow(node, events, report)

    def _derive(self, name: str, question: ask.Mix | ask.Align | ask.Initialise | ask.Compare) -> None:
        node = self.nodes[name]
        fields = ("base", "donor", "target", "before", "after")
        self.bring(name, *(getattr(question, field) for field in fields if hasattr(question, field)))
        message = to_message(question, getattr(questions_pb2, type(question).__name__))
        request = pb.DeriveRequest(lease=self.nonce, **{question.kind: message})
        self._take(node, node.read(Signed, node.call(node.stub.Derive, request).json))

    @contextmanager
    def part_of(self, label: str, done: int, total: int) -> Iterator[None]:
        """Shows the work in this block as one step of a longer bar."""
        self._progress = lambda _, share: self.fleet.progress(label, (done + share) / total)
        try:
            yield
        finally:
            self._progress = self.fleet.progress

    def _run(self, label: str, jobs: Sequence[Callable[[Report], None]]) -> None:
        def report(done: int, share: float) -> None:
            self._progress(label, (done + share) / len(jobs))

        for done, job in enumerate(jobs):
            job(partial(report, done))

    def fetch(self, missing: Sequence[Asked]) -> None:
        for name, question in missing:
            if isinstance(question, ask.Attest):
                self._take(
                    self.nodes[name],
                    signed_measurement(self.fleet, self.nodes[name], self.attestation_nonce)[0],
                )
            elif isinstance(question, ask.Mix | ask.Align | ask.Initialise | ask.Compare):
                self._derive(name, question)
        surveys = [(name, q.forget) for name, q in missing if isinstance(q, ask.Survey)]
        self._run("Decoding the data", [partial(self._survey, *each) for each in surveys])
        passes = _waves(
            (q for _, q in missing if isinstance(q, ask.Recalibration)), lambda q: (q.edge, q.calibration)
        )
        self._run("Recalibrating", [partial(self._recalibrate, wave) for wave in passes])
        counts = [(name, q) for name, q in missing if isinstance(q, ask.Count)]
        waves = _waves(counts, lambda each: (each[0], each[1].measure, each[1].forget))
        self._run("Evaluating", [partial(self._evaluate, wave) for wave in waves])
        epochs = dict.fromkeys(q for _, q in missing if isinstance(q, ask.Epoch))
        self._run("Training", [partial(self._train, epoch) for epoch in epochs])
