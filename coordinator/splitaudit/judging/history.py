"""What the nodes' logs say about how one state came from another."""

from collections.abc import Mapping, Sequence

from splitaudit_common.config import SERVER, Side
from splitaudit_common.documents import Document, added
from splitaudit_common.evidence.questions import Epoch, Forget, Initialise, Recalibration
from splitaudit_common.states.provenance import Entry

Logs = Mapping[str, Sequence[Entry]]


class History(Document):
    side: Side
    steps: tuple[Entry, ...]  # oldest first
    explained: bool  # logged work leads from the before-state, or from a seed, to this state
    retrained_without: bool  # from a seed, and never on the erased data
    declared: tuple[str, ...] = added(())  # tensors of that start which the operator only vouched for


def never_read(entry: Entry, forget: Forget) -> bool:
    question = entry.fact.question if entry.fact else None
    if isinstance(question, Epoch):
        return question.forget == forget and question.method == "retrain"
    if isinstance(question, Recalibration):
        return question.calibration.forget == forget and question.calibration.part == "retain"
    return isinstance(question, Initialise)


def _clean_starts(entries: Sequence[Entry], state: str, forget: Forget) -> list[Initialise]:
    """By any logged route: work that read the data and work that did not can pass through one state."""
    clean = [entry for entry in entries if entry.event == "derive" and never_read(entry, forget)]
    ancestors = {state}
    while found := {entry.parent for entry in clean if entry.state in ancestors} - ancestors:
        ancestors |= found
    questions = (entry.fact.question for entry in clean if entry.fact and entry.state in ancestors)
    return [each for each in questions if isinstance(each, Initialise)]


def history(logs: Logs, side: Side, before: str | None, after: str, forget: Forget) -> History:
    """Edges hand a state on when they train in turn, so all their logs are read as one."""
    made: dict[str, Entry] = {}
    entries = [e for node, log in logs.items() if (node == SERVER) == (side == "server") for e in log]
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
        declared=tuple(dict.fromkeys(name for each in starts for name in each.declared)),
    )
