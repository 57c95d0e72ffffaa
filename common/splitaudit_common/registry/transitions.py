"""Every change that can be made to the registry, and the rules that each one keeps.

A coordinator sends a transition to the server by name. The server works out its changes and stores them in
one transaction, so two coordinators cannot overwrite each other. `changes` itself only reads the registry.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from pydantic import Field, JsonValue

from splitaudit_common.documents import Digest, Document, checked, now
from splitaudit_common.errors import InputError, NodeError, listing, short
from splitaudit_common.evidence.casework import Approval, Casework
from splitaudit_common.evidence.version import (
    Claim,
    ErasureRequest,
    Export,
    KeptBackup,
    Recipe,
    Registered,
    Restored,
    Retraining,
    SiteFacts,
    Version,
)
from splitaudit_common.names import find_name
from splitaudit_common.registry.marks import after_purge, marked, retired, unmarked
from splitaudit_common.registry.merging import Knowledge, merge
from splitaudit_common.registry.tables import Changes, Registry


class Transition(Document, ABC):
    """One named change to the registry."""

    time: str = Field(default_factory=now)

    @abstractmethod
    def changes(self, registry: Registry) -> Changes:
        """Returns what is to be stored, or raises if the registry does not allow this transition."""

    def apply_to(self, registry: Registry) -> None:
        with registry.database.transaction():
            changes = self.changes(registry)
            erasures = {name: _revised(registry, name, request) for name, request in changes.erasures.items()}
            registry.write(replace(changes, erasures=erasures))

    def named(self) -> "NamedTransition":
        return NamedTransition(name=type(self).__name__, arguments=self.model_dump(mode="json"))


class NamedTransition(Document):
    """A transition as it travels to the server."""

    name: str
    arguments: dict[str, JsonValue]

    def transition(self) -> Transition:
        for kind in Transition.__subclasses__():
            if kind.__name__ == self.name:
                return checked(kind, **self.arguments)
        raise InputError(f"the registry has no transition {self.name!r:.80}")


def _revised(registry: Registry, name: str, request: ErasureRequest) -> ErasureRequest:
    stored = registry.erasures.get(name, request)
    return (
        request
        if request == stored
        else request.replacing(revision=max(request.revision, stored.revision + 1))
    )


def _joined(*lists: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in lists for name in names))


def _registered(registry: Registry, version: str) -> Registered:
    if version not in registry.versions:
        raise InputError(f"version {short(version)} is not registered")
    return registry.versions[version]


def _unpaused(registry: Registry, name: str) -> ErasureRequest:
    """Returns an open request, unless somebody has stopped it since the run began."""
    request = registry.open_request(name)
    if request.casework.is_paused:
        raise NodeError(f"{name} has just been put on hold, or now awaits approval; run the command again")
    return request


# Versions


class Register(Transition):
    """Lists a version, or brings a retired one back. A new claim awaits its verdict."""

    version: Version
    origin: str
    tag: str | None = None
    claim: Claim | None = None
    without: tuple[str, ...] = ()
    recipe: Recipe | None = None

    def changes(self, registry: Registry) -> Changes:
        name, claim, recipe = self.version.digest(), self.claim, self.recipe
        new = Registered(version=self.version, created=self.time, origin=self.origin)
        known = registry.versions.get(name, new)
        known = known.replacing(retired="", without=_joined(known.without, self.without))
        # A step that changed nothing, or led back to an ancestor, would make the lineage a circle.
        if recipe and not (recipe.parent and name in registry.lineage(recipe.parent)):
            known = known.replacing(recipe=recipe)
        old = known.claim
        if claim and not (old and (claim.before, claim.forget) == (old.before, old.forget)):
            known = known.replacing(claim=claim.replacing(verdict=None, edges={}, rules=1))
        site = registry.site.replacing(tags=registry.site.tags | {self.tag: name}) if self.tag else None
        return Changes(site, {name: known})


class Tag(Transition):
    tag: str
    version: Digest

    def changes(self, registry: Registry) -> Changes:
        _registered(registry, self.version)
        return Changes(registry.site.replacing(tags=registry.site.tags | {self.tag: self.version}))


class NoteRetraining(Transition):
    """Notes that an erasure made this version, and how that departed from an exact retrain."""

    version: Digest
    departures: Retraining

    def changes(self, registry: Registry) -> Changes:
        departures, names = self.departures, tuple(registry.open_erasures)
        # A request that still waits for an edge must tell of every retrain that it has seen.
        for known in map(registry.versions.get, registry.lineage(departures.before)):
            if known and known.retraining and set(known.retrained_for) & set(names):
                departures = departures.after(known.retraining)
        noted = _registered(registry, self.version).replacing(retraining=departures, retrained_for=names)
        return Changes(versions={self.version: noted})


class NoteVerdict(Transition):
    """Gives a version's claim new verdicts, and marks the version for the requests that it has passed."""

    version: Digest
    expected: Claim | None
    claim: Claim | None
    passed: tuple[str, ...]

    def changes(self, registry: Registry) -> Changes:
        known = _registered(registry, self.version)
        if known.claim != self.expected:  # Otherwise a pass could overwrite a finding.
            raise NodeError("another coordinator has just judged that version; run the command again")
        return Changes(versions={self.version: marked(known.replacing(claim=self.claim), self.passed)})


