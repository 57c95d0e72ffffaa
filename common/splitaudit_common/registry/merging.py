"""Settles what a restored registry and any other witness of the site know between them.

The witnesses are a coordinator's copy of the registry, the sealed notes on the nodes, and receipts. Whichever
has seen a request go furthest is believed, so no restore, in any order, can undo an erasure. Nothing here
does any I/O but to read the registry.
"""

from collections.abc import Iterable, Sequence

from pydantic import Field

from splitaudit_common.documents import Document
from splitaudit_common.evidence.casework import Casework
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import (
    ErasureRequest,
    Export,
    KeptBackup,
    Registered,
    Restored,
    SiteFacts,
)
from splitaudit_common.registry.marks import after_purge, unmarked
from splitaudit_common.registry.tables import Changes, Registry


class KnownRequest(Document):
    """A request as some witness last saw it."""

    name: str
    filed: ErasureRequest
    generation: int = 0  # The registry had this generation then.
    kept: tuple[str, ...] = ()  # These kept versions were marked free of its data.
    lineage: dict[str, Registered] = Field(default_factory=dict)  # How the version that answered it was made.

    @classmethod
    def of(cls, registry: Registry, name: str) -> "KnownRequest":
        filed, versions = registry.erasures[name], registry.versions
        return cls(
            name=name,
            filed=filed,
            generation=registry.generation,
            kept=tuple(key for key, known in registry.kept_versions.items() if name in known.without),
            lineage={key: versions[key] for key in registry.lineage(filed.version) if key in versions},
        )


class Knowledge(Document):
    """What some witnesses know of the site."""

    requests: tuple[KnownRequest, ...] = ()
    casework: dict[str, Casework] = Field(default_factory=dict)  # It has what even older copies know.
    purged: tuple[str, ...] = ()  # A node has deleted its models for these requests, with a note or without.
    receipted: dict[str, Forget] = Field(default_factory=dict)  # The data of each request that has a receipt.
    revoked: dict[str, str] = Field(default_factory=dict)
    edges: tuple[str, ...] = ()
    backups: tuple[KeptBackup, ...] = ()
    exports: tuple[Export, ...] = ()
    added_classes: tuple[str, ...] = ()
    heard: tuple[str, ...] = ()  # These nodes have now told all that they know.
    # This version is live. If a receipt shows that the site was restored, it may come back once that is safe.
    live: str = ""


def _progress(request: ErasureRequest | None) -> tuple[int, ...]:
    """Returns a value that is greater for a later copy of the same request."""
    if request is None:
        return ()
    return (
        ("open", "cancelled", "closed").index(request.state),
        request.contents or 0,
        -len(request.unasked),
        request.deletion_asked,
        request.delete_originals,
        request.revision,
    )


def free_name(registry: Registry, name: str, request: ErasureRequest) -> str:
    """Returns the name for a witness's request. It is another if the site has since reused its own."""
    is_taken = registry.erasures.get(name, request).forget != request.forget
    return f"{name[:48]}.before-restore" if is_taken else name


def news(registry: Registry, requests: Iterable[KnownRequest]) -> list[KnownRequest]:
    """Returns the latest copy of each request of which the registry knows less, oldest first.

    A request never replaces one that is for other data.
    """
    fitting = [known for known in requests if free_name(registry, known.name, known.filed) == known.name]
    latest = {known.name: known for known in sorted(fitting, key=lambda known: _progress(known.filed))}
    newer = [
        known
        for name, known in latest.items()
        if _progress(known.filed) > _progress(registry.erasures.get(name))
    ]
    return sorted(newer, key=lambda known: (known.generation, known.filed.opened))


def casework_in(registry: Registry, requests: Iterable[KnownRequest]) -> dict[str, Casework]:
    """Returns, for each request that has any, the casework of all these copies together."""
    found: dict[str, Casework] = {}
    for known in requests:
        name, casework = known.name, known.filed.casework
        if casework != Casework() and free_name(registry, name, known.filed) == name:
            found[name] = found.get(name, casework).merged(casework)
    return found


