"""Calls to the node on this very machine, with that node's own certificate."""

import io
import math
import queue
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from splitaudit.cluster.client import Direct, NodeClient
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import Document, read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.files import printable_name, read_bytes
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.v1.node_pb2 import Empty, Packet
from splitaudit_common.rpc.v1.node_pb2_grpc import ClassifierStub

FILES_AT_ONCE = 64
BATCH_BYTES = 1 << 20  # The files of one batch have at most this many bytes.
BATCH_VALUES = 1 << 21  # They give the model at most this many input values.
MOST_FILE_BYTES = 32 << 20
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Prediction(Document):
    file: str
    label: str
    confidence: float
    version: str
    scores: dict[str, float]  # This has the probability of every class.


class Classified(Document):
    predictions: tuple[Prediction, ...]


@contextmanager
def local_node(path: Path) -> Iterator[NodeClient]:
    config = read_toml(NodeConfig, path)
    host, _, port = config.socket.rpartition(":")
    address = f"127.0.0.1:{port}" if host in ("0.0.0.0", "[::]") else config.socket
    node = NodeClient(config.name, Direct(address), Keyring.read(config.tls), config.is_replica)
    with closing(node):
        yield node


def _as_a_file(number: int, sample: Any) -> tuple[str, bytes]:
    """Saves an image or an array without loss, so that the edge prepares it just as it would a file."""
    if isinstance(sample, tuple | list) and len(sample) == 2 and isinstance(sample[1], bytes | bytearray):
        return str(sample[0]), bytes(sample[1])
    import numpy as np
    from PIL import Image

    name, file = f"sample {number}", io.BytesIO()
    if not (isinstance(sample, Image.Image) or hasattr(sample, "__array__")):
        kind = type(sample).__name__
        raise InputError(f"{name} is a {kind}. Give a PIL image, an array, or a file as (name, content).")
    try:
        if not isinstance(sample, Image.Image):
            np.save(file, np.asarray(sample), allow_pickle=False)
        elif sample.mode in PNG_MODES:
            sample.save(file, "PNG", compress_level=0, exif=sample.getexif())
        else:
            sample.save(file, "TIFF", exif=sample.getexif(), compression="raw")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {name}: {error}") from error
    return name, file.getvalue()


class Classifier:
    """An open stream to this machine's edge, for one thread. Images go no further than that process."""

    def __init__(self, config: Path | str) -> None:
        if read_toml(NodeConfig, Path(config)).role != "edge":
            raise InputError(f"{config} configures the server; images are classified on an edge")
        self._stack = ExitStack()
        self._edge = self._stack.enter_context(local_node(Path(config)))
        self._open()

    def _open(self) -> None:
        self._outgoing: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._call: Any = ClassifierStub(self._edge.channel).ClassifyMany(iter(self._outgoing.get, None))

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self._outgoing.put(None)
        self._stack.close()

    def __call__(self, samples: Sequence[Any]) -> list[Prediction]:
        """Returns a prediction for each sample: a PIL image, an array, or a file's name with its content."""
        if not isinstance(samples, list | tuple):
            raise InputError("give a list of samples, even if there is only one")
        files = [_as_a_file(number, sample) for number, sample in enumerate(samples)]
        if self._call.done():  # An error ends a stream, but need not end this object.
            self._outgoing.put(None)
            self._open()
        head = Packet(plain=Empty())
        for name, content in files:
            head.tensors.add(name=printable_name(Path(name)), dtype="uint8", shape=[len(content)])
        try:
            for packet in packets.split(head, [memoryview(b"".join(content for _, content in files))]):
                self._outgoing.put(packet)
            with self._edge.calling():
                reply = next(self._call)
        except BaseException:
            self._call.cancel()  # Otherwise the next call would get this one's answer.
            raise
        classes, scores = list(reply.classes), iter(list(reply.scores))
        return [
            Prediction(
                file=name,
                label=label,
                confidence=confidence,
                version=reply.version,
                scores=dict(zip(classes, scores, strict=False)),  # Each takes the next of the scores.
            )
            for (name, _), label, confidence in zip(files, reply.labels, reply.confidences, strict=True)
        ]


def _batches(files: Sequence[Path], most: int) -> list[list[Path]]:
    batches: list[list[Path]] = []
    filled = math.inf
    for file in files:
        size = file.stat().st_size if file.is_file() else 0
        if size > MOST_FILE_BYTES:
            raise InputError(f"{file} is over the limit of {MOST_FILE_BYTES >> 20} MiB for an image")
        if (filled := filled + size) > BATCH_BYTES or len(batches[-1]) == most:
            batches.append([])
            filled = size
        batches[-1].append(file)
    return batches


def classify_files(config: Path | str, files: Sequence[Path | str]) -> Classified:
    """Classifies files over two streams, so that the edge works on one batch while the server has another."""
    values = math.prod(read_toml(NodeConfig, Path(config)).model.preprocessing.shape)
    batches = _batches([Path(file) for file in files], max(1, min(FILES_AT_ONCE, BATCH_VALUES // values)))
    waiting, answers = deque(enumerate(batches)), {}

    def work() -> None:
        try:
            with Classifier(config) as classify, suppress(IndexError):
                while True:
                    number, batch = waiting.popleft()
                    answers[number] = classify([(str(file), read_bytes(file)) for file in batch])
        finally:
            waiting.clear()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work) if len(batches) > 1 else None
        work()
        if other:
            other.result()
    in_order = (prediction for number in range(len(batches)) for prediction in answers[number])
    return Classified(predictions=tuple(in_order))
