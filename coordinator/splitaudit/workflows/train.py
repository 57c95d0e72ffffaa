"""`train`: split training, with the edges in turn."""

from typing import Any

from splitaudit.judging.measures import overall
from splitaudit.reports.outcomes import NewVersion
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.deriving import derive
from splitaudit.workflows.steps.models import Finder, Model
from splitaudit.workflows.steps.publishing import identity_of, publish
from splitaudit.workflows.steps.training import Training, TrainingRun
from splitaudit_common.documents import checked
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Count, Forget


def train(
    site: Coordinator,
    start: Model | None = None,
    *,
    tag: str | None = None,
    activate: bool = False,
    skip_away: bool = False,
    **settings: Any,
) -> NewVersion:
    """Split training, from a seed unless `start` is given. `settings` are the fields of Training."""
    training = checked(Training, **settings)

    def make(find: Finder) -> NewVersion:
        cluster, heritage = find.cluster, find.heritage(start)
        run = TrainingRun.prepare(cluster, None if start is None else find(start), training, Forget())
        version = run.train()
        pair = version.pair(cluster.edges[0])
        count = Count(measure="accuracy", pair=pair, before=pair, after=pair)
        [tally] = cluster.evidence.ask([(cluster.edges[0], count)], Tally)
        made = publish(cluster, version, "train", tag, heritage)
        run.finish()
        return made.model_copy(update={"loss": run.loss, "test_accuracy": overall(tally).first.value})

    recipe = ("train", identity_of(start), training.digest())
    return derive(site, recipe, make, tag, activate, everyone=not skip_away)
