"""Puts verdicts into words that need no knowledge of neural networks."""

from collections.abc import Iterable

from splitaudit.judging.measures import buffers_moved
from splitaudit.judging.results import EdgeResult, Trial
from splitaudit.judging.rules import RULES
from splitaudit.judging.rules.v2.repairs import FINETUNED
from splitaudit.judging.verdicts import PASS, REPAIRABLE, Doubt, Verdict, rejects
from splitaudit.reports import knowledge, proofs
from splitaudit.reports.estimates import within_interval
from splitaudit_common.errors import listing

HEADLINES: dict[Verdict, str] = {
    "phantom": "Rejected: the deletion is a phantom.",
    "partly-phantom": "Rejected: part of the deletion is a phantom.",
    "suppressed": "Rejected: the answer is muted, but the knowledge is intact.",
    "no-forgetting": "Rejected: too little was forgotten.",
    "collapsed": "Rejected: the whole model was damaged.",
    "marked": "Rejected: the erased data now stands out.",
    "incomplete": "Rejected: the deletion is incomplete.",
    "knowledge-remains": "Rejected: the model still knows more than one that never saw the data.",
    "mark-remains": "Rejected: the model still bears the erased data's marks.",
    "inconclusive": "Inconclusive: this evidence cannot settle the claim.",
    "unproven": "Unproven: no test found a fault, but nothing shows that the data was left out.",
    "not-state-induced": "Passed: no valid repair undid the loss.",
}
_STATISTICS = "A model keeps running averages of its inputs, apart from what it has learnt. "
MEANINGS: dict[Verdict, str] = {
    "phantom": f"{_STATISTICS}Here the forgetting comes from how those are applied, and can be undone.",
    "partly-phantom": f"{_STATISTICS}Here part of the forgetting comes from those, and can be undone.",
    "suppressed": "The model still recognises the data, and has only stopped giving that answer.",
    "no-forgetting": "The model still knows the data.",
    "collapsed": "The model got worse at everything, which is no evidence that this data was erased.",
    "marked": "The model treats this data so much worse than unseen data that it can be picked out.",
    "incomplete": "The model still gets too much of the erased data right.",
    "knowledge-remains": "The model's inner layers still tell this data apart.",
    "inconclusive": "This is not a pass. The data should not yet be reported as erased.",
    "mark-remains": "The model leans towards a faint pattern that only the erased samples had.",
    "unproven": "This is not a pass. A model that was trained on the data can behave just like this one.",
    "not-state-induced": "A pass: signed logs show that the data was never read, or its marks left no trace.",
}
NOT_PROOF = (
    "This is not proof of deletion. It shows that the loss is no artefact of normalisation or of a muted "
    "output; the weights may still hold what was erased, and further training may bring it back."
)
PASSES = {
    "tested": "Passed: in these tests the model behaves like one that never saw the data.",
    "logged": "Passed: the model was trained without the data.",
    "marks": "Passed: the data's marks have left no trace, and no test found a fault.",
}
BASES = {
    "tested": "This is not proof of deletion: it rests on tests alone, which a model can be trained to pass.",
    "logged": "This is not proof of deletion: it rests on the tests, and on signed logs of a retrain.",
}
_PLACES = {"edge": " The cause is on the edge.", "server": " The cause is on the server."}
_DOUBTS: dict[Doubt, tuple[str, str]] = {
    "too-few-samples": ("There are too few samples to tell a loss from chance.", "Add held-out samples."),
    "never-knew": ("The model did not know it beforehand either.", "Check --before and --forget."),
    "near-chance": (
        "The model did little better than guessing beforehand.",
        "Check the preprocessing and the order of the classes.",
    ),
    "no-power": (
        "Even beforehand these records could not be told from unseen ones, so the test has no power.",
        "Rely on a logged retrain without them, or look harder with --references 3.",
    ),
    "no-before": ("Without the earlier model, most repairs cannot be tried.", "Give it as --before."),
    "no-statistics": (
        "The model has no running statistics, so the repairs cannot vouch for it.",
        "If BatchNorm was folded away, verify the model as it was before folding.",
    ),
    "unstable": (
        "The model breaks when it is recalibrated on retained data, so the repairs say nothing.",
        "Check that the edge's retained data is like the data that the model was trained on.",
    ),
    "stale-before": (
        "The earlier model's running statistics did not fit its data, so it is a poor baseline.",
        "Recalibrate it on all its data, and give that as --before.",
    ),
    "blind-probe": (
        "The probe cannot find the class even in the reference, so the comparison says nothing.",
        "Verify while the edge still holds training samples of the class.",
    ),
    "no-references": (
        "Without a retrain to compare with, it cannot be told whether the knowledge is gone.",
        "Verify again with --references 3, or give a model retrained without the data as --reference.",
    ),
    "few-references": (
        "It is neither clearly like the references nor clearly unlike them.",
        "Verify again with more --references; those already made are reused. Or retrain: splitaudit unlearn",
    ),
    "untested": (
        "Some of the erased records could not be tested, and untested records never pass.",
        "Add two or more test samples of each record's class, or rely on a logged retrain without them.",
    ),
    "undecided": (
        "The intervals are too wide to confirm or rule out `{unsettled}`.",
        "Add held-out samples.",
    ),
}
_RETRAIN = "Do not report the data as erased. Retrain without it: splitaudit unlearn --method retrain"
_NEXT: dict[Verdict, str] = {
    "collapsed": "Do not serve this model. Unlearn more gently, or retrain: splitaudit unlearn",
    "incomplete": "Unlearn for longer, or retrain: splitaudit unlearn --method retrain",
    "not-state-induced": "Keep the record (--out), roll the version out, and delete the data and old models.",
}


