"""Implements the Node service, through which the coordinator works with an edge or a server.

Methods with capitalised names are the RPCs of node.proto. The edge and the server each supply their end of a
job, and the edge also overrides the methods that need data.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import (
    TESTIMONY_TYPE,
    AddedClasses,
    Answer,
    DataSummary,
    Excerpt,
    Fact,
    StoreListing,
    Testimony,
)
from splitaudit_common.evidence.description import Capabilities, Description, ExclusionStatus, Plan
from splitaudit_common.evidence.requests import PROTOCOL, Wiping
from splitaudit_common.evidence.version import Version
from splitaudit_common.files import printable_source
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.identity.signing import Signed, sign
from splitaudit_common.identity.tpm import Tpm, certificate_path
from splitaudit_common.node import heap
from splitaudit_common.node.budget import Budget, estimate
from splitaudit_common.node.derivations import declare, derive, frozen_part
from splitaudit_common.node.jobs import job_id
from splitaudit_common.node.lease import Lease, Leases, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.asking import Answered, Asking
from splitaudit_common.rpc.jobs import JobKind, JobRequest, kind_of
from splitaudit_common.rpc.pieces import in_pieces, received, reply
from splitaudit_common.rpc.serving import Context, when_over
from splitaudit_common.rpc.tensors import by_name, pack, unpack
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import NodeServicer
from splitaudit_common.states.state import content_digest
from splitaudit_common.states.tensors import AnyTensor

# One side's end of a job yields progress events, and returns the facts that it established.
Work = Generator[pb.JobEvent, None, Sequence[Fact]]


@dataclass(frozen=True)
class Job:
    """Holds what one side needs in order to run its end of an open job."""

    kind: JobKind
    node: Node  # Its runtime has the classes of this job's states.
    id: str
    lease: Lease
    edge: str
    context: Context
    replica: str = ""  # If one is named, it has the server's end of the job in place of the primary.
    may_fold: bool = False  # This is as in JobRequest.


def progress(done: int, total: int) -> pb.JobEvent:
    """Returns a progress event. It is called between batches, which is also the time to tidy the heap."""
    heap.after_batch()
    return pb.JobEvent(progress=pb.JobEvent.Progress(done=done, total=total))


class NodeService(NodeServicer, ABC):
    """Answers the coordinator's calls, and signs the answers that count as evidence."""

    def __init__(self, node: Node, keyring: Keyring) -> None:
        self.node, self.keyring = node, keyring
        self.leases = Leases(node.config.limits.scratch_mib)
        self._job_slots = threading.Semaphore(node.config.limits.jobs)
        self._budget = Budget(node.config.limits.job_mib)
        self._tpm = Tpm.of_node(node.config, keyring) if node.config.tpm else None

    @abstractmethod
    def work(self, job: Job, questions: list[Any]) -> Work:
        """Runs this side's end of a job, and returns the facts that are to be signed."""

    def plans(self) -> dict[str, Plan]:
        """Returns the training methods that the node knows, by name. Only an edge has any."""
        return {}

    def exclusions(self) -> dict[str, ExclusionStatus]:
        """Returns the erasure requests that the node obeys, by name. Only an edge has any."""
        return {}

    def added_classes(self) -> tuple[str, ...]:
        return ()

    def marks_fingerprint(self) -> str:
        """Names the key with which the node marks what it trains on. Only an edge may have one."""
        return ""

    def stock(self, question: ask.TakeStock) -> Generator[pb.JobEvent, None, StoreListing]:
        yield from ()
        return StoreListing(
            states=self.node.store.ids(), optimisers=self.node.store.ids("optimisers"), exclusions={}
        )

    def answer(self, lease: Lease, question: ask.Enquiry) -> Generator[pb.JobEvent, None, Answer]:
        """Yields progress events, and returns the answer to a question that needs no other node."""
        if isinstance(question, ask.Derivation):
            return derive(self.node, lease, question)
        if isinstance(question, ask.TakeStock):
            return (yield from self.stock(question))
        if isinstance(question, ask.Trace):
            return Excerpt(entries=self.node.log.leading_to(question.states, self.node.config.role))
        if isinstance(question, ask.Declare):
            return declare(self.node, lease, question)
        if isinstance(question, ask.Freeze):
            return frozen_part(self.node, lease, question)
        if isinstance(question, ask.ListAddedClasses):
            return AddedClasses(names=self.node.added_classes_of(self.node.state(question.state, lease)))
        raise InputError(f"a question of the kind {question.kind} is not for the {self.node.config.role}")

    def survey(
        self, lease: Lease, forget: ask.Forget, asking: Asking
    ) -> Generator[pb.JobEvent, None, tuple[DataSummary, Sequence[int]]]:
        """Returns a summary of the node's data, and the positions of the given ids that it has."""
        raise InputError("only an edge has data")

    def wipe(self, order: Wiping) -> Iterator[pb.JobEvent]:
        self.node.purge(", ".join(order.erasures), order.keep)
        yield from ()

    def testify(self, nonce: str, facts: Sequence[Fact]) -> Signed:
        node = self.node
        testimony = Testimony(
            format=1, node=node.name, role=node.config.role, nonce=nonce, facts=tuple(facts)
        )
        return sign(self.keyring, TESTIMONY_TYPE, testimony.to_json())

    def _room_for(self, job: Job, questions: list[Any]) -> AbstractContextManager[None]:
        """Reserves memory for a job that runs many states, or refuses so that the coordinator splits it."""
        if not isinstance(questions[0], ask.Count | ask.Recalibration):
            return nullcontext()
        needed = estimate(self.node.runtime, job.lease, questions, job.may_fold)
        for_one = estimate(self.node.runtime, job.lease, questions[:1], job.may_fold)
        self._budget.refuse_if_fewer_fit(needed, for_one)
        return self._budget.taking(needed, job.context.is_active)

    def _node_for(self, lease: Lease, questions: Sequence[ask.JobQuestion]) -> Node:
        """Returns the node with a runtime that has every class of the job's states.

        Classes are only ever added, so the longest list among the states holds all the others.
        """
        node = self.node
        names = {pair.of(node.config.role) for question in questions for pair in question.pairs}
        lists = [node.added_classes_of(node.state(name, lease, measuring=True)) for name in names]
        lists += [
            question.added_classes for question in questions if isinstance(question, ask.Epoch | ask.Sum)
        ]
        return node.working_with(max(lists, key=len))

    def RunJob(self, request: pb.Json, context: Context) -> Iterator[pb.JobEvent]:
        asked = parse(JobRequest, request.json, "the request")
        kind, lease, questions = kind_of(asked), self.leases[asked.lease], list(asked.questions)
        node = self._node_for(lease, questions)
        job = Job(kind, node, job_id(request.json), lease, asked.edge, context, asked.replica, asked.may_fold)
        if not self._job_slots.acquire(blocking=False):
            raise NodeError(f"{self.node.config.limits.jobs} jobs are already open, which is its limits.jobs")
        try:
            with self._room_for(job, questions):
                facts = yield from self.work(job, questions)
        finally:
            self._job_slots.release()
        yield from reply(self.testify(lease.nonce, facts))

    def Ask(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        asking = received(Asking, request_iterator)
        lease, question = self.leases[asking.lease], asking.question
        answer: Answer
        if isinstance(question, ask.Survey):
            answer, held = yield from self.survey(lease, question.forget, asking)
        else:
            answer, held = (yield from self.answer(lease, question)), ()
        testimony = self.testify(lease.nonce, [Fact(question=question, answer=answer)])
        yield from reply(Answered(testimony=testimony, held=tuple(held)))

    def Describe(self, request: pb.Empty, context: Context) -> pb.Json:
        runtime = self.node.runtime_with(self.node.live_added_classes)
        description = Description(
            name=self.node.name,
            layout=runtime.layout,
            first_layout=None if runtime is self.node.runtime else self.node.runtime.layout,
            added_classes=self.added_classes(),
            head=runtime.head,
            stored=self.node.store.ids(),
            exclusions=tuple(self.exclusions()),
            leases=len(self.leases),
        )
        return pb.Json(json=description.to_json())

    def ReadCapabilities(self, request: pb.Empty, context: Context) -> pb.Json:
        squashing = self.node.half.squashing if self.node.config.role == "server" else ""
        config = self.node.config
        capabilities = Capabilities(
            methods=self.plans(),
            squashing=squashing,
            can_add_classes=self.node.runtime.can_add_classes,
            platform=self.node.platform,
            exclusions=self.exclusions(),
            replicas=tuple(config.replicas),
            marks=self.marks_fingerprint(),
            model=printable_source(config.model.source),
            data=printable_source(config.data.source) if config.data else "",
        )
        return pb.Json(json=capabilities.to_json())

    def Hold(self, request: pb.Lease, context: Context) -> Iterator[pb.Empty]:
        over = threading.Event()
        when_over(context, over.set)
        with (self.leases.hold_alone if request.exclusive else self.leases.hold)(request.id):
            yield pb.Empty()
            over.wait()
        heap.give_back_soon()

    def Attest(self, request: pb.AttestRequest, context: Context) -> pb.Json:
        signed = self.testify(request.nonce, [Fact(question=ask.Attest(), answer=self.node.measure())])
        signed = self._tpm.countersign(signed) if self._tpm else signed
        return pb.Json(json=signed.to_json(), protocol=PROTOCOL)

    def Snapshot(self, request: pb.Lease, context: Context) -> pb.StateName:
        return pb.StateName(state=self.node.snapshot(self.leases[request.id]))

    def Locate(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        raise InputError("only an edge has data")

    def ExcludeContent(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        raise InputError("only an edge has data")

    def Review(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        raise InputError("only an edge has data")

    def AddClasses(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        raise InputError("only an edge has data")

    def Relocate(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        raise InputError("only an edge has data")

    def CompareFiles(self, request_iterator: Iterator[pb.Packet], context: Context) -> Iterator[pb.JobEvent]:
        raise InputError("only an edge has data")

    def Wipe(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        order = received(Wiping, request_iterator)
        self.leases.end_others(order.lease)
        yield from self.wipe(order)

    def ReadModel(self, request: pb.Empty, context: Context) -> pb.Json:
        model, folder = self.node.config.model, f"{self.node.config.store.parent}/"
        return pb.Json(json=model.model_copy(update={"source": model.source.removeprefix(folder)}).to_json())

    def Renew(self, request: pb.Certificate, context: Context) -> pb.Empty:
        certificate, holder = self.keyring.validated(request.pem)
        if holder.tpm and self._tpm:
            self._tpm.renew(certificate, certificate_path(self.node.config))
        else:
            self.keyring.renew(request.pem, self.node.config.tls.certificate)
        return pb.Empty()

    def Probe(self, request: pb.Empty, context: Context) -> pb.Empty:
        return pb.Empty()

    def Keep(self, request: pb.StateName, context: Context) -> pb.Empty:
        self.node.keep(request.state, self.leases[request.lease])
        return pb.Empty()

    def Drop(self, request: pb.StateName, context: Context) -> pb.Empty:
        self.node.drop(request.state)
        if request.lease and request.state in (lease := self.leases[request.lease]).states:
            lease.remove(request.state)
        return pb.Empty()

    def _messages(self, packets: Iterator[pb.Packet]) -> Iterator[tuple[pb.Packet, list[AnyTensor]]]:
        return unpack(packets, self.node.config.limits.message_mib << 20, self.node.runtime.tensor)

    def ReadBlueprint(self, request: pb.StateName, context: Context) -> Iterator[pb.Json]:
        state = self.node.state(request.state, self.leases[request.lease]) if request.state else None
        return in_pieces((self.node.runtime_of(state) if state else self.node.runtime).blueprint)

    def RunState(self, request_iterator: Iterator[pb.Packet], context: Context) -> Iterator[pb.Packet]:
        for head, tensors in self._messages(request_iterator):
            state = self.node.state(head.trial.state, self.leases[head.trial.lease])
            yield from pack(pb.Packet(plain=pb.Empty()), self.node.runtime_of(state).forward(state)(tensors))

    def PutState(self, request_iterator: Iterator[pb.Packet], context: Context) -> pb.StateName:
        for head, tensors in self._messages(request_iterator):
            named = by_name(head, tensors)
            if content_digest(named) != head.upload.digest:
                raise InputError("the tensors that came do not match their declared digest")
            state = self.node.adopt(named, head.upload.added_classes)
            scratch = Scratch(state, "import", note=head.upload.source[:300])
            return pb.StateName(state=self.leases[head.upload.lease].add(scratch))
        raise InputError("no state came")

    def GetState(self, request: pb.StateName, context: Context) -> Iterator[pb.Packet]:
        state = self.node.state(request.state, self.leases[request.lease])
        if request.export:
            self.node.log.append("export", state=state.id, note=request.export[:300])
        added = self.node.added_classes_of(state)
        head = pb.Packet.Upload(digest=content_digest(state.tensors), added_classes=added)
        return pack(pb.Packet(upload=head), state.tensors)

    def Activate(self, request: pb.ActivateRequest, context: Context) -> pb.Empty:
        versions = [parse(Version, raw, "a version") for raw in request.versions]
        self.node.activate(versions, request.expected, request.note, request.dry_run)
        return pb.Empty()

    def ReadLog(self, request: pb.LogRequest, context: Context) -> Iterator[pb.Json]:
        return (pb.Json(json=entry.to_json()) for entry in self.node.log.entries(request.start))
