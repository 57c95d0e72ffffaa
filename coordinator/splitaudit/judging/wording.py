"""Verdicts in words that need no knowledge of neural networks."""

from typing import TYPE_CHECKING

from splitaudit.judging.verdicts import PASS, Doubt, Repair, Verdict
from splitaudit_common.errors import listing

if TYPE_CHECKING:
    from splitaudit.judging.judgement import Judgement

HEADLINES: dict[Verdict, str] = {
    "phantom": "Rejected: the deletion is a phantom.",
    "partly-phantom": "Rejected: part of the deletion is a phantom.",
    "suppressed": "Rejected: the answer is muted, but the knowledge is intact.",
    "no-forgetting": "Rejected: nothing was forgotten.",
    "collapsed": "Rejected: the whole model was damaged.",
    "marked": "Rejected: the erased records now stand out.",
    "incomplete": "Rejected: the deletion is incomplete.",
    "knowledge-remains": "Rejected: the model still knows more than one that never saw the data.",
    "inconclusive": "Inconclusive: this evidence cannot settle the claim.",
    "not-state-induced": "Passed: no repair brought the data back.",
}
_STATISTICS = "A model keeps running averages of its inputs, apart from what it has learnt. "
MEANINGS: dict[Verdict, str] = {
    "phantom": f"{_STATISTICS}Here the forgetting comes from how those are applied, and can be undone.",
    "partly-phantom": f"{_STATISTICS}Here part of the forgetting comes from those, and can be undone.",
    "suppressed": "The model still recognises the data, and has only stopped giving that answer.",
    "no-forgetting": "The model still knows the data.",
    "collapsed": "The model got worse at everything, which is no evidence that this data was erased.",
    "marked": "The model treats these records so much worse than others that they can be picked out.",
    "incomplete": "The model still gets too much of the erased data right.",
    "knowledge-remains": "The model's inner layers still tell this data apart.",
    "inconclusive": "This is not a pass. The data should not yet be reported as erased.",
    "not-state-induced": "The model no longer recognises the data, and no known trick explains that.",
}
NOT_PROOF = (
    "This is not proof of deletion. It shows that the loss is no artefact of normalisation or of a muted "
    "output; the weights may still hold what was erased, and further training may bring it back."
)
REPAIRS: dict[Repair, str] = {
    "old-buffers": "restoring the old running statistics",
    "recalibrated": "re-estimating the running statistics on retained data",
    "old-bn": "restoring the old normalisation scale and shift",
    "old-head": "restoring the old output layer",
    "old-bn-and-head": "restoring the old normalisation and output layers",
    "unmuted": "raising the class's score by a constant",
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
        "Rely on a logged retrain without them, or look harder with --reference.",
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


def _number(judgement: "Judgement", value: float) -> str:
    return f"{value:.1%}" if judgement.signal == "forget accuracy" else f"{value:.3f}"


def _change(judgement: "Judgement") -> str:
    what = "Accuracy on" if judgement.signal == "forget accuracy" else "The membership AUC of"
    after = _number(judgement, judgement.after.value)
    if judgement.before is None:
        return f"{what} {judgement.subject} is {after}"
    return f"{what} {judgement.subject} went from {_number(judgement, judgement.before.value)} to {after}"


def reason(judgement: "Judgement") -> str:
    change, verdict, best, measures = (
        _change(judgement),
        judgement.verdict,
        judgement.decisive,
        judgement.measures,
    )
    if judgement.doubt:
        return f"{change}. {_DOUBTS[judgement.doubt][0].format(unsettled=judgement.unsettled)}"
    if verdict in ("phantom", "partly-phantom", "suppressed"):
        text = change + (" with no weight changed" if measures and not measures.delta_theta else "")
        if best:
            text += f", and {REPAIRS[best.repair]} brings it back to {_number(judgement, best.signal.value)}"
            text += f" ({best.recovered.value:.0%} of the loss)" if best.recovered else ""
        return f"{text}.{_PLACES.get(judgement.location or '', '')}"
    if verdict == "collapsed" and measures:
        before, after = measures.baseline_retain_accuracy, measures.retain_accuracy
        return f"{change}, and accuracy on retained data from {before:.1%} to {after:.1%}."
    probe = judgement.reference
    if verdict == "knowledge-remains" and probe and probe.probe_after and probe.probe_reference:
        return (
            f"{change}, but a linear probe on its features scores {probe.probe_after.value:.1%}, "
            f"against {probe.probe_reference.value:.1%} on those of the reference."
        )
    if verdict == PASS:
        return f"{change}, and that survives every repair. {NOT_PROOF}"
    return f"{change}." + " At 0.5 they could not be told from unseen ones." * (
        judgement.signal == "membership AUC"
    )


def next_step(judgement: "Judgement") -> str:
    if judgement.doubt is None:
        return _NEXT.get(judgement.verdict, _RETRAIN)
    needed = judgement.samples_needed
    settle = f" At the same rates, about {needed} samples in place of {judgement.samples} would settle it."
    return _DOUBTS[judgement.doubt][1] + settle * bool(needed)


def remarks(judgement: "Judgement") -> list[str]:
    """Evidence that stands beside the verdict."""
    found = []
    if sides := judgement.unexplained_buffer_changes:
        found.append(f"No log explains the change of buffers on the {' and the '.join(sides)}.")
    if judgement.history and all(each.retrained_without for each in judgement.history):
        found.append(
            "The signed logs of both sides show a retrain from scratch that never read the erased data."
        )
    if judgement.alignment and judgement.alignment.not_tried:
        layers = listing(judgement.alignment.not_tried, 3)
        found.append(
            f"Alignment was not tried on {layers}, so reordered channels there would defeat a repair."
        )
    return found
