"""Takes the steps of a lineage again, each on what is left of the data that it had."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from splitaudit.cluster.session import Cluster
from splitaudit.training.recalibration import recalibrated
from splitaudit.training.run import Training, TrainingRun
from splitaudit.training.solving import solve_head
from splitaudit.training.turns import NoDataError, Rosters, platforms_of, rosters_within, samples_in
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError, short
from splitaudit_common.evidence.questions import Calibration, Forget
from splitaudit_common.evidence.version import Recipe, Registered, Version
from splitaudit_common.registry.tables import Registry

# Recipes that were stored by earlier releases name their platforms without this part.
_WITHIN_A_PLATFORM = re.compile(r", (processor|attention): \w+")


class UnrepeatableError(InputError):
    """Says which step of a lineage cannot be taken again, and why."""


@dataclass(frozen=True)
class LineageStep:
    name: str  # This is the id of the version that the step made.
    recipe: Recipe

    @property
    def epochs(self) -> int:
        epochs = self.recipe.settings.get("epochs")
        return epochs if isinstance(epochs, int) else 0


@dataclass(frozen=True)
class Repeat:
    """Lists the steps to be taken again, and the version that they start from."""

    start: Version | None  # None means that they start from a seed.
    steps: Sequence[LineageStep]
    take_altered: bool = False  # A sample that has been altered since is read in its present form.
    carried: tuple[str, ...] = ()  # These edges are away, and their sums are used as they stand.

    @property
    def only_solves(self) -> bool:
        return [step.recipe.kind for step in self.steps] == ["solve"]

    @property
    def edges(self) -> list[str]:
        return list(dict.fromkeys(edge for step in self.steps for edge in step.recipe.rosters))

    @property
    def passes(self) -> int:
        return sum(step.epochs for step in self.steps)

    def rosters(self, cluster: Cluster, keep: bool = False) -> list[Rosters]:
        """Returns what is left of each step's rosters, on the edges at hand."""
        by_step = [
            rosters_within(cluster, step.recipe.rosters, keep, self.take_altered) for step in self.steps
        ]
        for step, rosters in zip(self.steps, by_step, strict=True):
            if lost := [edge for edge, taken in rosters.items() if taken.roster is None]:
                raise UnrepeatableError(
                    f"{lost[0]} no longer has the list of what version {short(step.name)} read"
                )
        return by_step

    def moved(self, cluster: Cluster) -> list[str]:
        """Describes each node on which a step ran on another platform than today's."""
        today = platforms_of(cluster, list(cluster.edges))
        logged = dict.fromkeys(entry for step in self.steps for entry in step.recipe.platforms.items())
        return [
            f"{node} had {then}, and has {today[node]}"
            for node, then in logged
            if then not in (today.get(node, then), _WITHIN_A_PLATFORM.sub("", today.get(node, then)))
        ]

    @property
    def names_its_processors(self) -> bool:
        return all(
            _WITHIN_A_PLATFORM.search(then) for step in self.steps for then in step.recipe.platforms.values()
        )


def _why_not(name: str, known: Registered | None) -> str:
    version = f"version {short(name)}"
    if known is None:
        return f"it goes back to {version}, which came from a file or from memory"
    if known.recipe and known.recipe.kind == "base":
        fate = "was retired" if known.retired else "may know the data"
        return f"its base, {known.recipe.settings['file']}, {fate}"
    if known.origin.startswith(("import", "snapshot", "before", "untrained")):
        return f"nothing says how {version} was trained ({known.origin})"
    return f"{version} has no recipe, since an earlier release made it"


def plan_repeat(registry: Registry, version: str, can_start: Callable[[Registered], bool]) -> Repeat:
    """Plans the steps from the latest kept ancestor that will do as a start, or else from the seed."""
    steps: list[LineageStep] = []
    for name in registry.lineage(version):
        known = registry.versions.get(name)
        if known and not known.retired and can_start(known):
            return Repeat(known.version, steps)
        if not (known and known.recipe and known.recipe.kind != "base"):
            raise UnrepeatableError(_why_not(name, known))
        steps.insert(0, LineageStep(name, known.recipe))
    return Repeat(None, steps)


@dataclass(frozen=True)
class StepResult:
    version: Version
    recipe: Recipe | None
    run: TrainingRun | None = None  # The caller finishes this run once its result is safe.
    embedded: int = 0  # A solved head needed new features for so many samples.


def take_again(
    cluster: Cluster,
    step: LineageStep,
    parent: Version | None,
    rosters: Rosters,
    declared: Sequence[str] | None,
    carried: Sequence[str] = (),
) -> StepResult | None:
    """Takes one step again, or returns None if it has no data left.

    A replay passes None as `declared`, and always trains.
    """
    settings = dict(step.recipe.settings)
    if step.recipe.kind == "solve":
        assert parent is not None
        away = {edge: step.recipe.rosters[edge] for edge in carried}
        classes = checked(Training, **settings).added_classes
        solved = solve_head(cluster, parent, rosters, classes, away, afresh=declared is None)
        return StepResult(solved.version, solved.recipe, embedded=solved.embedded)
    if step.recipe.kind == "recalibrate":
        assert parent is not None
        location = str(settings.pop("location"))
        for edge, roster in rosters.items():
            data = checked(Calibration, **settings, roster=roster.roster)
            if samples_in(roster, data.part) > 1:
                return StepResult(*recalibrated(cluster, parent, edge, location, data, step.recipe.fleet))
        return None
    training = checked(Training, **settings)
    patterns = tuple(dict.fromkeys((*training.declare_clean, *(declared or ()))))
    training = training.model_copy(update={"declare_clean": patterns})
    if not rosters:
        return None
    try:
        run = TrainingRun.prepare(cluster, parent, training, Forget(), rosters, clean=declared is not None)
    except NoDataError:
        return None
    return finished(cluster, run) if declared is not None else StepResult(run.train(), run.recipe, run)


def finished(cluster: Cluster, run: TrainingRun) -> StepResult:
    """Trains the run, unless an interrupted erasure has already registered its result."""
    for known in cluster.fleet.registry().kept_versions.values():
        if known.recipe == run.recipe:
            return StepResult(known.version, run.recipe)
    return StepResult(run.train(), run.recipe, run)
