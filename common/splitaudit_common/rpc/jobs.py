"""The kinds of job, in which an edge streams its data through the server. Each is declared here, once.

The coordinator needs no more than this. The edge and the server each map a kind to their end of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import (
    Count,
    Embed,
    Epoch,
    Gradients,
    JobQuestion,
    Recalibration,
    Tune,
)
from splitaudit_common.rpc.messages import from_message
from splitaudit_common.rpc.v1 import node_pb2 as pb

MOST_QUESTIONS = 256


@dataclass(frozen=True)
class JobKind:
    rpc: str  # of the Node service
    request: type[Message]
    question: type[JobQuestion]
    label: str  # for a progress bar
    alike: tuple[str, ...] | None  # the fields on which one job's questions agree; None: it takes only one

    def write(self, lease: str, edge: str, questions: Sequence[JobQuestion], replica: str = "") -> Message:
        asked = [each.model_dump(mode="json", exclude={"kind"}) for each in questions]
        values = {"lease": lease, "edge": edge, "questions": asked, "question": asked[0], "replica": replica}
        fields = self.request.DESCRIPTOR.fields_by_name
        return json_format.ParseDict({name: values[name] for name in fields}, self.request())

    def read(self, request: Any) -> tuple[str, list[Any]]:
        """The edge that drives the job, and its questions."""
        messages = [request.question] if self.alike is None else request.questions
        if not 1 <= len(messages) <= MOST_QUESTIONS:
            raise InputError(f"a job takes from 1 to {MOST_QUESTIONS} questions, not {len(messages)}")
        questions: list[Any] = [from_message(each, self.question) for each in messages]
        for field in self.alike or ():
            if len({getattr(question, field) for question in questions}) > 1:
                raise InputError(f"the questions of one job must agree on their {field}")
        return request.edge if hasattr(request, "edge") else questions[0].edge, questions


RECALIBRATE = JobKind(
    "Recalibrate", pb.RecalibrateRequest, Recalibration, "Recalibrating", ("edge", "calibration")
)
EVALUATE = JobKind("Evaluate", pb.EvaluateRequest, Count, "Evaluating", ("measure", "forget", "logits"))
TRAIN = JobKind("Train", pb.TrainRequest, Epoch, "Training", None)
SUM_GRADIENTS = JobKind("SumGradients", pb.GradientsRequest, Gradients, "Taking gradients", None)
FINE_TUNE = JobKind("FineTune", pb.TuneRequest, Tune, "Fine-tuning", None)
EMBED = JobKind("CacheFrozen", pb.EmbedRequest, Embed, "Running the frozen part", None)
JOB_KINDS = (RECALIBRATE, EVALUATE, TRAIN, SUM_GRADIENTS, FINE_TUNE, EMBED)
