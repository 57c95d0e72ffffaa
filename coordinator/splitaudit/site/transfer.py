"""Checkpoint files into scratch states, and versions out into files."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch

from splitaudit.checkpoints.matching import Reading, load_checkpoint
from splitaudit.site.workbench import Workbench
from splitaudit_common.config import SERVER
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.files import printable_name, write_atomically
from splitaudit_common.rpc.tensors import by_name, pack, unpack
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.states.state import content_digest
from splitaudit_common.states.store import serialise
from splitaudit_common.states.version import Version


def upload(
    bench: Workbench, path: Path, key: str | None, outputs: Sequence[str] = (), erased: Sequence[int] = ()
) -> Version:
    nodes = (bench.edges[0], SERVER)
    layouts = [bench.descriptions[node].layout for node in nodes]
    reading = Reading(key, bench.descriptions[SERVER].head, tuple(outputs), tuple(erased))
    states = []
    for node, tensors in zip(nodes, load_checkpoint(path, layouts, reading), strict=True):
        head = Packet.Upload(lease=bench.nonce, digest=content_digest(tensors), source=printable_name(path))
        states.append(bench.put(node, pack(Packet(upload=head), tensors)))
    return Version.of(Pair(edge=states[0], server=states[1]))


def download(bench: Workbench, version: Version, edge: str, path: Path) -> None:
    """One file with the user's own keys, which the unsplit model loads strictly."""
    tensors: dict[str, torch.Tensor] = {}
    for node in (edge, SERVER):
        [(head, received)] = unpack(bench.get(node, version.state_of(node)))
        half = by_name(head, received)
        if content_digest(half) != head.upload.digest:
            raise IntegrityError(f"the state that {node} sent does not match its digest")
        tensors |= {name: tensor.contiguous() for name, tensor in half.items()}
    if path.suffix.lower() == ".safetensors":
        write_atomically(path, serialise(tensors, {"format": "pt"}))
    else:
        torch.save(tensors, content := io.BytesIO())
        write_atomically(path, content.getvalue())
