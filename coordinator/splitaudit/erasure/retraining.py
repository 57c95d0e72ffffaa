"""The one retrain that serves every request: the live version's lineage again, without their data."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from splitaudit.cluster.session import Cluster
from splitaudit.judging.site_summary import survey
from splitaudit.judging.verdicts import rejects
from splitaudit.reports.outcomes import Erased
from splitaudit.requests.confirmation import ErasureProgress, needs_no_repeat
from splitaudit.training.bases import base_version
from splitaudit.training.lineage import (
    Repeat,
    StepResult,
    UnrepeatableError,
    finished,
    plan_repeat,
    take_again,
)
from splitaudit.training.run import Training, TrainingRun, plan_of
from splitaudit.training.turns import Rosters
from splitaudit.versions.finder import Finder
from splitaudit.versions.registration import register
from splitaudit_common.config import SERVER
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError, NodeError, listing, short
from splitaudit_common.evidence.answers import StoreListing
from splitaudit_common.evidence.questions import Forget, TakeStock
from splitaudit_common.evidence.version import Claim, Recipe, Retraining, Version
from splitaudit_common.registry import transitions
from splitaudit_common.registry.tables import Registry

logger = logging.getLogger("splitaudit.notes")
# A class is depleted once more than this share of its samples is missing, and at least so many.
MOST_MISSING, FEWEST_MISSING = 0.25, 5
SLIGHT = 0.01  # Taking out this share of the samples cannot cost a solved head five points.


class EdgeNeededError(NodeError):
    """An edge that is away has data which the retrain would read."""


@dataclass(frozen=True)
class Fallback:
    """The operator's recipe, for a lineage that cannot be repeated."""

    settings: Mapping[str, Any]  # These are fields of Training.
    base: Path | None

    @property
    def training(self) -> Training:
        return checked(Training, **self.settings)

    @property
    def given(self) -> bool:
        return bool(self.base or self.settings.keys() - {"declare_clean"})


@dataclass(frozen=True)
class RetrainPlan:
    """What a retrain will do, and what it will cost."""

    repeat: Repeat | None  # Without one, a model is trained afresh, by the operator's recipe.
    departures: Retraining  # How the result will differ from the old training less the erased data.
    passes: int
    samples: int
    # By edge: the samples that the old training read, and that have gone with no request behind that.
    missing: Mapping[str, int] = field(default_factory=dict)
    depleted: frozenset[int] = frozenset()  # The classes of which some step lacks much.
    # Only a head is solved again, from nearly the same sums. Testing it would take far longer than that.
    is_slight: bool = False

    def noted_in(self, result: Erased) -> Erased:
        start = self.repeat.start if self.repeat else None
        return result.replacing(
            start=start and start.digest(),
            steps=len(self.repeat.steps) if self.repeat else 1,
            passes=self.passes,
            samples=self.samples,
            exact=self.departures.exact,
            missing=dict(self.missing),
        )


def _skipped(cluster: Cluster, edges: Sequence[str], skip_away: bool) -> tuple[str, ...]:
    """Returns the `edges` that the retrain goes without. Raises if it may not go without one."""
    absent, revoked = (
        [edge for edge in edges if edge not in cluster.edges],
        cluster.fleet.registry().site.revoked,
    )
    if (needed := [edge for edge in absent if edge not in revoked]) and not skip_away:
        raise EdgeNeededError(
            f"the retrain needs {listing(needed)}, which is away. Run this again when it is back, "
            "or add --skip-away to leave its data out of the model."
        )
    return tuple(absent)


def _refuse_to_undo(registry: Registry, live: str) -> None:
    """Raises if the live version has unlearned data that no request keeps out of a new training."""
    for claim in registry.claims_of(registry.versions[live].claim):
        if not rejects(claim.verdict) and claim.forget not in registry.erased_data:
            raise UnrepeatableError(
                f"training afresh would read again what was unlearned after version {short(claim.before)}. "
                "Open a request for that data too, or `train` and `rollout --past-erasure` first."
            )


def _carried(cluster: Cluster, recipe: Recipe, progresses: Sequence[ErasureProgress]) -> tuple[str, ...]:
    """Returns the edges that are away, and whose sums the server holds and may use as they stand."""
    [stock] = cluster.evidence.ask([(SERVER, TakeStock(only=()))], StoreListing)
    usable = {(source.edge, source.roster) for source in stock.sums}.intersection(
        *(each.free for each in progresses)
    )
    return tuple(
        edge for edge, roster in recipe.rosters.items() if edge in cluster.away and (edge, roster) in usable
    )


def plan_retrain(
    cluster: Cluster, live: str, progresses: Sequence[ErasureProgress], fallback: Fallback, skip_away: bool
) -> RetrainPlan:
    """Plans to repeat the steps since the latest clean version or, failing that, to train afresh."""
    registry = cluster.fleet.registry()
    try:
        repeat = plan_repeat(registry, live, lambda known: needs_no_repeat(known, progresses))
        # Where rows have shifted, an id may now name a sample that one of the steps was to unlearn.
        unlearns = any(registry.versions[step.name].claim for step in repeat.steps)
        repeat = replace(repeat, take_altered=not unlearns)
        if repeat.only_solves and not skip_away:
            repeat = replace(repeat, carried=_carried(cluster, repeat.steps[0].recipe, progresses))
        rosters = repeat.rosters(cluster)
    except UnrepeatableError as error:
        if not fallback.given:
            raise UnrepeatableError(
                f"the live version's training cannot be repeated: {error}. Say how to train a new one, with "
                "--epochs and the other options of `train`, or with --base. "
                "Until then the data stays excluded."
            ) from error
        _refuse_to_undo(registry, live)
        return _plan_afresh(cluster, live, fallback.training, skip_away)
    if fallback.given and repeat.steps and not fallback.base:
        logger.warning(
            "The live version's training can be repeated exactly, so the options for training are unused."
        )
    return _plan_again(cluster, live, repeat, rosters, skip_away)


