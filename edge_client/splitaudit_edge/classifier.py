"""Split inference: image files in, class names out, with the server computing the second half."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from splitaudit_common.errors import NodeError
from splitaudit_common.node.node import Node
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.serving import Context, caller_of
from splitaudit_common.rpc.v1.node_pb2 import Packet, Prediction
from splitaudit_common.rpc.v1.node_pb2_grpc import ClassifierServicer
from splitaudit_edge.data.source import open_image
from splitaudit_edge.link import ServerLink
from splitaudit_edge.preprocessing import fit, to_inputs

MOST_BYTES = 256 << 20  # of the files in one message


class ClassifierService(ClassifierServicer):
    def __init__(self, node: Node, link: ServerLink) -> None:
        self._node, self._link = node, link

    def _scores(self, inputs: Tensor) -> tuple[str, Tensor]:
        while True:
            live = self._node.live
            version = live.version.digest()
            request = Packet.Request(version=version, edge_state=live.expected.id)
            try:
                with self._link.serving() as exchange:
                    exchange.send(Packet(request=request), live.run([inputs.clone()]))
                    return version, torch.atleast_2d(exchange.drain()[0])
            except NodeError:
                # A rollout may finish while a request is on its way; that one is asked again, whole.
                if self._node.live is live:
                    raise

    def Classify(self, request_iterator: Iterator[Packet], context: Context) -> Iterator[Prediction]:
        if caller_of(context).name != self._node.name:
            raise NodeError("an edge classifies only for programs that hold its own certificate")
        model = self._node.config.model
        for head, files in packets.join(request_iterator, MOST_BYTES):
            images = (open_image(bytes(file), h.name) for h, file in zip(head.tensors, files, strict=True))
            if fitted := [fit(image, model.preprocessing) for image in images]:
                version, scores = self._scores(to_inputs(np.stack(fitted), model.preprocessing))
                for confidence, label in zip(*scores.softmax(1).max(1), strict=True):
                    yield Prediction(
                        label=model.classes[label], confidence=float(confidence), version=version
                    )
