"""Reads from the nodes' logs how one state came from another."""

from collections.abc import Mapping, Sequence

from splitaudit_common.config import SERVER, Side
from splitaudit_common.documents import Document, added
from splitaudit_common.evidence.questions import Epoch, Forget, Initialise, Recalibration
from splitaudit_common.states.provenance import Entry

Logs = Mapping[str, Sequence[Entry]]


class History(Document):
    """Lists the logged steps that led to one half of the after-state."""

    side: Side
    steps: tuple[Entry, ...]  # The oldest comes first.
    explained: bool  # Logged work leads from the before-state, or from a seed, to this state.
    retrained_without: bool  # It was trained from a seed, and never on the erased data.
    declared: tuple[str, ...] = added(())  # Only the operator vouches for these tensors of the start.


def never_read(entry: Entry, forget: Forget) -> bool:
    """Returns whether this step is of a kind that cannot have read the erased data."""
    question = entry.fact.question if entry.fact else None
    if isinstance(question, Epoch):
        return question.forget == forget and question.method == "retrain"
    if isinstance(question, Recalibration):
        return question.calibration.forget == forget and question.calibration.part == "retain"
    return isinstance(question, Initialise)


def _clean_starts(entries: Sequence[Entry], state: str, forget: Forget) -> list[Initialise]:
    """Returns the seeds from which some logged route reaches `state` without reading the data.

    Every route is followed, since two different runs can arrive at the same state.
    """
    clean = [entry for entry in entries if entry.event == "derive" and never_read(entry, forget)]
    ancestors = {state}
    while parents := {entry.parent for entry in clean if entry.state in ancestors} - ancestors:
        ancestors |= parents
    questions = (entry.fact.question for entry in clean if entry.fact and entry.state in ancestors)
    return [question for question in questions if isinstance(question, Initialise)]


def history(logs: Logs, side: Side, before: str | None, after: str, forget: Forget) -> History:
    """Traces one half back. Edges hand a state on when they train in turn, so their logs are read as one."""
    made: dict[str, Entry] = {}
    entries = [entry for node, log in logs.items() if (node == SERVER) == (side == "server") for entry in log]
    for entry in entries:
        known = made.get(entry.state)
        makes = entry.event in ("derive", "snapshot", "import") and entry.parent != entry.state
        if makes and (known is None or (known.event == "import" and entry.event == "derive")):
            made[entry.state] = entry
    steps: list[Entry] = []
    state = after
    while state != before and state in made:
        steps.insert(0, made.pop(state))
        state = steps[0].parent
    from_a_seed = bool(steps and steps[0].fact and isinstance(steps[0].fact.question, Initialise))
    starts = _clean_starts(entries, after, forget)
    return History(
        side=side,
        steps=tuple(steps),
        explained=(state == before or from_a_seed) and all(step.event == "derive" for step in steps),
        retrained_without=bool(starts),
        declared=tuple(dict.fromkeys(name for start in starts for name in start.declared)),
    )
