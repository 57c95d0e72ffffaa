"""Tests the marks through the path that answers users, so that the edge need not trust the server.

The server is sent what any classification sends, and signs nothing. Whatever state it claims to have, the
test measures the one that answers.
"""

from collections.abc import Generator

import numpy as np

from splitaudit_common.errors import NodeError, short
from splitaudit_common.evidence.answers import MarkSums
from splitaudit_common.evidence.questions import ServedMarks
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import progress
from splitaudit_common.rpc.v1.node_pb2 import JobEvent, Packet
from splitaudit_common.states.tensors import AnyTensor, as_numbers
from splitaudit_edge.batching import in_order
from splitaudit_edge.job_data import JobData
from splitaudit_edge.leaning import NOTHING, Outputs, mark_sums, parts_to_read
from splitaudit_edge.link import ServerLink


def marks_as_served(
    node: Node, data: JobData, link: ServerLink, question: ServedMarks, lease: Lease
) -> Generator[JobEvent, None, MarkSums]:
    if (served := node.served.get(question.version)) is None:
        raise NodeError(f"it does not serve version {short(question.version)}")
    rows = data.marked_rows(question.forget, question.focus, lease)
    if not (data.marks and len(rows)):
        return NOTHING
    request = Packet.Request(version=served.name, edge_state=served.expected.id)
    size = node.runtime.evaluation_batch
    batches = [
        (split, batch, mark)
        for split, part, mark in parts_to_read(data, rows)
        for batch in in_order(part, size)
    ]
    replies: list[list[AnyTensor]] = []
    with link.serving(question.server) as exchange:
        for number, (split, batch, mark) in enumerate(batches):
            exchange.send(
                Packet(request=request), served.run([data.inputs(split, batch, mark=mark)]), replies.append
            )
            yield progress(number + 1, len(batches))
        exchange.drain()
    scores = np.concatenate([np.atleast_2d(as_numbers(reply[0])) for reply in replies])
    return mark_sums(data, rows, np.ones(len(rows), bool), Outputs(scores, None))