def describe_repair(name: str) -> str:
    return next(rules.repairs[name].description for rules in RULES.values() if name in rules.repairs)


def _number(result: EdgeResult, value: float) -> str:
    return f"{value:.1%}" if result.signal == "forget accuracy" else f"{value:.3f}"


def _change(result: EdgeResult) -> str:
    by_class = result.signal == "forget accuracy"
    after = _number(result, result.after.value)
    if not result.samples:
        lacking = "no test sample of" if by_class else "no sample that can be tested among"
        return f"{result.edge} has {lacking} {result.subject}"
    what = f"{'Accuracy on' if by_class else 'The membership AUC of'} {result.subject}"
    if result.before is None:
        return f"{what} is {after}"
    return f"{what} went from {_number(result, result.before.value)} to {after}"


def _brings_back(result: EdgeResult, trial: Trial) -> str:
    share = f" ({within_interval(trial.recovered):.0%} of the loss)" if trial.recovered else ""
    return f"{describe_repair(trial.repair)} brings it back to {_number(result, trial.signal.value)}{share}"


def _survival(result: EdgeResult) -> str:
    """Says how much of the loss the repairs brought back in a pass, and names those that are void."""
    best = result.decisive
    valid = {trial.repair for trial in result.trials if not trial.void}
    void = [name for name in dict.fromkeys(trial.repair for trial in result.trials) if name not in valid]
    parts = []
    if all(trial.void or (trial.recovered and trial.recovered.value <= 0) for trial in result.trials):
        parts.append("No valid repair brings any of it back.")
    elif best:
        parts.append(f"Of the valid repairs, {_brings_back(result, best)}, and none does clearly better.")
    if void:
        parts.append(f"These damaged the rest of the model, and so are void: {', '.join(void)}.")
    if result.alignment and result.alignment.not_tried:
        parts.append("In some layers, no repair was tried with reordered channels.")
    return " ".join(parts)


def reason(result: EdgeResult) -> str:
    if (proof := result.proof) is None:
        return _by_tests(result, result.verdict)
    if proof.fault:
        tests = _by_tests(result, proof.fault)
    else:
        tests = f"{_change(result)}. {_DOUBTS[result.doubt][0] if result.doubt else 'No test found a fault.'}"
    if proof.fault and result.proven_by_logs:
        tests += " A model that never read the data can do that too, so it cannot overrule the logs."
    lineage = {
        "never-read": "The signed logs show a training from a clean start that never read the data.",
        "read": "The signed logs show that a step of its making read the data.",
        "unknown": "" if rejects(result.verdict) else "No signed log shows all that it was trained on.",
    }[proof.lineage]
    marks = proofs.on_marks(proof.marks) if proof.marks else ""
    # Whatever decided the verdict comes first.
    by_marks = result.verdict == "mark-remains" or (result.verdict == PASS and not result.proven_by_logs)
    parts = (marks, tests, lineage) if by_marks else (tests, marks, lineage)
    return " ".join(filter(None, (lineage, tests, marks) if result.proven_by_logs else parts))


