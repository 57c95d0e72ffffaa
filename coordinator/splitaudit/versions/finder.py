"""From a user's name for a model to a version whose states the nodes hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from splitaudit.cluster.session import Cluster
from splitaudit.inputs.checkpoints.naming import is_there
from splitaudit.versions.registration import LIVE, find_version
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.evidence.version import Claim, Version
from splitaudit_common.files import printable_name

Model = str | Path  # It is a tag, a version's id, "live", or a checkpoint's path.


class Heritage(NamedTuple):
    """What a version passes on to those that are derived from it."""

    claim: Claim | None  # The deletion that it claims.
    without: tuple[str, ...]  # The erasure requests whose data it does not know.


@dataclass(frozen=True)
class Finder:
    """Call it with a model's name to get its version."""

    cluster: Cluster
    checkpoint_key: str | None

    def _known(self, name: str, retired: bool = False) -> Version | None:
        registry = self.cluster.fleet.registry()
        version = find_version(registry, self.cluster.attestation.version or "" if name == LIVE else name)
        if version and not retired and (when := registry.versions[version.digest()].retired):
            raise InputError(f"version {name} was retired on {when[:10]}, and its states were deleted")
        return version

    def _unknown(self, name: str, kinds: str) -> InputError:
        tags = list(self.cluster.fleet.registry().site.tags)
        return InputError(
            f"there is no {kinds} {name!r}. The tags are {listing(tags)}; `status` lists the versions."
        )

    def registered(self, name: str, retired: bool = False) -> Version:
        """Returns a version of the registry. Here "live" is the one that the nodes should serve."""
        version = self._known(name, retired)
        if version is None:
            raise self._unknown(name, "version or tag")
        return version

    def _in_memory(self) -> Version:
        found = self.cluster.attestation
        if len({version.digest() for node in found.nodes for version in found.serving(node)[:1]}) > 1:
            raise IntegrityError(f"the nodes serve different versions, so none is live: {found.problems[0]}")
        named, nodes = self.registered(LIVE), self.cluster.nodes
        states = dict(zip(nodes, self.cluster.tasks.each(self.cluster.states.snapshot, nodes), strict=True))
        if all(state == named.state_of(node) for node, state in states.items()):
            return named
        return named.changing(states.pop(SERVER), states, self.cluster.fleet.edges())

    def __call__(self, model: Model, outputs: Sequence[str] = (), erased: Sequence[int] = ()) -> Version:
        """Returns the model's version. Here "live" is what is in memory, and a file is uploaded."""
        if isinstance(model, str) and (version := self._known(model)):
            if Path(model).is_file():
                raise InputError(
                    f"{model} is both a version and a file. Write ./{model} for the file, or move it."
                )
            return self._in_memory() if model == LIVE else version
        if isinstance(model, str) and not is_there(model):
            raise self._unknown(model, "file, version or tag")
        return upload(self.cluster, Path(model), self.checkpoint_key, outputs, erased)

    def heritage(self, model: Model | None) -> Heritage:
        """Returns what `model` passes on to a version that comes from it. None is an untrained model."""
        registry = self.cluster.fleet.registry()
        if model is None:
            lists = [set(self.cluster.descriptions[edge].exclusions) for edge in self.cluster.edges]
            return Heritage(None, tuple(name for name in registry.erasures if all(name in e for e in lists)))
        version = self._known(model) if isinstance(model, str) else None
        if version is None:
            return Heritage(None, ())
        known = registry.versions[version.digest()]
        claim = None if registry.is_settled(version.digest()) else known.claim
        # Weights that changed in memory may be anything, such as an old checkpoint's.
        drifts = [each.drift for _, each in self.cluster.attestation.served if each.drift]
        unknown = model == LIVE and not all(drift.same_theta for drift in drifts)
        return Heritage(claim, () if unknown else known.without)


def upload(
    cluster: Cluster, path: Path, key: str | None, outputs: Sequence[str], erased: Sequence[int]
) -> Version:
    from splitaudit.inputs.checkpoints.matching import Reading, load_checkpoint

    nodes = (cluster.edges[0], SERVER)
    reading = Reading(key, cluster.descriptions[SERVER].head, tuple(outputs), tuple(erased))
    halves = load_checkpoint(path, [cluster.descriptions[node].layout for node in nodes], reading)
    edge, server = (
        cluster.states.upload(node, tensors, printable_name(path), cluster.live_added_classes)
        for node, tensors in zip(nodes, halves, strict=True)
    )
    return Version.of(Pair(edge=edge, server=server))
