"""What may stop a rollout. Each gate has a flag, and a flag that was needed goes into the nodes' logs."""

from collections.abc import Sequence

from splitaudit.judging.verdicts import PASS, rejects
from splitaudit_common.documents import short
from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Registry


def _doubt(registry: Registry, name: str, live: str | None, edges: Sequence[str]) -> str:
    claim = registry.versions[name].claim
    if not claim or claim.verdict == PASS or registry.is_settled(name):
        return ""
    if claim.verdict == "inconclusive" and name in (each.accepted for each in registry.erasures.values()):
        return ""
    if claim.verdict or not claim.edges:
        return f"its claim of a deletion is {claim.verdict or 'not verified'}"
    # An edge that comes back can verify only once it runs the live version.
    lacking = [edge for edge in edges if edge not in claim.edges and name != live]
    return f"its claim of a deletion is not verified on {listing(lacking)}" if lacking else ""


def _undone(registry: Registry, name: str, live: str | None) -> list[str]:
    """The erasures that hold now, and that this version is not known to honour."""
    if live is None or live == name:
        return []
    now, target = registry.versions[live], registry.versions[name]
    requests = {key: each for key, each in registry.erasures.items() if each.state != "cancelled"}
    undone = [
        f"erasure request {key}"
        for key, each in requests.items()
        if (each.state == "closed" or key in now.without) and key not in target.without
    ]
    kept = [claim.forget for claim in registry.claims_of(target.claim)]

    def is_kept(forget: Forget) -> bool:
        classes = {number for each in kept for number in each.classes}
        return set(forget.classes) <= classes if forget.classes else forget in kept

    for claim in registry.claims_of(now.claim):
        rejected = rejects(claim.verdict)
        if not (
            rejected or is_kept(claim.forget) or any(e.forget == claim.forget for e in requests.values())
        ):
            undone.append(f"the deletion that followed version {short(claim.before)}")
    return undone


def pass_gates(
    registry: Registry,
    name: str,
    live: str | None,
    edges: Sequence[str],
    unverified: bool,
    past_erasure: bool,
) -> str:
    """The note for the logs."""
    if (found := registry.open_erasure) and found[1].version not in ("", name):
        raise InputError(
            f"erasure request {found[0]} now rests on version {short(found[1].version)}. Close it first."
        )
    doubt, undone = _doubt(registry, name, live, edges), _undone(registry, name, live)
    back = f"it goes back past {listing(undone)}" if undone else ""
    flags = (" --unverified" if doubt else "") + (" --past-erasure" if back else "")
    note = ", and ".join(filter(None, (doubt, back)))
    if (doubt and not unverified) or (back and not past_erasure):
        advice = "Verify it, or override" if doubt else "It may know what was erased. Override"
        raise IntegrityError(
            f"version {short(name)} was not activated: {note}. "
            f"{advice} with: splitaudit rollout {short(name)}{flags}"
        )
    return note