def _by_tests(result: EdgeResult, verdict: Verdict) -> str:
    change, best, measures = _change(result), result.decisive, result.measures
    found = [reading for reading in (result.proof.readings if result.proof else ()) if reading.found]
    # The change in accuracy or in AUC speaks for itself, and the other figures are named with their limits.
    if found and (verdict in ("knowledge-remains", "marked") or "tail" in found[0].check):
        return f"{change}, but {proofs.found(found[0])}."
    if result.doubt:
        unsure = knowledge.figures(result, "undecided") if result.doubt.endswith("references") else ""
        why = _DOUBTS[result.doubt][0].format(unsettled=result.unsettled)
        if (
            not unsure
            and result.doubt == "no-references"
            and ("old_head_still_fits", "undecided") in result.checks
        ):
            unsure = (
                "the old output layer still fits it, as after fine-tuning or a retrain from the same seed"
            )
        return f"{change}, but {unsure}. {why}" if unsure else f"{change}. {why}"
    if verdict in ("knowledge-remains", "marked") and (shown := knowledge.figures(result, "found")):
        return f"{change}, but {shown}."
    if verdict == "knowledge-remains" and best and best.repair == FINETUNED.name:
        return f"{change}, but {_brings_back(result, best)}."
    crowded = [check for check, outcome in result.checks if outcome == "found" and "tail" in check]
    if crowded and verdict in ("marked", "no-forgetting"):
        end = "lower" if verdict == "marked" else "higher"
        return f"{change}, and too many of them score far {end} than unseen samples do."
    if verdict in REPAIRABLE:
        unchanged = " with no weight changed" if measures and not measures.delta_theta else ""
        back = f", and {_brings_back(result, best)}" if best else ""
        return f"{change}{unchanged}{back}.{_PLACES.get(result.location or '', '')}"
    if verdict == "collapsed" and measures:
        before, after = measures.baseline_retain_accuracy, measures.retain_accuracy
        return f"{change}, and accuracy on retained data from {before:.1%} to {after:.1%}."
    probe = result.reference
    if verdict == "knowledge-remains" and probe and probe.probe_after and probe.probe_reference:
        return (
            f"{change}, but a linear probe on its features scores {probe.probe_after.value:.1%}, "
            f"against {probe.probe_reference.value:.1%} on those of the reference."
        )
    if verdict == PASS:
        caveat = BASES["logged" if result.retrained else "tested"] if result.checks else NOT_PROOF
        return f"{change}. {_survival(result)} {caveat}"
    by_class = result.signal == "forget accuracy"
    return f"{change}." if by_class else f"{change}. An AUC of 0.5 would mean that they are like unseen ones."


def next_step(result: EdgeResult) -> str:
    if result.verdict == "unproven" or (
        result.verdict == "inconclusive" and result.proof and result.proof.lineage == "read"
    ):
        return proofs.way_to_prove(result)
    if result.verdict == "mark-remains" and result.retrained:
        return "Do not report the data as erased. The logs are untrue, so repair or replace the server."
    if result.verdict == PASS and proofs.is_damaged(result):
        return (
            "The data is gone, but the model is much worse. Retrain it with more --epochs before it serves."
        )
    if result.doubt is None or result.verdict != "inconclusive":
        return _NEXT.get(result.verdict, _RETRAIN)
    advice, needed = _DOUBTS[result.doubt][1], result.samples_needed
    # Nobody can choose how many records are erased, so more of them is no advice.
    if result.signal != "forget accuracy" and result.doubt in ("too-few-samples", "no-power", "undecided"):
        return "Rest on the logs of a retrain without them: splitaudit unlearn --method retrain"
    settle = f"At the same rates, about {needed} test samples in place of {result.samples} would settle it."
    return f"{advice} {settle}" if needed else advice


def unexplained_sides(result: EdgeResult) -> list[str]:
    """Returns the sides whose buffers changed in a way that no log accounts for."""
    moved = buffers_moved(result.measures) if result.measures else []
    return [history.side for history in result.history if history.side in moved and not history.explained]


def remarks(result: EdgeResult) -> list[str]:
    """Returns sentences about the evidence that stands beside the verdict."""
    lines = [] if result.proven_by_logs else knowledge.remarks(result)
    if sides := unexplained_sides(result):
        lines.append(f"No log explains the change of buffers on the {' and the '.join(sides)}.")
    if result.retrained and not result.proof:
        lines.append(
            "The signed logs of both sides show a retrain from scratch that never read the erased data."
        )
    if result.alignment and result.alignment.not_tried and not result.proven_by_logs:
        layers = listing(result.alignment.not_tried, 3)
        lines.append(
            f"Alignment was not tried on {layers}, so reordered channels there would defeat a repair."
        )
    return lines


def declarations(declared: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(declared))
    if not names:
        return []
    tensors = listing(names, 20)
    return [f"The retrain did not start from a seed in {tensors}, which the operator declared clean."]
