"""The part of an erasure that cannot be undone, and what must be known to work before it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splitaudit.cluster.session import Cluster
from splitaudit.reports.receipt_files import FILES
from splitaudit.reports.writing import check_out, check_size
from splitaudit.requests.confirmation import ErasureProgress, is_clean
from splitaudit.requests.exclusions import exclude, why_undeletable
from splitaudit.requests.folder import Request, RequestFolder
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.evidence.version import Registry, Version

PAGE_BYTES = 64 << 10  # more than the other files of a receipt take


def _places(cluster: Cluster, name: str, out: Path | None) -> list[Path]:
    return [RequestFolder(cluster.fleet, name).path, *([out / name] if out else [])]


def check_ready(cluster: Cluster, requests: Sequence[Request], out: Path | None) -> None:
    """Is called before the retrain, so that none is wasted."""
    for request in requests:
        for place in _places(cluster, request.name, out):
            check_out(place)
            if taken := [place / name for name in FILES if (place / name).is_dir()]:
                raise InputError(f"cannot write the receipt: {taken[0]} is a folder")


def obstacle_to_deleting(cluster: Cluster, request: Request) -> str | None:
    return why_undeletable(exclude(cluster, request, cluster.edges, trial=True))


def require_deletable(cluster: Cluster, request: Request) -> None:
    if obstacle := obstacle_to_deleting(cluster, request):
        raise InputError(f"{obstacle}. Mend that, or leave --delete-originals out.")


def check_receipts_fit(cluster: Cluster, progresses: Sequence[ErasureProgress], out: Path | None) -> None:
    """By a draft, which holds all that a receipt will and more, since old versions are still there."""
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


def is_settled(cluster: Cluster, request: Request) -> bool:
    """Every edge has said which samples it names."""
    return not request.filed.unasked or set(request.filed.unasked) <= cluster.fleet.registry().revoked.keys()


def freed(registry: Registry, version: Version, names: Sequence[str]) -> dict[str, Any]:
    """Once the logs have shown it to be clean."""
    known = registry.versions[version.digest()]
    marked = known.model_copy(update={"without": tuple(dict.fromkeys((*known.without, *names)))})
    return {"versions": registry.versions | {version.digest(): marked}}


def to_retire(cluster: Cluster, progresses: Sequence[ErasureProgress]) -> tuple[tuple[str, ...], set[str]]:
    """The versions that go, and those that the logs show to be clean."""
    names, registry = {each.request.name for each in progresses}, cluster.fleet.registry()
    kept = {name: each for name, each in registry.versions.items() if not each.retired}
    clean = {name for name, each in kept.items() if is_clean(each.version, progresses)}
    if cluster.away:  # whose logs may yet show it, and without which the request cannot close
        clean |= {name for name, each in kept.items() if names <= set(each.without)}
    return tuple(name for name in kept if name not in clean), clean


def retire_and_purge(
    cluster: Cluster, progresses: Sequence[ErasureProgress], deleting: Sequence[str]
) -> tuple[str, ...]:
    """Returns the versions that were retired."""
    names, (retired, clean) = tuple(each.request.name for each in progresses), to_retire(cluster, progresses)

    def retiring(registry: Registry) -> dict[str, Any]:
        versions = dict(registry.versions)
        for name, each in versions.items():
            others = tuple(other for other in each.without if other not in names)
            spared = {"without": tuple(dict.fromkeys((*each.without, *names)))}
            versions[name] = each.model_copy(
                update=spared if name in clean else {"without": others, "retired": each.retired or now()}
            )
        return {"versions": versions, "rolling_back_to": ""}

    cluster.fleet.change_registry(retiring)
    keep = tuple(sorted(cluster.fleet.registry().states))
    order = Wiping(lease=cluster.leases.nonce, erasures=names, keep=keep, originals=tuple(deleting))
    cluster.catch_up_replicas()
    cluster.tasks.each(
        lambda node: cluster.fleet.nodes[node].wipe(order), [*cluster.nodes, *cluster.replicas]
    )
    return retired
