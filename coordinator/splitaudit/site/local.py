"""Calls to the node on this very machine, with that node's own certificate."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from splitaudit.site.client import NodeClient
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import Document, read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.files import printable_name, read_bytes
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc import packets
from splitaudit_common.rpc.channels import CALL_SECONDS
from splitaudit_common.rpc.v1.node_pb2 import Empty, Packet
from splitaudit_common.rpc.v1.node_pb2_grpc import ClassifierStub

FILES_AT_ONCE = 8
MOST_FILE_BYTES = 32 << 20


class Prediction(Document):
    file: str
    label: str
    confidence: float
    version: str


class Classified(Document):
    predictions: tuple[Prediction, ...]


@contextmanager
def local_node(path: Path) -> Iterator[NodeClient]:
    config = read_toml(NodeConfig, path)
    host, _, port = config.listen.rpartition(":")
    address = f"127.0.0.1:{port}" if host in ("0.0.0.0", "[::]") else config.listen
    node = NodeClient(config.name, address, Keyring.read(config.tls))
    with closing(node.channel):
        yield node


def _message(files: Sequence[Path]) -> list[Packet]:
    head, contents = Packet(plain=Empty()), []
    for file in files:
        if file.is_file() and file.stat().st_size > MOST_FILE_BYTES:
            raise InputError(f"{file} is over the limit of {MOST_FILE_BYTES >> 20} MiB for an image")
        contents.append(memoryview(read_bytes(file)))
        head.tensors.add(name=printable_name(file), dtype="uint8", shape=[len(contents[-1])])
    return list(packets.split(head, contents))


def classify_files(config: Path | str, files: Sequence[Path | str]) -> Classified:
    """The images reach the edge's process over this machine's loopback, and go no further."""
    if read_toml(NodeConfig, Path(config)).role != "edge":
        raise InputError(f"{config} configures the server; images are classified on an edge")
    predictions = []
    with local_node(Path(config)) as edge:
        for start in range(0, len(files), FILES_AT_ONCE):
            batch = [Path(file) for file in files[start : start + FILES_AT_ONCE]]
            with edge.stream(
                ClassifierStub(edge.channel).Classify, iter(_message(batch)), CALL_SECONDS
            ) as replies:
                predictions += [
                    Prediction(
                        file=str(file), label=each.label, confidence=each.confidence, version=each.version
                    )
                    for file, each in zip(batch, replies, strict=True)
                ]
    return Classified(predictions=tuple(predictions))