class Unmark(Transition):
    """Notes that these versions may know a request's data after all."""

    request: str
    versions: tuple[Digest, ...]

    def changes(self, registry: Registry) -> Changes:
        request = registry.named_request(self.request)
        marked_so_far = registry.versions_free_of(self.request).intersection(self.versions)
        if marked_so_far:  # The new revision makes a restored server learn of this.
            request = request.replacing(revision=request.revision + 1)
        if marked_so_far and request.state == "open":
            request = _starting_over(request)
        if request.state == "closed" and any(not registry.versions[key].retired for key in marked_so_far):
            request = request.replacing(remains=sorted({*(request.remains or ()), "kept models"}))
        return Changes(None, _unmarking(registry, self.request, marked_so_far), {self.request: request})


def _starting_over(request: ErasureRequest) -> ErasureRequest:
    """Returns an open request without the answer that it had, which may know its data after all."""
    return request.replacing(accepted="", version="", retiring=False)


def _unmarking(registry: Registry, request: str, versions: Iterable[str]) -> dict[str, Registered]:
    return {key: unmarked(_registered(registry, key), [request]) for key in versions}


class Retire(Transition):
    """Retires versions. The open requests in `answered` can verify nothing more, and rest on `live`."""

    versions: tuple[Digest, ...]
    answered: tuple[str, ...]
    live: Digest

    def changes(self, registry: Registry) -> Changes:
        site = registry.site
        return Changes(
            site.replacing(rolling_back_to="") if site.rolling_back_to in self.versions else None,
            {key: retired(_registered(registry, key), site, self.time) for key in self.versions},
            {name: registry.open_request(name).replacing(version=self.live) for name in self.answered},
        )


class NoteRollback(Transition):
    """Notes the target of a rollback that is under way. An empty `target` says that none is."""

    target: str

    def changes(self, registry: Registry) -> Changes:
        return Changes(registry.site.replacing(rolling_back_to=self.target))


# Erasure requests, in the order of their stages


class Open(Transition):
    """Files a new request, and cancels the one that it corrects if that is still open."""

    name: str
    request: ErasureRequest

    def changes(self, registry: Registry) -> Changes:
        # Capitals make no difference, since the receipts' folders would be one on some file systems.
        if taken := registry.request_in_any_case(self.name):
            raise InputError(f"there is already an erasure request called {taken}")
        mistaken = self.request.casework.corrects
        cancelled = (
            Cancel(name=mistaken).changes(registry).erasures if mistaken in registry.open_erasures else {}
        )
        return Changes(erasures={**cancelled, self.name: self.request})


