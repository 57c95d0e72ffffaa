"""This is the edge's share of an int8 export, which needs data: it fits the ranges, and tests the result."""

from collections.abc import Generator, Sequence

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Fact, Ranges
from splitaudit_common.evidence.questions import FindRanges, Forget
from splitaudit_common.evidence.requests import FileComparison
from splitaudit_common.node.service import Work, progress
from splitaudit_common.rpc.v1.node_pb2 import JobEvent, Packet
from splitaudit_edge import counting
from splitaudit_edge.batching import in_order, shuffled
from splitaudit_edge.driving import Driver, declare
from splitaudit_edge.job_data import JobData

BATCH = 16
FEWEST_SAMPLES = 16  # The ranges of fewer would say much about each.
MOST_TESTED = 1000


def find_ranges(driver: Driver, questions: list[FindRanges]) -> Work:
    from splitaudit_common.runtimes.sessions import RangeFinder  # An edge with torch may lack ONNX Runtime.

    node, data, lease, [asked] = driver.node, driver.data, driver.job.lease, questions
    samples = data.select(Forget(), lease, unlearning=False)
    rows = np.sort(shuffled(samples.rows("all"), 0)[: asked.limit])
    if len(rows) < FEWEST_SAMPLES:
        raise InputError(f"it has {len(rows)} training samples, and int8 ranges need {FEWEST_SAMPLES}")
    batches = np.array_split(rows, len(rows) // BATCH)
    finder = RangeFinder(node.runtime.blueprint, node.state(asked.pair.edge, lease))
    with driver.driving(**(declared := declare(samples, batches))) as drive:
        for number, batch in enumerate(batches):
            drive.send(Packet.Batch(number=number), finder([data.inputs(samples, batch)]))
            yield progress(number + 1, len(batches))
    return [
        Fact(question=asked, answer=Ranges(ranges=finder.ranges, samples=len(rows), data=declared["data"]))
    ]


def compare_files(data: JobData, files: Sequence[bytes]) -> Generator[JobEvent, None, FileComparison]:
    """Runs two whole models on the same test samples. Only counts leave the edge."""
    from splitaudit_common.runtimes.sessions import open_session

    rows = np.sort(shuffled(np.arange(len(data.test)), 0)[:MOST_TESTED])
    if len(files) != 2 or not len(rows):
        raise InputError("a comparison takes two files, and some test samples")
    sessions, predicted = [*map(open_session, files)], []
    for number, batch in enumerate(batches := in_order(rows, BATCH)):
        inputs = np.ascontiguousarray(data.inputs(data.test, batch))
        outputs = (session.run(None, {session.get_inputs()[0].name: inputs})[0] for session in sessions)
        predicted.append([counting.predictions(np.atleast_2d(scores)) for scores in outputs])
        yield progress(number + 1, len(batches))
    (first, second), labels = np.concatenate(predicted, axis=1), data.test.labels[rows]
    right = int((first == labels).sum()), int((second == labels).sum())
    return FileComparison(samples=len(rows), agreeing=int((first == second).sum()), right=right)
