"""`train`: split training, with the edges in turn or together."""

from pathlib import Path
from typing import Any

from splitaudit.judging.measures import overall
from splitaudit.reports.outcomes import NewVersion
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.deriving import derive
from splitaudit.workflows.steps.accuracy import check_limit, compared, count_of, live_version
from splitaudit.workflows.steps.bases import base_version
from splitaudit.workflows.steps.models import Finder, Model
from splitaudit.workflows.steps.publishing import identity_of, publish
from splitaudit.workflows.steps.training import Training, TrainingRun
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Forget


def train(
    site: Coordinator,
    start: Model | None = None,
    *,
    tag: str | None = None,
    activate: bool = False,
    skip_away: bool = False,
    base: Path | str | None = None,
    max_accuracy_drop: float | None = None,
    **settings: Any,
) -> NewVersion:
    """Split training, from a seed unless `start` or `base` is given. `settings` are fields of Training."""
    training = checked(Training, **settings)
    check_limit(max_accuracy_drop)
    if start is not None and base is not None:
        raise InputError("training starts from --base or from another model, and not from both")
    if max_accuracy_drop is not None and not activate:
        raise InputError("--max-accuracy-drop holds a rollout back, so it needs --activate")

    def make(find: Finder) -> NewVersion:
        cluster, edge = find.cluster, find.cluster.edges[0]
        model = start if base is None else base_version(find, Path(base), training.seed).digest()
        heritage = find.heritage(model)
        run = TrainingRun.prepare(cluster, None if model is None else find(model), training, Forget())
        version = run.train()
        accuracy = compared(cluster, version, max_accuracy_drop) if activate else None
        beside = live_version(cluster) if accuracy else None  # so that the test data is read once
        [tally] = cluster.evidence.ask([(edge, count_of(edge, version, beside or version))], Tally)
        made = publish(cluster, version, "train", tag, heritage, run.recipe)
        run.finish()
        held_back = bool(accuracy and accuracy.exceeds(max_accuracy_drop))
        found = {"loss": run.loss, "test_accuracy": overall(tally).second.value, "accuracy": accuracy}
        return made.model_copy(update=found | {"held_back": held_back})

    recipe = ("train", identity_of(start), training.digest())
    more = (identity_of(base), max_accuracy_drop) if base or max_accuracy_drop is not None else ()
    return derive(site, (*recipe, *more), make, tag, activate, everyone=not skip_away)