class NoteCasework(Transition):
    """Replaces a request's casework, unless what that was decided on has changed meanwhile."""

    name: str
    seen: ErasureRequest
    casework: Casework

    def changes(self, registry: Registry) -> Changes:
        request = registry.named_request(self.name)
        decisive = ("casework", "state", "deletion_asked", "delete_originals")
        if any(getattr(request, field) != getattr(self.seen, field) for field in decisive):
            raise InputError(f"{self.name} has just changed. Look at it again first.")
        return Changes(erasures={self.name: request.replacing(casework=self.casework)})


class NoteSamples(Transition):
    """Notes what the edges have found of a request's samples, and which edges are about to be told of it."""

    name: str
    contents: int | None
    records: int
    unasked: tuple[str, ...]
    edges: tuple[str, ...]
    grown: bool  # The request has turned out to cover more training samples than was known.

    def changes(self, registry: Registry) -> Changes:
        known = registry.open_request(self.name)
        request = known.replacing(contents=self.contents, records=self.records, unasked=self.unasked)
        if not known.version:
            request = request.replacing(edges=_joined(known.edges, self.edges))
        if not self.grown:
            return Changes(erasures={self.name: request})
        # Whatever was made for the request so far may have been trained on the copies that have turned up.
        versions = _unmarking(registry, self.name, registry.versions_free_of(self.name))
        return Changes(None, versions, {self.name: _starting_over(request)})


class NoteTold(Transition):
    """Notes that these edges have had a request on their exclusion lists."""

    name: str
    edges: tuple[str, ...]

    def changes(self, registry: Registry) -> Changes:
        request = registry.open_request(self.name)
        return Changes(erasures={self.name: request.replacing(told=_joined(request.told, self.edges))})


def _after_growth(registry: Registry, name: str, request: ErasureRequest) -> Changes:
    """Distrusts the copies of which no roster can tell whether they read a closed request's new samples.

    Those are the int8 exports, and the retired versions that live on in some backup or export.
    """
    site, marked_versions = registry.site, registry.versions_free_of(name)
    retired_ones = {key for key in marked_versions if registry.versions[key].retired}
    remains = set(request.remains or ())
    if site.calibrated_exports or any(export.version in retired_ones for export in site.exports):
        remains.add("exports")
    if any(retired_ones.intersection(backup.versions) for backup in site.backups):
        remains.add("backups")
    request = request.replacing(earlier_calibrations=site.calibrated_exports)
    if remains != set(request.remains or ()):
        request = request.replacing(remains=sorted(remains))
    return Changes(None, _unmarking(registry, name, retired_ones), {name: request})


class NoteRelocation(Transition):
    """Notes how many samples a request names, once more is known of where its records are."""

    name: str
    contents: int
    grown: bool  # Some samples have only now turned out to be the request's.

    def changes(self, registry: Registry) -> Changes:
        request = registry.named_request(self.name).replacing(contents=self.contents)
        if self.grown and request.state == "closed":
            return _after_growth(registry, self.name, request)
        return Changes(erasures={self.name: request})


class NoteGains(Transition):
    """Notes how many samples an erased class has gained on each of some edges, since its request closed."""

    name: str
    gains: dict[str, int]

    def changes(self, registry: Registry) -> Changes:
        request = registry.named_request(self.name)
        return _after_growth(registry, self.name, request.replacing(gains=request.gains | self.gains))


class AskForDeletion(Transition):
    """Notes that the originals of these requests are to be deleted, even by a later run."""

    names: tuple[str, ...]
    approvals: tuple[Approval, ...]  # The deletion must wait for these.

    def changes(self, registry: Registry) -> Changes:
        asked = {}
        for name in self.names:
            if not (request := registry.named_request(name)).deletion_asked:
                casework = request.casework.awaiting(*self.approvals)
                asked[name] = request.replacing(deletion_asked=True, casework=casework)
        return Changes(erasures=asked)


class Accept(Transition):
    """Rests a request on a logged retrain, in place of an inconclusive verdict."""

    name: str
    version: Digest

    def changes(self, registry: Registry) -> Changes:
        return Changes(
            erasures={self.name: registry.open_request(self.name).replacing(accepted=self.version)}
        )


