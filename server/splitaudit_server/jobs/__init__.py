"""The server's end of each kind of job: what it does with a batch, and what it has made by the commit."""

from collections.abc import Callable
from typing import Any

from splitaudit_common.evidence.questions import Epoch
from splitaudit_common.node.service import Job
from splitaudit_common.rpc import jobs as kinds
from splitaudit_server.jobs.embedding import EmbeddingJob
from splitaudit_server.jobs.evaluation import EvaluationJob
from splitaudit_server.jobs.job import ServerJob
from splitaudit_server.jobs.parallel import ParallelJob
from splitaudit_server.jobs.ranges import RangesJob
from splitaudit_server.jobs.recalibration import RecalibrationJob
from splitaudit_server.jobs.summing import SummingJob
from splitaudit_server.jobs.training import GradientsJob, TrainingJob, TuningJob


def _training(job: Job, questions: list[Epoch]) -> ServerJob:
    return (
        ParallelJob(job.node, job.lease, questions[0]) if questions[0].steps else TrainingJob(job, questions)
    )


JOBS: dict[kinds.JobKind, Callable[[Job, list[Any]], ServerJob]] = {
    kinds.RECALIBRATE: RecalibrationJob,
    kinds.EVALUATE: EvaluationJob,
    kinds.TRAIN: _training,
    kinds.SUM_GRADIENTS: GradientsJob,
    kinds.FINE_TUNE: TuningJob,
    kinds.EMBED: EmbeddingJob,
    kinds.SUM: SummingJob,
    kinds.FIND_RANGES: RangesJob,
}
