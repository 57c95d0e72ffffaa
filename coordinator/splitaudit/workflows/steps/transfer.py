"""Checkpoint files into scratch states, and versions out into files. Only then is torch loaded."""

import io
from collections.abc import Sequence
from pathlib import Path

from splitaudit.cluster.present import Cluster
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.evidence.version import Version
from splitaudit_common.files import printable_name, write_atomically


def upload(
    cluster: Cluster, path: Path, key: str | None, outputs: Sequence[str], erased: Sequence[int]
) -> Version:
    from splitaudit.checkpoints.matching import Reading, load_checkpoint

    nodes = (cluster.edges[0], SERVER)
    reading = Reading(key, cluster.descriptions[SERVER].head, tuple(outputs), tuple(erased))
    halves = load_checkpoint(path, [cluster.descriptions[node].layout for node in nodes], reading)
    edge, server = (
        cluster.states.upload(*each, printable_name(path)) for each in zip(nodes, halves, strict=True)
    )
    return Version.of(Pair(edge=edge, server=server))


def download(cluster: Cluster, version: Version, path: Path) -> None:
    """One file with the user's own keys, which the unsplit model loads strictly."""
    import torch

    from splitaudit_common.states.store import serialise

    halves = [cluster.states.download(node, version.state_of(node)) for node in (cluster.edges[0], SERVER)]
    tensors = {name: tensor.contiguous() for half in halves for name, tensor in half.items()}
    if path.suffix.lower() == ".safetensors":
        write_atomically(path, serialise(tensors, {"format": "pt"}))
    else:
        torch.save(tensors, content := io.BytesIO())
        write_atomically(path, content.getvalue())