class Commit(Transition):
    """Notes that the logs show `version` to be free of the requests' data, and whose originals are to go."""

    names: tuple[str, ...]
    version: Digest
    deleting: tuple[str, ...]

    def changes(self, registry: Registry) -> Changes:
        erasures = {  # This drops any version that the step-by-step commands had fixed as the answer.
            name: _unpaused(registry, name).replacing(version="", delete_originals=name in self.deleting)
            for name in self.names
        }
        return Changes(
            None, {self.version: marked(_registered(registry, self.version), self.names)}, erasures
        )


class RetireAllBut(Transition):
    """Retires every version but the `spared`, which are free of the requests' data."""

    names: tuple[str, ...]
    spared: frozenset[Digest]

    def changes(self, registry: Registry) -> Changes:
        site = registry.site.replacing(rolling_back_to="")  # A rollback has nowhere left to go.
        versions = after_purge(registry.kept_or_marked_versions, self.names, self.spared, site, self.time)
        erasures = {name: registry.open_request(name).replacing(retiring=True) for name in self.names}
        return Changes(site, versions, erasures)


class ReceiptSummary(Document):
    """What the registry notes of a receipt, so that a list of requests need not check every receipt."""

    remains: tuple[str, ...]
    tested: bool
    records: int


def _site_after_ending(registry: Registry, names: Iterable[str]) -> SiteFacts | None:
    """Forgets the heads of the nodes' logs with the last open request, since only open ones need them."""
    return None if registry.open_erasures.keys() - set(names) else registry.site.replacing(heads={})


class Close(Transition):
    """Closes the requests that have these receipts, which rest on `version`."""

    receipts: dict[str, ReceiptSummary]
    opened: dict[str, str]  # This is the time of opening that each receipt gives.
    casework: dict[str, Casework]  # Each receipt gives the dates of this.
    version: Digest
    unmark_others: bool  # This is set if the evidence is about `version` alone.

    def changes(self, registry: Registry) -> Changes:
        answer, erasures, versions = _registered(registry, self.version), {}, {}
        for name, receipt in self.receipts.items():
            request = _unpaused(registry, name)
            if request.casework != self.casework[name]:
                raise NodeError(
                    f"the dates or the reference of {name} have just changed; run the command again"
                )
            if answer.retired or name not in answer.without:
                raise NodeError(
                    f"version {short(self.version)} no longer answers {name}; run the command again"
                )
            erasures[name] = request.replacing(
                state="closed",
                closed=self.time,
                version=self.version,
                opened=self.opened[name],
                earlier_calibrations=registry.site.calibrated_exports,
                **dict(receipt),
            )
        for key, known in registry.kept_or_marked_versions.items() if self.unmark_others else ():
            versions[key] = known if key == self.version else unmarked(known, self.receipts)
        return Changes(_site_after_ending(registry, erasures), versions, erasures)


class NoteReceipt(Transition):
    """Notes what the newest receipt of a closed request says."""

    name: str
    receipt: ReceiptSummary

    def changes(self, registry: Registry) -> Changes:
        request = registry.named_request(self.name)
        completed = self.time if request.remains and not self.receipt.remains else request.completed
        return Changes(erasures={self.name: request.replacing(completed=completed, **dict(self.receipt))})


class Lift(Transition):
    """Lets the site use the records that come from a closed request's subject from now on."""

    name: str

    def changes(self, registry: Registry) -> Changes:
        request = registry.named_request(self.name)
        if (request.state, request.by) != ("closed", "subject"):
            raise InputError(f"{self.name} is no closed request for a subject, and so has no bar to lift")
        return Changes(erasures={self.name: request.replacing(lifted=request.lifted or self.time)})


class Cancel(Transition):
    """Ends an open request, so that its data may be trained on again.

    A request that was only queued is given as `unfiled`. It is listed too, so that no restore revives it.
    """

    name: str
    unfiled: ErasureRequest | None = None

    def changes(self, registry: Registry) -> Changes:
        if self.unfiled and self.name in registry.erasures:
            return Changes()
        request = self.unfiled or registry.open_request(self.name)
        if request.delete_originals:
            raise InputError(f"{self.name} has begun to delete its originals, so a run must finish it")
        if request.casework.legal_hold:
            raise InputError(f"{self.name} is on legal hold, which must be released first")
        cancelled = {self.name: request.replacing(state="cancelled")}
        return Changes(_site_after_ending(registry, cancelled), erasures=cancelled)


