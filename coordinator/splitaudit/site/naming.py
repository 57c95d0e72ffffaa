"""From the ways in which a user names a model to a version whose states the nodes hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splitaudit.judging.coherence import Attestation
from splitaudit.site.versions import LIVE, find_version
from splitaudit.site.workbench import Workbench
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.states.version import Claim, Version

Model = str | Path  # a tag, a version's id, "live", or a checkpoint's path


@dataclass(frozen=True)
class Finder:
    bench: Workbench
    attestation: Attestation
    checkpoint_key: str | None

    def _known(self, name: str) -> Version | None:
        registry = self.bench.fleet.server.read_registry()
        return find_version(registry, self.attestation.version or "" if name == LIVE else name)

    def _unknown(self, name: str, kinds: str) -> InputError:
        tags = list(self.bench.fleet.server.read_registry().tags)
        return InputError(
            f"there is no {kinds} {name!r}. The tags are {listing(tags)}; `status` lists the versions."
        )

    def registered(self, name: str) -> Version:
        """Here "live" is the version that the nodes should serve."""
        version = self._known(name)
        if version is None:
            raise self._unknown(name, "version or tag")
        return version

    def _in_memory(self) -> Version:
        served = {
            each.version.digest()
            for node in self.attestation.nodes.values()
            for each in node.measurement.served[:1]
        }
        if len(served) > 1:
            raise IntegrityError(
                "the nodes serve different versions, so none is live. Finish the rollout first."
            )
        named, states = self.registered(LIVE), {node: self.bench.snapshot(node) for node in self.bench.nodes}
        if all(state == named.state_of(node) for node, state in states.items()):
            return named
        return Version.binding(states.pop(SERVER), states)

    def __call__(self, model: Model, outputs: Sequence[str] = (), erased: Sequence[int] = ()) -> Version:
        """Here "live" is what the nodes have in memory, and a file becomes scratch states."""
        if isinstance(model, str) and (version := self._known(model)):
            if Path(model).is_file():
                raise InputError(
                    f"{model} is both a version and a file. Write ./{model} for the file, or move it."
                )
            return self._in_memory() if model == LIVE else version
        if isinstance(model, str) and not Path(model).exists():
            raise self._unknown(model, "file, version or tag")
        from splitaudit.site.transfer import upload

        return upload(self.bench, Path(model), self.checkpoint_key, outputs, erased)

    def claim_of(self, model: Model) -> Claim | None:
        """The deletion that a version claims. What has drifted from the live version claims the same."""
        version = self._known(model) if isinstance(model, str) else None
        return self.bench.fleet.server.read_registry().versions[version.digest()].claim if version else None
