"""Split inference: files in, class names out, with the server computing the second half."""

import math
from collections import Counter
from collections.abc import Iterator

import grpc
import torch
from torch import Tensor

from splitaudit_common.errors import InputError, NodeError, OutageError
from splitaudit_common.evidence.questions import MOST_SAMPLES
from splitaudit_common.node.node import Node
from splitaudit_common.node.served import ServedModule
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.serving import Context, caller_of
from splitaudit_common.rpc.v1.node_pb2 import Packet, Predictions
from splitaudit_common.rpc.v1.node_pb2_grpc import ClassifierServicer
from splitaudit_edge.link import Exchange, ServerLink
from splitaudit_edge.preprocessing import batch_of, fit, sample_in, to_inputs

MOST_BYTES = 256 << 20  # This limits the images of one message, both as files and as the model's input.


class ClassifierService(ClassifierServicer):
    """Classifies files for programs on the same device, and tries another server if one fails."""

    def __init__(self, node: Node, link: ServerLink) -> None:
        self._node, self._link = node, link

    def _inputs(self, messages: Iterator[Packet]) -> Iterator[Tensor]:
        settings, limit = self._node.config.model.preprocessing, self._node.config.limits.message_mib << 20
        most = min(MOST_SAMPLES, max(1, MOST_BYTES // (4 * math.prod(settings.shape))))
        for head, files in packets.join(messages, min(limit, MOST_BYTES)):
            if not 1 <= len(files) <= most:
                raise InputError(f"a message has {len(files)} files, and the limit is from 1 to {most}")
            samples = (
                sample_in(bytes(file), h.name, settings) for h, file in zip(head.tensors, files, strict=True)
            )
            yield to_inputs(batch_of([fit(sample, settings) for sample in samples], settings), settings)

    def _predictions(self, exchange: Exchange, live: ServedModule, inputs: Tensor) -> Predictions:
        request = Packet.Request(version=live.name, edge_state=live.expected.id)
        exchange.send(Packet(request=request), live.run([inputs.clone()]))
        confidences, labels = torch.atleast_2d(exchange.drain()[0]).softmax(1).max(1)
        names = [live.expected.manifest.classes[label] for label in labels.tolist()]
        return Predictions(labels=names, confidences=confidences.tolist(), version=live.name)

    def ClassifyMany(self, request_iterator: Iterator[Packet], context: Context) -> Iterator[Predictions]:
        """Answers each message. One stream to the server carries them all, for as long as it lasts."""
        if caller_of(context).name != self._node.name:
            raise NodeError("an edge classifies only for programs that hold its own certificate")
        batches = self._inputs(request_iterator)
        inputs = next(batches, None)
        # If there are several servers, each is tried twice, since an idle channel may hold an old address.
        failures: Counter[str] = Counter()  # This counts each server's failures on the present inputs.
        rounds = min(2, len(self._link.servers()))
        while inputs is not None:
            live, answered = self._node.live, False
            server = min(self._link.servers(), key=failures.__getitem__)
            try:
                with self._link.serving(server) as exchange:
                    while inputs is not None:
                        live = self._node.live
                        yield self._predictions(exchange, live, inputs)
                        failures.clear()
                        answered, inputs = True, _next_or_none(batches)
            except NodeError as error:
                # Start again if a rollout has overtaken the request, or the stream has died while idle.
                if self._node.live is not live or (answered and isinstance(error, OutageError)):
                    continue
                self._link.shun(server)
                failures[server] += 1
                if all(failures[name] == rounds for name in self._link.servers()):
                    raise


def _next_or_none(batches: Iterator[Tensor]) -> Tensor | None:
    """Returns None if the caller has gone, so that this is not taken for a lost server."""
    try:
        return next(batches, None)
    except grpc.RpcError:
        return None
