"""References are retrains without the data, which show how a model that never saw it behaves."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitaudit.cluster.session import Cluster
from splitaudit.judging.excerpts import traced
from splitaudit.judging.history import history
from splitaudit.judging.site_summary import survey
from splitaudit.training.earlier_deletions import check_succession
from splitaudit.training.run import Training, TrainingRun
from splitaudit.versions.exporting import export_version
from splitaudit.versions.finder import Finder, Model
from splitaudit.versions.registration import register
from splitaudit_common.documents import checked, digest_of
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.questions import Epoch, Forget, Initialise, Recalibration
from splitaudit_common.evidence.version import Version

logger = logging.getLogger("splitaudit.notes")
MOST = 32
FIRST_SEED = 1_000_000  # This is far from any seed that a claimed model is likely to have had.


def recipe_of(cluster: Cluster, version: Version) -> dict[str, Any] | None:
    """Returns the fields of Training, if the server's log shows that one run from a seed made `version`."""
    logs = traced(cluster.evidence, (), (), [version.server])
    steps = history(logs, "server", None, version.server, Forget()).steps
    questions = [step.fact.question if step.fact else None for step in steps]
    epochs = [question for question in questions if isinstance(question, Epoch)]
    one_run = [epoch.number for epoch in epochs] == list(range(len(epochs)))
    if not (
        epochs
        and one_run
        and isinstance(questions[0], Initialise)
        and epochs[0].method in ("train", "retrain")
    ):
        return None
    first, recalibrated = epochs[0], isinstance(questions[-1], Recalibration)
    return {
        "epochs": sum(epoch.edge == first.edge for epoch in epochs),
        "learning_rate": first.learning_rate,
        "batch_size": first.batch_size,
        "bn": "frozen" if first.freeze_buffers else "recalibrate" if recalibrated else "update",
        "optimiser": first.rule,
        "momentum": first.momentum if first.rule == "sgd" else None,
        "weight_decay": first.weight_decay,
        "random_crop": first.shift,
        "flip": first.flip,
    } | ({"parallel": True} if first.steps else {})


@dataclass(frozen=True)
class References:
    """Says which references a verification uses: those that are given, and those to be trained."""

    given: Sequence[Model] = ()
    count: int = 0  # This many are to be trained.
    # These fields of Training override the before-state's recipe.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Trained ones are also kept here as files, for a site that will be thrown away.
    folder: Path | None = None

    @classmethod
    def of(
        cls,
        given: Model | Sequence[Model] | None,
        count: int,
        settings: Mapping[str, Any],
        folder: Path | str | None,
    ) -> "References":
        models = [] if given is None else [given] if isinstance(given, str | Path) else list(given)
        if count < 0 or count + len(models) > MOST:
            raise InputError(f"there can be from 0 to {MOST} references")
        return cls(models, count, settings, None if folder is None else Path(folder))

    def find(self, find: Finder, before: Version | None, forget: Forget) -> list[Version]:
        versions = [find(model, (), forget.classes) for model in self.given]
        if not self.count:
            return versions
        cluster = find.cluster
        if before is None:
            raise InputError("--references needs --before, without which nothing can pass")
        if absent := [*cluster.away, *cluster.left_out]:
            fault = NodeError if cluster.away else InputError
            raise fault(f"references are trained on every edge's data, and {absent[0]} is not taking part")
        registry, data = cluster.fleet.registry(), survey(cluster.evidence, cluster.edges, forget)
        if (known := registry.versions.get(before.digest())) and not registry.is_settled(before.digest()):
            check_succession(registry, known.claim, forget, data, everyone=True)
        recipe = recipe_of(cluster, before)
        if recipe is None and not self.settings.keys() - {"seed", "declare_clean"}:
            logger.warning(
                "No log says how the before-state was trained, so the references get the default schedule. "
                "Give --epochs, --learning-rate and the like to match it."
            )
        settings = {"bn": "recalibrate", **(recipe or {}), **self.settings, "method": "retrain"}
        if settings.get("optimiser") != "sgd":
            settings["momentum"] = self.settings.get("momentum")
        first = FIRST_SEED + settings.pop("seed", 0) * MOST
        for number in range(self.count):
            with cluster.tasks.part_of(f"Training {self.count} references", number, self.count):
                training = checked(Training, seed=(first + number) % 2**32, **settings)
                versions.append(self._retrain(find, training, forget))
        return versions

    def _retrain(self, find: Finder, training: Training, forget: Forget) -> Version:
        """Trains a reference, or returns one that was kept from an earlier claim on the same data."""
        cluster, run = find.cluster, TrainingRun.prepare(find.cluster, None, training, forget)
        data = [
            (summary.train_digest, summary.train)
            for summary in survey(cluster.evidence, cluster.edges, forget).values()
        ]
        # The digest of a list of records differs from site to site, so the data that is left stands for it.
        left_out = list(run.recipe.rosters.values()) if forget.records else forget.digest()
        key = digest_of([run.origin.digest(), training.digest(), left_out, data])[:16]
        origin, file = f"reference {key}", self.folder and self.folder / f"{key}.safetensors"
        for known in cluster.fleet.registry().kept_versions.values():
            if known.origin == origin:
                return known.version
        if file and file.exists():
            logger.warning(f"Using the reference {file}.")
            return find(file)
        version = run.train()
        register(cluster, version, origin, None, *find.heritage(None), run.recipe)
        run.finish()
        if file:
            export_version(cluster, version, file)
            logger.warning(f"Kept a reference as {file}. It was trained on your retained data.")
        return version