def _with_all_casework(
    registry: Registry, learnt: Sequence[KnownRequest], knowledge: Knowledge
) -> dict[str, ErasureRequest]:
    """Returns the requests that change. The copy that has gone furthest may still lack a legal hold."""
    erasures = {known.name: known.filed for known in learnt}
    for name in {*erasures, *knowledge.casework}:
        own = registry.erasures.get(name)
        if request := erasures.get(name, own):
            casework = request.casework.merged(knowledge.casework.get(name, request.casework))
            casework = casework.merged(own.casework) if own else casework
            if casework != request.casework:
                erasures[name] = request.replacing(casework=casework)
    return erasures


def _has_retired(request: ErasureRequest | None) -> bool:
    return request is not None and (
        request.state == "closed" or (request.state == "open" and request.retiring)
    )


def _site_after(site: SiteFacts, knowledge: Knowledge) -> SiteFacts:
    backups, exports = (
        {backup.id: backup for backup in site.backups},
        {file.id: file for file in site.exports},
    )
    for backup in knowledge.backups:
        backups.setdefault(backup.id, backup)
    for export in knowledge.exports:
        exports.setdefault(export.id, export)
    return site.replacing(
        revoked=site.revoked | knowledge.revoked,
        edges=tuple(dict.fromkeys((*site.edges, *knowledge.edges))),
        backups=tuple(backups.values()),
        exports=tuple(exports.values()),
        added_classes=max(site.added_classes, knowledge.added_classes, key=len),
    )


def _versions_after(
    registry: Registry, learnt: Sequence[KnownRequest], site: SiteFacts, time: str
) -> dict[str, Registered]:
    """Retires what did not outlive these requests, and takes back the marks that their witnesses lack.

    A version that the server has lost is listed as retired, so that its recipe can be repeated.
    """
    versions = registry.kept_or_marked_versions if learnt else {}
    for request in learnt:
        name, own = request.name, registry.erasures.get(request.name)
        if _has_retired(request.filed) and not (own and own.state == "closed"):
            for key, known in request.lineage.items():
                if key not in versions and key not in registry.versions:
                    versions[key] = known.replacing(claim=None, retired=time)
            versions = after_purge(versions, [name], request.kept, site, time)
        elif own and (own.state == "open" or own.contents != request.filed.contents):
            versions = {
                key: known if key in request.kept else unmarked(known, [name])
                for key, known in versions.items()
            }
    return versions


def _version_to_serve(
    registry: Registry, changed: dict[str, Registered], so_far: str, closed: Sequence[KnownRequest]
) -> str:
    """Returns `so_far` if that version is still kept, and else the one that answered the last request."""
    known = changed.get(so_far) or registry.versions.get(so_far)
    if known and not known.retired:
        return so_far
    answers = (request.filed.version for request in reversed(closed))
    return next((key for key in answers if key in changed or key in registry.versions), so_far)


def merge(registry: Registry, knowledge: Knowledge, time: str) -> Changes:
    """Returns the changes by which the registry learns all that the witnesses know."""
    learnt = news(registry, knowledge.requests)
    erasures = _with_all_casework(registry, learnt, knowledge)
    closed = [known for known in learnt if known.filed.state == "closed"]
    site = _site_after(registry.site, knowledge)
    versions = _versions_after(registry, learnt, site, time)

    def state_of(name: str, forget: Forget | None = None) -> str:
        """Returns the state of a request after the merge. One that is unknown has yet to be closed."""
        request = erasures.get(name) or registry.erasures.get(name)
        return request.state if request and forget in (None, request.forget) else "open"

    missed = {name: data for name, data in knowledge.receipted.items() if state_of(name, data) != "closed"}
    unclosed = [name for name in knowledge.purged if state_of(name) == "open"]
    restored = site.restored or (Restored(version=knowledge.live) if missed else None)
    if restored:
        restored = restored.replacing(
            heard=tuple(dict.fromkeys((*restored.heard, *knowledge.heard))),
            barred=tuple(dict.fromkeys((*restored.barred, *unclosed, *missed))),
            receipted=restored.receipted | missed,
            version=_version_to_serve(registry, versions, restored.version, closed),
            cleared=() if closed else restored.cleared,
        )
    return Changes(site.replacing(restored=restored), versions, erasures)