# Nodes and classes


class Enlist(Transition):
    """Lists edges, so that no coordinator's receipt can leave one out."""

    edges: tuple[str, ...]

    def changes(self, registry: Registry) -> Changes:
        edges = _joined(registry.site.edges, self.edges)
        return Changes(registry.site.replacing(edges=edges) if len(edges) > 1 else None)


class Revoke(Transition):
    node: str
    destroyed: bool  # Its disk is wiped, by the operator's word.

    def changes(self, registry: Registry) -> Changes:
        site = registry.site
        destroyed = sorted({*site.destroyed, self.node}) if self.destroyed else site.destroyed
        return Changes(site.replacing(revoked={self.node: self.time} | site.revoked, destroyed=destroyed))


class NoteHeads(Transition):
    """Notes where the nodes' logs end, while some request may rest on an earlier confirmation."""

    heads: dict[str, str]

    def changes(self, registry: Registry) -> Changes:
        site = registry.site
        return Changes(site.replacing(heads=site.heads | self.heads) if registry.open_erasures else None)


class AddClasses(Transition):
    """Gives a label to each of these classes that has none yet."""

    names: tuple[str, ...]

    def changes(self, registry: Registry) -> Changes:
        added = registry.site.added_classes
        for name in self.names:
            if find_name(name, added) is None:
                added += (name,)
        return Changes(registry.site.replacing(added_classes=added))


# Backups, exports and restores


class ListBackup(Transition):
    """Lists a backup that is about to be taken, of every version that is kept."""

    id: Digest
    file: str

    def changes(self, registry: Registry) -> Changes:
        new = KeptBackup(id=self.id, time=self.time, file=self.file, versions=tuple(registry.kept_versions))
        others = (backup for backup in registry.site.backups if backup.id != self.id)
        return Changes(registry.site.replacing(backups=(*others, new)))


class ListExport(Transition):
    """Lists a file that is about to be written, unless an erasure has overtaken the export."""

    export: Export

    def changes(self, registry: Registry) -> Changes:
        if (known := registry.versions.get(self.export.version)) and known.retired:
            raise InputError(f"version {short(self.export.version)} has been retired, so no file was written")
        return Changes(registry.site.replacing(exports=(*registry.site.exports, self.export)))


class StrikeOff(Transition):
    """Takes the backups and exports with these ids off the lists, since every copy of them is gone."""

    ids: tuple[Digest, ...]

    def changes(self, registry: Registry) -> Changes:
        site = registry.site
        backups = [backup for backup in site.backups if backup.id not in self.ids]
        exports = [export for export in site.exports if export.id not in self.ids]
        return Changes(site.replacing(backups=backups, exports=exports))


class Merge(Transition):
    """Teaches a restored registry what other witnesses know."""

    knowledge: Knowledge

    def changes(self, registry: Registry) -> Changes:
        return merge(registry, self.knowledge, self.time)


class Waive(Transition):
    """Lets a restored site stop waiting for these requests and, with `skip_away`, for absent edges."""

    names: tuple[str, ...]
    skip_away: bool

    def changes(self, registry: Registry) -> Changes:
        if unknown := [name for name in self.names if name not in registry.barred]:
            raise InputError(
                f"{unknown[0]!r:.80} holds nothing up. These do: {listing(registry.barred) or 'none'}."
            )
        if (restored := registry.site.restored) is None:
            return Changes()
        waived, skip_away = (*restored.waived, *self.names), restored.skip_away or self.skip_away
        return Changes(
            registry.site.replacing(restored=restored.replacing(waived=waived, skip_away=skip_away))
        )


class NoteRecovery(Transition):
    """Notes how far a restored site has come, unless it has learnt more since. None says that it is whole."""

    expected: Restored
    restored: Restored | None

    def changes(self, registry: Registry) -> Changes:
        site = registry.site
        return Changes(site.replacing(restored=self.restored) if site.restored == self.expected else None)
