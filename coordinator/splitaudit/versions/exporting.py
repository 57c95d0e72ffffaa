"""Writes a version to a file: a checkpoint that the unsplit model loads strictly, or an ONNX file."""

import hashlib
import io
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from splitaudit.cluster.session import Cluster
from splitaudit.reports.outcomes import Exported
from splitaudit.requests.notes import leave_notes
from splitaudit_common.config import SERVER
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.version import Export, Version
from splitaudit_common.files import check_out, printable_name, write_atomically
from splitaudit_common.registry import transitions
from splitaudit_common.user_code import is_onnx

if TYPE_CHECKING:
    from torch import Tensor


def check_file(path: Path, int8: bool = False) -> None:
    """Refuses what could not be written, before an export that does not exist is listed."""
    if int8 and not is_onnx(path):
        raise InputError(f"--int8 is for an ONNX file, whose name ends in .onnx; got {path.name}")
    if path.is_dir():
        raise InputError(f"an export is a file, and {path} is a folder")
    check_out(path.parent)


def _checkpoint(path: Path, tensors: Mapping[str, "Tensor"]) -> bytes:
    import torch

    from splitaudit_common.states.store import serialise

    if path.suffix.lower() == ".safetensors":
        return serialise(tensors, {"format": "pt"})
    torch.save(tensors, content := io.BytesIO())
    return content.getvalue()


def _closed(cluster: Cluster) -> dict[str, int | None]:
    summaries = cluster.fleet.registry().summaries
    return {name: summary.contents for name, summary in summaries.items() if summary.state == "closed"}


def export_version(cluster: Cluster, version: Version, path: Path, int8: bool = False) -> Exported:
    """The registry and the nodes' logs note the export first, so that they know of every file that exists."""
    check_file(path, int8)
    name, nodes, comparison = printable_name(path), (cluster.edges[0], SERVER), None
    export = Export(id=secrets.token_hex(32), time=now(), file=name, version=version.digest())
    closed = _closed(cluster)
    halves = [cluster.states.download(node, version.state_of(node), export=name) for node in nodes]
    if is_onnx(path):
        from splitaudit.versions.onnx_export import onnx_file

        content, export, comparison = onnx_file(cluster, version, halves, export, int8)
    else:
        content = _checkpoint(
            path, {key: tensor.contiguous() for half in halves for key, tensor in half.items()}
        )
        export = export.replacing(content=hashlib.sha256(content).hexdigest())
    with cluster.leases.alone():  # No receipt is being signed, which could miss the file.
        if int8 and _closed(cluster) != closed:
            raise NodeError("data was erased while the ranges were being fitted; run the command again")
        cluster.fleet.change(transitions.ListExport(export=export))
    leave_notes(cluster.fleet, (*cluster.edges, *cluster.replicas))
    write_atomically(path, content)
    return Exported(version=export.version, name=str(path), calibrated=export.calibrated, int8=comparison)