def _plan_afresh(cluster: Cluster, live: str, training: Training, skip_away: bool) -> RetrainPlan:
    skipped = _skipped(cluster, cluster.fleet.edges(), skip_away)
    summaries = survey(cluster.evidence, cluster.edges, Forget()).values()
    epochs = training.epochs or plan_of(cluster, training.method).schedule.epochs
    samples = epochs * sum(sum(summary.train) for summary in summaries)
    return RetrainPlan(None, Retraining(before=live, afresh=True, skipped=skipped), epochs, samples)


def _plan_again(
    cluster: Cluster, live: str, repeat: Repeat, steps: Sequence[Rosters], skip_away: bool
) -> RetrainPlan:
    """`steps` has, for each step of `repeat`, what every edge will read."""
    departures = Retraining(
        before=live,
        skipped=_skipped(cluster, [edge for edge in repeat.edges if edge not in repeat.carried], skip_away),
        deleted=max((sum(roster.deleted for roster in step.values()) for step in steps), default=0),
        altered=max((sum(roster.altered for roster in step.values()) for step in steps), default=0),
        other_platform=bool(repeat.moved(cluster)),
    )
    samples = sum(
        step.epochs * sum(roster.samples for roster in rosters.values())
        for step, rosters in zip(repeat.steps, steps, strict=True)
    )
    missing = {edge: max(step[edge].deleted for step in steps if edge in step) for edge in _edges_of(steps)}
    missing = {edge: count for edge, count in missing.items() if count}
    depleted = frozenset(label for step in steps for label in _depleted_classes(step))
    rosters = [roster for step in steps for roster in step.values()]
    changed = sum(roster.excluded + roster.deleted + roster.altered for roster in rosters)
    is_slight = (
        repeat.only_solves and not departures.skipped and changed <= SLIGHT * sum(r.samples for r in rosters)
    )
    return RetrainPlan(repeat, departures, repeat.passes, samples, missing, depleted, is_slight)


def _edges_of(steps: Sequence[Rosters]) -> list[str]:
    return list(dict.fromkeys(edge for step in steps for edge in step))


def _depleted_classes(step: Rosters) -> set[int]:
    missing, left = Counter[int](), Counter[int]()
    for roster in step.values():
        missing.update(dict(enumerate(roster.deleted_by_class)))
        left.update(dict(enumerate(roster.samples_by_class)))
    return {
        label
        for label, count in missing.items()
        if count >= FEWEST_MISSING and count > MOST_MISSING * (count + left[label])
    }


def restore_base(find: Finder, live: str, fallback: Fallback) -> None:
    """Registers the lineage's base again, if it was retired and the operator has given its file."""
    registry = find.cluster.fleet.registry()
    root = registry.versions.get(registry.lineage(live)[-1])
    if fallback.base and root and root.retired and root.recipe and root.recipe.kind == "base":
        base_version(find, fallback.base, checked(Training, seed=root.recipe.settings["seed"]).seed)


def _keep(find: Finder, taken: StepResult, parent: Version | None, origin: str, claim: Claim | None) -> int:
    """Registers the version that a step made, and returns the epochs that the step took."""
    without = find.heritage(parent.digest() if parent else None).without
    register(find.cluster, taken.version, origin, None, claim, without, taken.recipe)
    if taken.run:
        taken.run.finish()
    return taken.run.epochs if taken.run else 0


def _afresh(find: Finder, fallback: Fallback) -> tuple[Version, int]:
    training = fallback.training
    base = base_version(find, fallback.base, training.seed) if fallback.base else None
    taken = finished(
        find.cluster,
        TrainingRun.prepare(find.cluster, base, training, Forget(), clean=True, learn_new_classes=True),
    )
    return taken.version, _keep(find, taken, base, "erase", None)


def _again(find: Finder, repeat: Repeat, declared: Sequence[str]) -> tuple[Version, int]:
    cluster, version, passes = find.cluster, repeat.start, 0
    registry, renamed = cluster.fleet.registry(), dict[str, str]()
    for number, (step, rosters) in enumerate(
        zip(repeat.steps, repeat.rosters(cluster, keep=True), strict=True)
    ):
        with cluster.tasks.part_of("Retraining", number, len(repeat.steps)):
            taken = take_again(cluster, step, version, rosters, declared, repeat.carried)
        if taken:
            # If the step was an earlier deletion, its claim passes to the version that repeats it.
            claim = registry.versions[step.name].claim
            claim = claim and claim.replacing(before=renamed.get(claim.before, claim.before))
            passes += _keep(find, taken, version, f"erase, repeating {short(step.name)}", claim)
            version = taken.version
        if version is None:
            raise InputError(
                "none of the data that the first step of training read is left, so nothing was deleted. "
                "Bring it back, or train a new model first: splitaudit train --activate. If the records "
                "were altered while their request was open, say where they are: splitaudit erasure relocate"
            )
        renamed[step.name] = version.digest()
    assert version is not None
    return version, passes


def retrain(find: Finder, plan: RetrainPlan, fallback: Fallback) -> tuple[Version, int]:
    """Carries out the plan. Returns the new version, and the number of epochs that were trained."""
    declared = fallback.training.declare_clean
    version, passes = _again(find, plan.repeat, declared) if plan.repeat else _afresh(find, fallback)
    find.cluster.fleet.change(
        transitions.NoteRetraining(version=version.digest(), departures=plan.departures)
    )
    return version, passes
