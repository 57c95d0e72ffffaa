"""`train` trains across the split, with the edges in turn or together."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from splitaudit.cluster.classes import classes_to_train
from splitaudit.cluster.session import Cluster
from splitaudit.judging.measures import overall
from splitaudit.reports.outcomes import NewVersion
from splitaudit.training.accuracy import check_limit, compared, count_of, live_version
from splitaudit.training.bases import base_version
from splitaudit.training.run import Training, TrainingRun
from splitaudit.training.solving import solve_head
from splitaudit.training.turns import todays_rosters
from splitaudit.versions.finder import Finder, Model
from splitaudit.versions.publishing import identity_of, publish
from splitaudit.versions.registration import LIVE
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.deriving import derive
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError, short
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Recipe, Version
from splitaudit_common.registry.tables import Registry

logger = logging.getLogger("splitaudit.notes")


def _settings_of(registry: Registry, version: str) -> dict[str, Any]:
    """Returns the options of the last step of plain training that led to this version, if any did."""
    for name in registry.lineage(version):
        known = registry.versions.get(name)
        recipe = known.recipe if known else None
        if recipe and recipe.kind == "train" and recipe.settings["method"] in ("train", "retrain"):
            # A retrain, or a site with marks, chooses its closing recalibration for itself.
            chose_bn = recipe.settings["method"] == "retrain" or recipe.settings["bn"] == "recalibrate"
            own = ("method", "bn") if chose_bn else ()
            return {key: value for key, value in recipe.settings.items() if key not in own}
    return {}


def _inheriting(registry: Registry, parent: str, settings: Mapping[str, Any]) -> Training:
    """Returns an update's options.

    It keeps its parent's frozen part and options, but for those that the user gives.
    """
    if settings.get("method", "train") != "train":
        return checked(Training, **settings)
    inherited = _settings_of(registry, parent)
    if settings.get("optimiser", inherited.get("optimiser")) != inherited.get("optimiser"):
        inherited = {
            key: value for key, value in inherited.items() if key not in ("momentum", "learning_rate")
        }
    training = checked(Training, **inherited | dict(settings))
    usual = Training(added_classes=training.added_classes)
    kept = [
        f"{key} {value}" for key, value in training if key not in settings and value != getattr(usual, key)
    ]
    if kept:
        logger.warning(f"As in version {short(parent)}: {', '.join(kept).replace('_', ' ')}.")
    return training


def _base_to_solve_on(find: Finder) -> str:
    """Returns what the live version was solved on, or else the weights that were published with the model."""
    fleet = find.cluster.fleet
    versions = fleet.registry().versions
    live = versions.get(find.cluster.attestation.version or "")
    if live and live.solve:
        base = versions[live.solve.parent]
        if not base.retired:
            return live.solve.parent
        if base.origin != f"base {Path(fleet.config.base).name}":
            raise InputError(
                f"the live version was solved on one that is retired ({base.origin}). Give --base."
            )
    if not fleet.config.base:
        raise InputError(
            "--solve needs weights for all but the last layer. Give --base, or --from a version."
        )
    return base_version(find, Path(fleet.config.base), seed=0).digest()


def _solve_on_todays_data(cluster: Cluster, base: Version) -> tuple[Version, Recipe]:
    # A solved head adds nothing to its own base, whose features and sums are there already.
    versions = cluster.fleet.registry().versions
    known = versions.get(base.digest())
    if known and known.solve:
        base = versions[known.solve.parent].version
    classes = classes_to_train(cluster, base)
    solved = solve_head(
        cluster, base, todays_rosters(cluster, cluster.edges, Forget(), "all", classes), classes
    )
    return solved.version, solved.recipe


def train(
    site: Coordinator,
    start: Model | None = None,
    *,
    tag: str | None = None,
    activate: bool = False,
    skip_away: bool = False,
    base: Path | str | None = None,
    solve: bool = False,
    max_accuracy_drop: float | None = None,
    **settings: Any,
) -> NewVersion:
    """Trains across the split, from a seed unless `start` or `base` is given.

    `settings` are fields of Training. Those that are left out are as they were when `start` was trained.
    With `solve`, only the head is learnt, and that is solved from sums.
    """
    # This refuses bad options before any work. A --momentum may go with the parent's optimiser.
    given = checked(Training, **({"optimiser": "sgd"} if start else {}) | settings)
    check_limit(max_accuracy_drop)
    if start is not None and base is not None:
        raise InputError("training starts from --base or from another model, and not from both")
    if max_accuracy_drop is not None and not activate:
        raise InputError("--max-accuracy-drop holds a rollout back, so it needs --activate")

    if solve and settings:
        raise InputError(f"--solve takes no steps, so leave --{next(iter(settings)).replace('_', '-')} out")

    def make(find: Finder) -> NewVersion:
        cluster, run = find.cluster, None
        model = start if base is None else base_version(find, Path(base), given.seed).digest()
        model = _base_to_solve_on(find) if solve and model is None else model
        heritage, parent = find.heritage(model), None if model is None else find(model)
        if solve:
            assert parent is not None
            version, recipe = _solve_on_todays_data(cluster, parent)
        else:
            # A model that has drifted in memory was trained as the version that it drifted from.
            trained_as = cluster.attestation.version if start == LIVE else parent and parent.digest()
            training = _inheriting(cluster.fleet.registry(), trained_as or "", settings)
            run = TrainingRun.prepare(cluster, parent, training, Forget(), learn_new_classes=True)
            version, recipe = run.train(), run.recipe
        accuracy = compared(cluster, version, max_accuracy_drop) if activate else None
        # Asking beside the live version reuses the counts above, so that the test data is read once.
        beside, edge = live_version(cluster) if accuracy else None, cluster.edges[0]
        [tally] = cluster.evidence.ask([(edge, count_of(edge, version, beside or version))], Tally)
        made = publish(cluster, version, "solve" if solve else "train", tag, heritage, recipe)
        if run:
            run.finish()
        return made.replacing(
            loss=run and run.loss,
            test_accuracy=overall(tally).second.value,
            accuracy=accuracy,
            held_back=bool(accuracy and accuracy.exceeds(max_accuracy_drop)),
        )

    command = ("solve" if solve else "train", identity_of(start), ascii(sorted(settings.items())))
    more = (identity_of(base), max_accuracy_drop) if base or max_accuracy_drop is not None else ()
    return derive(site, (*command, *more), make, tag, activate, everyone=not skip_away)
