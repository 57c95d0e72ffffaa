"""The server's end of each kind of job: what it does with a batch, and what it has made by the commit."""

from collections.abc import Callable
from typing import Any

from splitaudit_common.evidence.questions import Epoch
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.rpc import jobs as kinds
from splitaudit_server.jobs.embedding import EmbeddingJob
from splitaudit_server.jobs.evaluation import EvaluationJob
from splitaudit_server.jobs.job import ServerJob
from splitaudit_server.jobs.parallel import ParallelJob
from splitaudit_server.jobs.recalibration import RecalibrationJob
from splitaudit_server.jobs.summing import SummingJob
from splitaudit_server.jobs.training import GradientsJob, TrainingJob, TuningJob


def _training(node: Node, lease: Lease, questions: list[Epoch]) -> ServerJob:
    return (
        ParallelJob(node, lease, questions[0]) if questions[0].steps else TrainingJob(node, lease, questions)
    )


JOBS: dict[kinds.JobKind, Callable[[Node, Lease, list[Any]], ServerJob]] = {
    kinds.RECALIBRATE: RecalibrationJob,
    kinds.EVALUATE: EvaluationJob,
    kinds.TRAIN: _training,
    kinds.SUM_GRADIENTS: GradientsJob,
    kinds.FINE_TUNE: TuningJob,
    kinds.EMBED: EmbeddingJob,
    kinds.SUM: SummingJob,
}
