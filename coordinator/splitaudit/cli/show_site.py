"""Shows a site's nodes, versions and logs on the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from splitaudit.cli.terminal import say, table, warn
from splitaudit_common.errors import listing, short

if TYPE_CHECKING:
    from splitaudit.judging.attestation import Attestation
    from splitaudit.reports.outcomes import Difference, Logs, NewVersion, RolledOut, Status, Versions
    from splitaudit_common.evidence.version import Claim, Registered


def attestation(attestation: Attestation) -> None:
    rows = [
        [
            name,
            *map(short, (served.version.digest(), served.state, served.theta, served.buffers)),
            node.signer,
        ]
        for name, node in attestation.everyone.items()
        for served in node.measurement.served
    ]
    rows += [[name, "away", "", "", "", ""] for name in attestation.away if name not in attestation.everyone]
    table(["node", "version", "state", "θ", "B", "signed by"], rows, words=6)
    for line in [*attestation.away.values(), *attestation.problems]:
        say(line, "red")
    if attestation.coherent:
        say(f"Every node serves version {short(attestation.version or '')}, unchanged.", "bold green")


def versions(listed: Versions) -> None:
    _versions(listed.versions, listed.tags, listed.live)


def _versions(known: Mapping[str, Registered], tags: Mapping[str, str], live: str | None) -> None:
    rows = []
    for name, registered in known.items():
        names = ", ".join(tag for tag, version in {"live": live, **tags}.items() if version == name)
        verdict = _verdict(registered.claim) if registered.claim else ""
        rows.append(
            [short(name), names, registered.created, registered.origin, verdict, registered.retired[:10]]
        )
    table(["version", "tags", "created", "origin", "verdict", "retired"], rows, words=6)


def _verdict(claim: Claim) -> str:
    return claim.verdict or (f"passed on {listing(list(claim.edges), 3)}" if claim.edges else "not verified")


def status(status: Status) -> None:
    if registry := status.registry:
        kept = {name: registered for name, registered in registry.versions.items() if not registered.retired}
        _versions(kept, registry.tags, status.version)
    attestation(status)
    warn(status.warnings)


def rollout(result: RolledOut) -> None:
    if not result.canaries or result.exit_code:
        attestation(result)
        if result.away and not result.problems:
            say(f"Version {short(result.target)} is live. {_refused(list(result.away))}", "bold")
        return
    rows = [[edge, f"{canary.live:.1%}", f"{canary.new:.1%}"] for edge, canary in result.canaries.items()]
    table(["canary", "test accuracy, live", "new"], rows)
    onward = f"`splitaudit rollout {short(result.target)}`"
    say(f"Only the canaries run it. Go on with {onward}, or `rollback`.", "bold")


def _refused(edges: Sequence[str]) -> str:
    return f"Missed: {', '.join(edges)}. An edge is refused until a later `rollout`, or `watch --catch-up`."


def new_version(made: NewVersion, export: Path | None = None, kept: bool = True) -> None:
    if made.test_accuracy is not None:
        loss = "" if made.loss is None else f", and the last training loss was {made.loss:.4f}"
        say(f"Test accuracy is {made.test_accuracy:.1%}{loss}.")
    if made.accuracy:
        say(made.accuracy.sentence)
        warn(() if made.held_back else made.accuracy.warnings)
    state = "is live" if made.active else "is stored, and is not live"
    if made.held_back:
        state += (
            ", since accuracy fell by more than the limit. Train again with other options, or accept the "
            f"fall with: splitaudit rollout {short(made.version)}"
        )
    if kept:
        say(f"Version {short(made.version)}{f' ({made.tag})' if made.tag else ''} {state}.", "bold")
    if made.away:
        warn([_refused(made.away) if made.active else f"Away, and took no part: {', '.join(made.away)}."])
    if export:
        say(f"Wrote version {short(made.version)} to {export}.", "bold")


def logs(result: Logs) -> None:
    from splitaudit.reports.provenance import describe

    for node, log in result.logs.items():
        rows = [
            [
                entry.index,
                entry.time,
                short(entry.state),
                short(entry.parent),
                describe(entry, result.classes),
            ]
            for entry in log
        ]
        table([node, "time", "state", "from", "what happened"], rows, words=5)
    for finding in result.findings:
        say(finding, "red")
    if not result.findings:
        say("Each log leads to the head that its node signed, and extends what was seen before.", "bold")


_CASES = {
    "nothing-changed": "Nothing changed",
    "weights-only": "Weights changed and buffers did not",
    "state-only": "Buffers changed and no weight did, which can fake a deletion",
    "mixed": "Both weights and buffers changed",
}


def difference(difference: Difference) -> None:
    layers = [(side, layer) for side, drift in difference.sides.items() for layer in drift.layers]
    rows = [
        [
            side,
            layer.layer,
            *(f"{distance:.4g}" for distance in (layer.theta, layer.mean, layer.variance)),
            layer.batches,
        ]
        for side, layer in layers
    ]
    table(["side", "layer", "Δθ", "Δμ", "Δv", "batches"], rows, words=2)
    warn(f"{name} changed, and is no running statistic." for _, layer in layers for name in layer.other)
    drifts = ", ".join(f"{drift.buffers:.4g} on the {side}" for side, drift in difference.sides.items())
    case = f"{_CASES[difference.case]} (Table I: {difference.case})"
    say(f"{case}: Δθ is {difference.delta_theta:.4g}; ΔB is {drifts}.", "bold")
