"""What an erasure will delete, and the checks that must pass before it deletes anything."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from splitaudit.cluster.session import Cluster
from splitaudit.reports.receipt_files import FILES
from splitaudit.reports.writing import check_size
from splitaudit.requests.confirmation import ErasureProgress, is_clean
from splitaudit.requests.exclusions import exclude, why_undeletable
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.request import Request
from splitaudit_common.errors import InputError
from splitaudit_common.files import check_out

PAGE_BYTES = 64 << 10  # The files beside a receipt take less than this.


def _places(cluster: Cluster, name: str, out: Path | None) -> list[Path]:
    return [RequestFolder(cluster.fleet, name).path, *([out / name] if out else [])]


def require_room_for_receipts(cluster: Cluster, requests: Sequence[Request], out: Path | None) -> None:
    """Raises if something stands where a receipt is to be written."""
    for request in requests:
        for place in _places(cluster, request.name, out):
            check_out(place)
            if taken := [place / name for name in FILES if (place / name).is_dir()]:
                raise InputError(f"cannot write the receipt: {taken[0]} is a folder")


def obstacle_to_deleting(cluster: Cluster, request: Request) -> str | None:
    held = [name for name in cluster.fleet.registry().on_legal_hold if name != request.name]
    return why_undeletable(exclude(cluster, request, cluster.edges, trial=True, on_legal_hold=held))


def require_deletable(cluster: Cluster, request: Request) -> None:
    if obstacle := obstacle_to_deleting(cluster, request):
        raise InputError(f"{obstacle}. Mend that, or leave the originals where they are.")


def require_receipts_to_fit(
    cluster: Cluster, progresses: Sequence[ErasureProgress], out: Path | None
) -> None:
    """Raises if the receipts would be too large for `check`, or for the disk.

    It measures a draft, which is larger than the receipt will be, since the old versions are still there.
    """
    if not progresses:
        return
    draft = max(progresses, key=lambda each: (len(each.visits), len(each.question.ids))).receipt(cluster)
    check_size(draft, "the receipt", "Retire versions that you no longer need.")
    folders = {place.parent for place in _places(cluster, progresses[0].request.name, out)}
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                for _ in range(len(folders) * len(progresses)):
                    file.write(draft + bytes(PAGE_BYTES))
                file.flush()
        except OSError as error:
            raise InputError(
                f"cannot write the receipts to {folder}: {error.strerror}. Nothing was deleted."
            ) from error


def every_edge_has_answered(cluster: Cluster, request: Request) -> bool:
    """Whether each edge that is not revoked has said which of its samples the request names."""
    return (
        not request.filed.unasked
        or set(request.filed.unasked) <= cluster.fleet.registry().site.revoked.keys()
    )


def clean_versions(cluster: Cluster, progresses: Sequence[ErasureProgress]) -> set[str]:
    """Returns the kept versions that outlive these requests, since they never read the data."""
    names, registry = {progress.request.name for progress in progresses}, cluster.fleet.registry()
    kept = registry.kept_versions
    clean = {key for key, known in kept.items() if is_clean(known.version, progresses)}
    # The log of an edge that is away may yet clear a version, and the request cannot close without it.
    if any(progress.awaits_an_edge(cluster) for progress in progresses):
        clean |= {key for key, known in kept.items() if names <= set(known.without)}
    return clean


def versions_to_retire(cluster: Cluster, progresses: Sequence[ErasureProgress]) -> tuple[str, ...]:
    clean = clean_versions(cluster, progresses)
    return tuple(key for key in cluster.fleet.registry().kept_versions if key not in clean)
