"""Defines the jobs in which an edge streams its data through the server, and the request that opens one.

Each kind is declared here once, and the coordinator needs no more than that. The edge and the server each
have a table, `JOBS`, that maps a kind to their end of it.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import (
    Count,
    Embed,
    Epoch,
    FindRanges,
    Gradients,
    JobQuestion,
    Recalibration,
    Sum,
    Tune,
)

MOST_QUESTIONS = 256


@dataclass(frozen=True)
class JobKind:
    """Says which questions a kind of job answers, and which of them may share one job."""

    question: type[JobQuestion]
    label: str  # The progress bar shows this.
    # The questions of one job must agree on these fields. With None, a job takes only one question.
    alike: tuple[str, ...] | None = None


RECALIBRATE = JobKind(Recalibration, "Recalibrating", alike=("edge", "calibration"))
EVALUATE = JobKind(Count, "Evaluating", alike=("measure", "forget", "logits"))
TRAIN = JobKind(Epoch, "Training")
SUM_GRADIENTS = JobKind(Gradients, "Taking gradients")
FINE_TUNE = JobKind(Tune, "Fine-tuning")
EMBED = JobKind(Embed, "Running the frozen part")
SUM = JobKind(Sum, "Summing the features")
FIND_RANGES = JobKind(FindRanges, "Finding the ranges")
JOB_KINDS = (RECALIBRATE, EVALUATE, TRAIN, SUM_GRADIENTS, FINE_TUNE, EMBED, SUM, FIND_RANGES)


class JobRequest(Document):
    """Opens a job. The server and the edge are sent the very same request."""

    lease: str
    edge: str  # This edge drives the job.
    questions: tuple[Annotated[JobQuestion, Field(discriminator="kind")], ...]
    replica: str = ""  # If one is named, it has the server's end of the job in place of the primary.
    # An audit makes its own states, so none can be crafted to exploit how a faster runtime rounds.
    may_fold: bool = False


def kind_of(request: JobRequest) -> JobKind:
    """Returns the kind of job that is asked for. Refuses questions that cannot share one job."""
    questions = request.questions
    if not 1 <= len(questions) <= MOST_QUESTIONS:
        raise InputError(f"a job takes from 1 to {MOST_QUESTIONS} questions, not {len(questions)}")
    kind = next(kind for kind in JOB_KINDS if isinstance(questions[0], kind.question))
    for field in ("kind", *(kind.alike or ())):
        if len({getattr(question, field) for question in questions}) > 1:
            raise InputError(f"the questions of one job must agree on their {field}")
    if kind.alike is None and len(questions) > 1:
        raise InputError(f"a job takes only one question of the kind {questions[0].kind}")
    # Otherwise the server would sign that it read one edge's data when another edge had sent it.
    if not isinstance(questions[0], Count) and questions[0].edge != request.edge:
        raise InputError(f"a question about {questions[0].edge} cannot be answered by {request.edge}")
    return kind
