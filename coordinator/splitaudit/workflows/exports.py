"""`export` writes a version to a file, `exports` lists such files, and `identify` says what one is."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from splitaudit.cluster.attesting import require_present
from splitaudit.cluster.session import Cluster
from splitaudit.reports.outcomes import Exported, Exports, Identified, ListedExport
from splitaudit.requests.restore_sync import hold_on
from splitaudit.versions.exporting import check_file, export_version
from splitaudit.versions.finder import Finder, Model
from splitaudit.versions.registration import LIVE, find_copy
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date, look_at, work_on
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.version import Export
from splitaudit_common.files import read_bytes
from splitaudit_common.registry import transitions
from splitaudit_common.user_code import is_onnx


def write_export(site: Coordinator, path: Path | str, model: Model, edge: str | None, int8: bool) -> Exported:
    check_file(Path(path), int8)

    def work(cluster: Cluster, find: Finder) -> Exported:
        version = find(model)
        if not edge and len(version.edges) > 1:
            raise InputError("the edges have buffers of their own in this version. Choose one with --edge.")
        return export_version(cluster, version, Path(path), int8)

    return work_on(site, work, [edge] if edge else ())


def export(
    site: Coordinator, path: Path | str, model: Model = LIVE, *, edge: str | None = None, int8: bool = False
) -> str:
    """Writes ONNX, safetensors or, for any other suffix, a plain state dict. Returns the version's id."""
    return write_export(site, path, model, edge, int8).version


def _hear_the_edges(site: Coordinator) -> str:
    """Learns what the edges now know of erased data. Returns why the registry may still lack some, if so."""
    if site.fleet.registry().summaries or site.fleet.registry().site.restored:
        try:
            bring_up_to_date(site)
        except NodeError as error:
            return str(error)
    return hold_on(site.fleet, site.fleet.registry())


def exports(site: Coordinator, destroyed: Sequence[str] = ()) -> Exports:
    """Lists the models that were written to files. `destroyed` strikes some off, by name or by id."""
    fleet = site.fleet
    _hear_the_edges(site)
    gone = [find_copy(fleet.registry().site.exports, given, "exports") for given in destroyed]
    registry = fleet.change(transitions.StrikeOff(ids=tuple(gone)))
    return Exports(
        exports=tuple(
            ListedExport(
                **dict(entry),
                erased=registry.closed_but_known_to_export(entry),
                asked=registry.open_and_known_to(entry.version, entry),
            )
            for entry in registry.site.exports
        )
    )


class _Contents(NamedTuple):
    digest: str
    usage: str = ""  # This is as in Export.
    version: str | None = None  # This is what its label says.

    def are_those_of(self, listed: Export) -> bool:
        return bool(self.digest) and self.digest == listed.content and self.usage in ("", listed.usage)


def _contents_of(path: Path) -> _Contents:
    if not is_onnx(path):
        return _Contents(hashlib.sha256(read_bytes(path)).hexdigest() if path.is_file() else "")
    from splitaudit.versions.onnx_export import digest_of_graph, digest_of_usage
    from splitaudit_common.models.onnx_files.reading import labels_of, load

    labels = labels_of(model := load(path))
    return _Contents(digest_of_graph(model), digest_of_usage(labels), labels.get("splitaudit.version"))


def _version_with_its_weights(cluster: Cluster, path: Path, key: str | None) -> str | None:
    """Works out the ids of a checkpoint's halves here, so that no node is handed a model that was erased."""
    from splitaudit.inputs.checkpoints.matching import Reading, load_checkpoint
    from splitaudit_common.states.state import adopted

    layouts = [cluster.descriptions[node].layout for node in (cluster.edges[0], SERVER)]
    halves = load_checkpoint(path, layouts, Reading(key))
    states = {adopted(layout, tensors).id for layout, tensors in zip(layouts, halves, strict=True)}
    versions = cluster.fleet.registry().versions
    return next((name for name, known in versions.items() if states <= known.version.states), None)


def identify(site: Coordinator, path: Path | str) -> Identified:
    """Says which version a file holds, whether that is retired, and which erased data it may know."""
    file = Path(path)
    contents, doubt = _contents_of(file), _hear_the_edges(site)
    live, registry = require_present(site.fleet, [SERVER]).version, site.fleet.registry()
    # If a later export has the very same bytes, then whatever was erased in between is not in them.
    listed = next(filter(contents.are_those_of, reversed(registry.site.exports)), None)
    version: str | None
    by: Literal["export", "label", "weights"]
    if listed:
        version, by = listed.version, "export"
    elif is_onnx(file):  # Anybody can write a label, so this can count against a file but never for it.
        version, by = contents.version, "label"
    else:
        version = look_at(
            site, lambda cluster, _: _version_with_its_weights(cluster, file, site.checkpoint_key)
        )
        by = "weights"
    known = registry.versions.get(version or "")
    if version is None or not (known or listed):
        return Identified(file=str(file))
    return Identified(
        file=str(file),
        version=version,
        by=by,
        live=version == live,
        tags=tuple(tag for tag, tagged in registry.site.tags.items() if tagged == version),
        retired=(known and known.retired) or None,
        erased=registry.closed_but_known_to_export(listed)
        if listed
        else registry.closed_but_known_to([version]),
        asked=registry.open_and_known_to(version, listed),
        doubt=doubt or None,
    )
