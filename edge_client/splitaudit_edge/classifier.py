"""Split inference: files in, class names out, with the server computing the second half."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import grpc
import numpy as np

from splitaudit_common.errors import InputError, NodeError, OutageError
from splitaudit_common.evidence.questions import MOST_SAMPLES
from splitaudit_common.node.node import Node
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.serving import Context, caller_of
from splitaudit_common.rpc.v1.node_pb2 import Packet, Predictions
from splitaudit_common.rpc.v1.node_pb2_grpc import ClassifierServicer
from splitaudit_common.runtimes.runtime import ServedModel
from splitaudit_common.states.tensors import as_numbers
from splitaudit_edge.data.source import Array
from splitaudit_edge.link import Exchange, ServerLink
from splitaudit_edge.preprocessing import batch_of, fit, sample_in, to_inputs

MOST_BYTES = 256 << 20  # This limits the images of one message, both as files and as the model's input.


def _probabilities(scores: Array) -> Array:
    """Takes the softmax of each row, unless the model has already done so."""
    if scores.min() >= 0 and np.abs(scores.sum(1) - 1).max() < 1e-4:
        return scores
    raised = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(raised / raised.sum(1, keepdims=True))


class ClassifierService(ClassifierServicer):
    """Classifies files for programs on the same device, and tries another server if one fails."""

    def __init__(self, node: Node, link: ServerLink) -> None:
        self._node, self._link, self._settings = node, link, node.config.model.preprocessing

    def require_a_server(self) -> None:
        """Raises unless some server answers, since no image can be classified without one."""
        *others, last = self._link.servers()
        for server in others:
            with suppress(NodeError):
                return self._link.ping(server)
        return self._link.ping(last)

    def inputs_of(self, files: Sequence[tuple[str, bytes]]) -> Array:
        """Returns the model's inputs for some files, each of which is given as its name and its content."""
        settings = self._settings
        most = min(MOST_SAMPLES, max(1, MOST_BYTES // (4 * math.prod(settings.shape))))
        if not 1 <= len(files) <= most:
            raise InputError(f"a message has {len(files)} files, and the limit is from 1 to {most}")
        arrays = [fit(sample_in(content, name, settings), settings) for name, content in files]
        if len({array.dtype for array in arrays}) > 1:
            raise InputError("a message mixes pictures with arrays of other numbers")
        return to_inputs(batch_of(arrays, settings), settings)

    def _predictions(self, exchange: Exchange, live: ServedModel, inputs: Array) -> Predictions:
        request = Packet.Request(version=live.name, edge_state=live.expected.id)
        # The model may write over its input, which another try would need.
        exchange.send(Packet(request=request), live.run([inputs.copy("K")]))
        scores = _probabilities(np.atleast_2d(as_numbers(exchange.drain()[0])))
        classes = live.expected.manifest.classes
        return Predictions(
            labels=[classes[label] for label in scores.argmax(1).tolist()],
            confidences=scores.max(1).tolist(),
            version=live.name,
            classes=classes,
            scores=scores.ravel().tolist(),
        )

    def ClassifyMany(self, request_iterator: Iterator[Packet], context: Context) -> Iterator[Predictions]:
        if caller_of(context).name != self._node.name:
            raise NodeError("an edge classifies only for programs that hold its own certificate")
        messages = packets.join(request_iterator, min(self._node.config.limits.message_mib << 20, MOST_BYTES))
        return self.classify(
            self.inputs_of(
                [(header.name, bytes(file)) for header, file in zip(head.tensors, files, strict=True)]
            )
            for head, files in messages
        )

    def classify(self, batches: Iterator[Array]) -> Iterator[Predictions]:
        """Answers each batch. One stream to the server carries them all, for as long as it lasts."""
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


def _next_or_none(batches: Iterator[Array]) -> Array | None:
    """Returns None if the caller has gone, so that this is not taken for a lost server."""
    try:
        return next(batches, None)
    except grpc.RpcError:
        return None
