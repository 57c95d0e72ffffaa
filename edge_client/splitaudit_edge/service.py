"""The edge's Node service: it drives every job, since it has the data."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from splitaudit_common.errors import DataLostError, InputError, NodeError
from splitaudit_common.evidence.answers import Answer, DataSummary, Roster, StoreListing
from splitaudit_common.evidence.description import ExclusionStatus, Plan
from splitaudit_common.evidence.questions import (
    Account,
    Enquiry,
    Forget,
    ServedMarks,
    TakeRoster,
    TakeStock,
    Vouch,
)
from splitaudit_common.evidence.requests import (
    AddingClasses,
    DataReport,
    Excluding,
    Locating,
    Relocating,
    Reviewing,
    Wiping,
)
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job, NodeService, Work, progress
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.asking import Asking
from splitaudit_common.rpc.jobs import (
    EMBED,
    EVALUATE,
    FIND_RANGES,
    FINE_TUNE,
    RECALIBRATE,
    SUM,
    SUM_GRADIENTS,
    TRAIN,
    JobKind,
)
from splitaudit_common.rpc.pieces import received, reply
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_edge.contents import from_hex, unkeyed
from splitaudit_edge.dataset import EdgeDataset
from splitaudit_edge.driving import Driver
from splitaudit_edge.erasing import ErasureHandler
from splitaudit_edge.evaluation import evaluate
from splitaudit_edge.job_data import JobData
from splitaudit_edge.link import ServerLink
from splitaudit_edge.locating import Locator
from splitaudit_edge.marks import MarkKey
from splitaudit_edge.quantising import compare_files, find_ranges
from splitaudit_edge.recalibration import recalibrate
from splitaudit_edge.rescanning import LiveData
from splitaudit_edge.reviewing import describe_loss, report_on
from splitaudit_edge.served_marks import marks_as_served
from splitaudit_edge.summing import sum_features
from splitaudit_edge.vouching import vouch

if TYPE_CHECKING:
    from splitaudit_edge.methods import Method

REVIEW_SECONDS = 3  # `status` waits no longer for an edge to decode its changed files.
Jobs = dict[JobKind, Callable[[Driver, list[Any]], Work]]
JOBS: Jobs = {RECALIBRATE: recalibrate, EVALUATE: evaluate, SUM: sum_features, FIND_RANGES: find_ranges}


def _with_torch(node: Node) -> tuple[Jobs, dict[str, "Method"]]:
    """Returns the further jobs, and the training methods, of an edge that has torch."""
    if node.runtime.library != "torch":
        return {}, {}
    from splitaudit_edge.embedding import embed
    from splitaudit_edge.methods import load_methods
    from splitaudit_edge.training import fine_tune, sum_gradients, train

    jobs: Jobs = {TRAIN: train, SUM_GRADIENTS: sum_gradients, FINE_TUNE: fine_tune, EMBED: embed}
    return jobs, load_methods(node.config.methods)


class EdgeService(NodeService):
    """Adds to the Node service everything that needs the edge's data."""

    def __init__(self, node: Node, keyring: Keyring, data: LiveData, link: ServerLink) -> None:
        super().__init__(node, keyring)
        more_jobs, self._methods = _with_torch(node)
        self._live, self._link, self._jobs = data, link, JOBS | more_jobs
        self._marks = MarkKey.read(node.config.marks, make=True) if node.config.marks else None

    @property
    def _data(self) -> EdgeDataset:
        return self._live.current

    @property
    def _erasing(self) -> ErasureHandler:
        return ErasureHandler(self.node, self._data)

    def plans(self) -> dict[str, Plan]:
        return {name: method.plan() for name, method in self._methods.items()}

    def exclusions(self) -> dict[str, ExclusionStatus]:
        return {
            name: ExclusionStatus(
                contents=exclusion.given,
                purged=exclusion.purged,
                closed=exclusion.closed,
                bars_subjects=bool(exclusion.subjects) and not exclusion.subjects_lifted,
                has_news=bool(exclusion.unreported or exclusion.late or exclusion.gained),
            )
            for name, exclusion in self._data.exclusions.items()
        }

    def added_classes(self) -> tuple[str, ...]:
        return self._data.added_classes

    def marks_fingerprint(self) -> str:
        return self._marks.fingerprint if self._marks else ""

    def _job_data(self, added_classes: Sequence[str]) -> Generator[pb.JobEvent, None, JobData]:
        return JobData((yield from self._decoded()), added_classes, self._marks)

    def _scanned(self, thorough_for: str = "") -> Iterator[pb.JobEvent]:
        """Brings the decoded samples up to date with the files, and yields the progress of that."""
        return (progress(done, total) for done, total in self._live.decode(self.leases, thorough_for))

    def _decoded(self, thorough_for: str = "") -> Generator[pb.JobEvent, None, EdgeDataset]:
        """Returns the data once it is up to date, and fails if much of it has been lost.

        An edge in that state must do no work on the rest, and vouch for nothing.
        """
        yield from self._scanned(thorough_for)
        if loss := describe_loss(self._data):
            raise DataLostError(loss)
        return self._data

    def _refuse_if_stale(self) -> None:
        if self._live.stale:
            raise NodeError(
                "its files have changed while another command is using them. Try again after that."
            )

    def Probe(self, request: pb.Empty, context: Context) -> pb.Empty:
        self._link.ping()
        return pb.Empty()

    def Locate(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        asked = received(Locating, request_iterator)
        yield from self._decoded(thorough_for=asked.lease)
        if asked.ids:  # An id might name a file that the edge has not taken in yet.
            self._refuse_if_stale()
        yield from reply(Locator(self._data).locate(asked))

    def ExcludeContent(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        order = received(Excluding, request_iterator)
        yield from self._decoded()
        if order.delete_originals:  # An original might have been renamed.
            self._refuse_if_stale()
        yield from reply(self._erasing.exclude(order, self.leases[order.trial] if order.trial else None))

    def Review(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        order = received(Reviewing, request_iterator)
        if order.lease:
            yield from self._scanned(thorough_for=order.lease)
        elif not (self._live.refresh(self.leases, REVIEW_SECONDS) and self._data.is_decoded):
            yield from reply(DataReport(reading=True))
            return
        if order.accept_loss:
            self._refuse_if_stale()
            self._data.accept_as_whole()
        yield from reply(report_on(self._data))

    def AddClasses(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        order = received(AddingClasses, request_iterator)
        yield from self._scanned()
        self._data.add_classes(order.names)
        yield from reply(order)

    def Relocate(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        order = received(Relocating, request_iterator)
        yield from self._decoded(thorough_for=order.lease)
        self._refuse_if_stale()
        yield from reply(self._erasing.relocate(order))

    def CompareFiles(self, request_iterator: Iterator[pb.Packet], context: Context) -> Iterator[pb.JobEvent]:
        for head, files in packets.join(request_iterator, self.node.config.limits.message_mib << 20):
            state = self.node.state(head.trial.state, self.leases[head.trial.lease])
            data = yield from self._job_data(self.node.added_classes_of(state))
            yield from reply((yield from compare_files(data, [*map(bytes, files)])))

    def wipe(self, order: Wiping) -> Iterator[pb.JobEvent]:
        yield from self._decoded()
        self._erasing.wipe(order)
        yield from super().wipe(order)

    def stock(self, question: TakeStock) -> Generator[pb.JobEvent, None, StoreListing]:
        data = yield from self._decoded()
        names = [name for name in data.exclusions if question.only is None or name in question.only]
        listing = yield from super().stock(question)
        return StoreListing(
            states=listing.states,
            optimisers=listing.optimisers,
            exclusions={name: self._erasing.excluded(name) for name in names},
            cached_from=data.frozen.sources,
        )

    def survey(
        self, lease: Lease, forget: Forget, asking: Asking
    ) -> Generator[pb.JobEvent, None, tuple[DataSummary, Sequence[int]]]:
        data = yield from self._job_data(self.node.live_added_classes)
        elsewhere = unkeyed(asking.key, asking.samples) if asking.samples else from_hex(())
        held = data.learn_samples(forget, asking.records, elsewhere, lease)
        return data.summary(data.erased(forget, lease), forget), held

    def _take_roster(self, lease: Lease, question: TakeRoster) -> Generator[pb.JobEvent, None, Roster]:
        data = yield from self._decoded()
        added = self.node.live_added_classes if question.added_classes is None else question.added_classes
        roster = JobData(data, added, self._marks).take_roster(question, lease)
        if question.keep and not question.within:
            data.accept_as_whole()
        return roster

    def answer(self, lease: Lease, question: Enquiry) -> Generator[pb.JobEvent, None, Answer]:
        if isinstance(question, TakeRoster):
            return (yield from self._take_roster(lease, question))
        if isinstance(question, Account):
            known = (yield from self._decoded()).exclusions.get(question.erasure)
            if known and known.purged:  # An original might have been renamed.
                self._refuse_if_stale()
            return self._erasing.account(question, lease)
        if isinstance(question, Vouch):
            return vouch((yield from self._decoded()), question, lease)
        if isinstance(question, ServedMarks):
            data = yield from self._job_data(self.node.live_added_classes)
            return (yield from marks_as_served(self.node, data, self._link, question, lease))
        return (yield from super().answer(lease, question))

    def work(self, job: Job, questions: list[Any]) -> Work:
        if job.kind not in self._jobs:
            raise InputError(f"{job.kind.label.lower()} needs torch, and this edge runs on ONNX Runtime")
        added = job.node.runtime.config.classes[len(self.node.config.model.classes) :]
        data = yield from self._job_data(added)
        return (
            yield from self._jobs[job.kind](Driver(job.node, data, self._link, self._methods, job), questions)
        )
