"""Works out from the nodes' attestations whether they all serve one whole version."""

from typing import Literal

from pydantic import Field

from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, added, computed
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Measurement, Served
from splitaudit_common.evidence.version import Version

_CATCH_UP = "Give it the live version with: splitaudit rollout"
_REBUILD = "Roll a version out, or train the last one again without what was erased: splitaudit erasure run"


class Attested(Document):
    """Holds one node's measurement of itself, and says what kind of key signed it."""

    signer: Literal["software", "tpm"]
    measurement: Measurement


def _drift_problem(node: str, served: Served, expected: str) -> str:
    assert served.drift is not None
    version, layers = short(served.version.digest()), served.drift.layers
    changed = [layer for layer in layers if layer.theta or layer.mean or layer.variance or layer.other]
    text = f"{node} serves state {short(served.state)} but version {version} expects "
    text += f"{short(expected)}; its weights "
    text += "match" if served.drift.same_theta else "differ"
    if changed:
        text += f". Changed: {listing([layer.layer for layer in changed])}"
    if trained := next((layer for layer in layers if layer.batches > 0), None):
        text += f". {trained.layer} has seen {trained.batches} more batches, so it ran in training mode"
    return f"{text}. Restore it with: splitaudit rollout {version}"


class Attestation(Document):
    """Holds what every node attested, and lists the ways in which the nodes do not fit together."""

    nodes: dict[str, Attested]  # These are the primary server and the edges.
    replicas: dict[str, Attested] = added({})
    away: dict[str, str] = Field(default_factory=dict)  # This says why each could not be asked.
    findings: tuple[str, ...] = ()  # These are about signatures and logs.

    @property
    def everyone(self) -> dict[str, Attested]:
        return self.nodes | self.replicas

    @property
    def served(self) -> list[tuple[str, Served]]:
        return [(name, served) for name, node in self.everyone.items() for served in node.measurement.served]

    def drifted(self) -> set[str]:
        return {name for name, served in self.served if served.drift or served.irregularities}

    def serving(self, node: str) -> list[Version]:
        return [served.version for served in (self.replicas.get(node) or self.nodes[node]).measurement.served]

    def behind(self) -> list[str]:
        """Returns the edges that the server refuses, since they run no half of a version that it serves."""
        if SERVER not in self.nodes:
            return []
        return [
            name
            for name in self.nodes
            if not any(version in self.serving(SERVER) for version in self.serving(name))
        ]

    def mismatches(self) -> list[str]:
        return [
            f"{name} runs half of version {short(version.digest())}, which the server does not serve. "
            "Bring it up to date with: splitaudit rollout"
            for name in self.behind()
            for version in self.serving(name)
        ]

    @computed
    def problems(self) -> list[str]:
        problems = [*self.findings, *self.mismatches()]
        for name, node in self.everyone.items():
            if name in self.replicas:
                if SERVER in self.nodes and self.serving(name) != self.serving(SERVER):
                    problems.append(f"{name} does not serve what the primary does. Its log says why.")
            elif not node.measurement.served:
                problems.append(f"{name} serves nothing. {_REBUILD if name == SERVER else _CATCH_UP}")
            elif len(node.measurement.served) > 1:
                target = short(node.measurement.served[-1].version.digest())
                problems.append(
                    f"{name} is in the middle of a rollout. Finish it with `splitaudit rollout {target}`, "
                    "or undo it with `splitaudit rollback`."
                )
            for served in node.measurement.served:
                problems += [f"{name}: {irregularity}" for irregularity in served.irregularities[:5]]
                expected = served.version.state_of(SERVER if name in self.replicas else name)
                if served.state != expected:
                    problems.append(
                        _drift_problem(name, served, expected)
                        if served.drift
                        else f"{name} serves another state"
                    )
        return problems

    @computed
    def coherent(self) -> bool:
        return not self.away and not self.problems

    @computed
    def version(self) -> str | None:
        """Returns the id of the live version, as the server has it."""
        served = self.nodes[SERVER].measurement.served if SERVER in self.nodes else ()
        return served[0].version.digest() if served else None

    @property
    def exit_code(self) -> int:
        return 4 if self.problems else 3 if self.away else 0
