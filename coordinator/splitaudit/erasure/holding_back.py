"""Decides whether a retrained model is too poor to go live.

An erasure deletes the old model, so nothing would be left to go back to.
"""

from splitaudit.cluster.session import Cluster
from splitaudit.erasure.retraining import RetrainPlan
from splitaudit.judging.site_summary import survey
from splitaudit.reports.outcomes import Accuracy
from splitaudit_common.errors import listing
from splitaudit_common.evidence.questions import Forget

FEWEST_TESTED = 5  # With fewer test samples of a class, accuracy cannot show that the class was lost.


def _depleted_and_untested(cluster: Cluster, plan: RetrainPlan) -> list[str]:
    """Returns the classes that the retrain lacks much of, and that have too few test samples to show it."""
    summaries = survey(cluster.evidence, cluster.edges, Forget()).values()

    def tested(label: int) -> int:
        return sum(summary.test[label] for summary in summaries if label < len(summary.test))

    return [
        name
        for label, name in enumerate(cluster.classes)
        if label in plan.depleted and tested(label) < FEWEST_TESTED
    ]


def reason_to_hold_back(
    cluster: Cluster, plan: RetrainPlan, accuracy: Accuracy | None, max_drop: float | None
) -> str | None:
    if accuracy and accuracy.exceeds(max_drop):
        return f"accuracy would fall from {accuracy.before:.1%} to {accuracy.after:.1%}"
    # An operator who gives a limit has accepted what it cannot measure.
    if max_drop is not None or not plan.depleted or not cluster.attestation.version:
        return None
    if classes := _depleted_and_untested(cluster, plan):
        return f"much of the class {listing(classes)} is missing, and no test data shows what that costs"
    return None


def ways_forward(plan: RetrainPlan) -> str:
    """Returns the advice for an operator whose retrain was held back."""
    missing = listing([f"{count:,} on {edge}" for edge, count in plan.missing.items()])
    choices = [f"bring back the samples that are missing ({missing})"] if missing else []
    choices += ["train a better model with `splitaudit train --activate`"]
    return f"{', or '.join(choices)}, and run this again; or accept it with --max-accuracy-drop 100%"
