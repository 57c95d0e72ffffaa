"""Trains epoch by epoch, with the edges in turn or together, and can resume after any turn."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, model_validator

from splitaudit.cluster.classes import classes_to_train
from splitaudit.cluster.session import Cluster
from splitaudit.training.turns import (
    Rosters,
    Turn,
    holders,
    platforms_of,
    samples_in,
    steps_of,
    todays_rosters,
    turns_of,
)
from splitaudit.training.untrained import untrained
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, added, checked, digest_of
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import Derived, FrozenPart
from splitaudit_common.evidence.description import Capabilities, Plan
from splitaudit_common.evidence.version import Recipe, Version


class Training(Document):
    """Where `epochs` or `learning_rate` is not given, the method's own schedule decides."""

    method: str = "train"
    epochs: int | None = Field(None, ge=1)
    learning_rate: float | None = Field(None, gt=0)
    batch_size: ask.BatchSize = 128
    seed: ask.Seed = 0
    bn: Literal["frozen", "update", "recalibrate"] = "update"
    optimiser: Literal["adam", "sgd"] = "adam"
    momentum: float | None = Field(None, ge=0, lt=1)  # This is for SGD only, and is 0.9 by default.
    weight_decay: float = Field(0.0, ge=0)
    random_crop: int = Field(0, ge=0, le=ask.MOST_SHIFT)
    flip: bool = False
    # These patterns name tensors that ignore the seed, but hold none of the data.
    declare_clean: tuple[str, ...] = ()
    freeze: str = ""  # This is the last layer that stays as it is.
    parallel: bool = added(False)  # The edges work at once, and share each batch.
    added_classes: tuple[str, ...] = added(())  # `prepare` sets this, so that a recipe has it.
    constants: dict[str, float] = added({})  # These replace the method's own, such as SSD's `selection`.

    @model_validator(mode="after")
    def _momentum_is_sgds(self) -> "Training":
        if self.momentum is not None and self.optimiser != "sgd":
            raise ValueError("--momentum goes with --optimiser sgd")
        return self

    def steps(self) -> dict[str, Any]:
        """Returns the fields of an Epoch that say how each step is taken, where they are not the defaults."""
        momentum = 0.9 if self.momentum is None else self.momentum
        sgd = {"rule": "sgd", "momentum": momentum} if self.optimiser == "sgd" else {}
        more = {"weight_decay": self.weight_decay, "shift": self.random_crop, "flip": self.flip}
        return sgd | {name: value for name, value in more.items() if value}


class _Run(Document):
    format: Literal[1]
    turns: int
    pair: ask.Pair
    latest: dict[str, str]  # This is the last state that each node made, which carries its optimiser.
    loss: float | None = None
    # The last turn replaced these states, which may not have been dropped yet.
    superseded: dict[str, str] = Field(default_factory=dict)


def trainers(cluster: Cluster) -> tuple[str, ...]:
    """Returns the edges at hand that can take gradients."""
    return tuple(
        edge for edge in cluster.edges if cluster.attestation.nodes[edge].measurement.takes_gradients
    )


def plan_of(cluster: Cluster, method: str) -> Plan:
    offered = cluster.capabilities()
    if not cluster.attestation.nodes[SERVER].measurement.takes_gradients:
        raise InputError("training needs gradients, and a model from an ONNX file has none")
    edges = trainers(cluster)
    if (unable := [edge for edge in cluster.edges if edge not in edges]) and (cluster.everyone or not edges):
        others = ", or add --skip-away to go on with the other edges" if edges else ""
        raise InputError(
            f"training needs gradients, which {listing(unable)} cannot take on ONNX Runtime. "
            f"Use `train --solve`{others}."
        )
    for edge in edges:
        if method not in (known := offered[edge].methods):
            raise InputError(f"{edge} knows no method {method!r}. It has {listing(list(known), 20)}.")
    return known[method]


def discard(cluster: Cluster, node: str, state: str) -> None:
    """Drops a state between two epochs, unless a version happens to use it."""
    if state not in cluster.fleet.registry().states:
        cluster.states.drop(node, state)


def _frozen(cluster: Cluster, pair: ask.Pair, edge: str, training: Training) -> ask.Frozen:
    asked = [(edge, ask.Freeze(state=pair.edge, layer=training.freeze))]
    asked.append((SERVER, ask.Freeze(state=pair.server, layer=training.freeze)))
    on_edge, on_server = cluster.evidence.ask(asked, FrozenPart)
    cached = on_edge.cacheable and on_server.cacheable and not (training.random_crop or training.flip)
    return ask.Frozen(layer=training.freeze, edge=on_edge.tensors, server=on_server.tensors, cached=cached)


def _for_marked_data(cluster: Cluster, offered: Mapping[str, Capabilities], training: Training) -> Training:
    """Has a training on marked samples end with a recalibration, since what is served has no marks.

    Statistics of marked samples cost over a point of accuracy on CIFAR-10.
    """
    has_statistics = any(node.measurement.statistics for node in cluster.attestation.nodes.values())
    is_plain = (training.method, training.bn) == ("train", "update") and not (
        training.freeze or training.parallel
    )
    is_marked = any(node.marks for node in offered.values())
    return training.replacing(bn="recalibrate") if has_statistics and is_plain and is_marked else training


def _check_possible(training: Training, plain: bool, start: Version | None) -> None:
    if training.freeze and (start is None or not plain or training.bn == "recalibrate"):
        raise InputError(
            "--freeze is for plain training that starts from --base or --from. A version's frozen part is "
            "kept in training from it, unless you give --freeze ''."
        )
    if training.parallel and not plain:
        raise InputError(f"{training.method} has phases, gradients or a teacher, so leave --parallel out")


@dataclass
class TrainingRun:
    """Carries out one training turn by turn, and saves its place after each."""

    _cluster: Cluster
    _training: Training
    _forget: ask.Forget
    _plan: Plan
    _rosters: Rosters
    _turns: list[Turn]
    origin: ask.Pair
    _logits: bool  # The model ends in a softmax or the like, which a loss must look behind.
    _frozen: ask.Frozen | None
    recipe: Recipe
    _key: str  # The run's progress is saved under this.
    _run: _Run

    @classmethod
    def prepare(
        cls,
        cluster: Cluster,
        start: Version | None,
        training: Training,
        forget: ask.Forget,
        rosters: Rosters | None = None,
        clean: bool = False,
        learn_new_classes: bool = False,
    ) -> "TrainingRun":
        """Takes up an interrupted run of the same training. By default it reads today's data.

        With `clean`, a start from a seed must be one. Without `learn_new_classes`, the model has the
        classes of the live version.
        """
        plan, offered = plan_of(cluster, training.method), cluster.capabilities()
        schedule, plain = plan.schedule, plan == Plan(schedule=plan.schedule)
        start = None if schedule.from_scratch else start
        _check_possible(training, plain, start)
        if unknown := sorted(training.constants.keys() - plan.constants.keys()):
            known = listing(list(plan.constants)) or "none"
            raise InputError(f"{training.method} has no constant {unknown[0]!r:.40}. It has {known}.")
        if rosters is None:
            passes = (*plan.phases.values(), *plan.gradients.values())
            parts = {schedule.data, *(extra.data for extra in passes)}
            classes = classes_to_train(cluster, start) if learn_new_classes else cluster.live_added_classes
            training = _for_marked_data(cluster, offered, training).replacing(added_classes=classes)
            part: ask.Part = "retain" if parts == {"retain"} else "all"
            # A batch's squared gradient depends on what shares the batch. SSD's authors sort by class.
            by_class = any(gradient.squared for gradient in plan.gradients.values())
            rosters = todays_rosters(cluster, trainers(cluster), forget, part, classes, by_class)
        turns = turns_of(plan, training.epochs or schedule.epochs, rosters, training.parallel)
        if not turns:
            raise InputError(f"{training.method} has no epochs of its own. Give --epochs.")
        first = turns[0].edges[0]
        if start is None:
            pair = untrained(
                cluster, first, training.seed, training.declare_clean, clean or schedule.from_scratch
            )
        else:
            pair = start.pair(first)
        logits = bool(offered[SERVER].squashing)
        frozen = _frozen(cluster, pair, first, training) if training.freeze else None
        read = {
            edge: taken.roster
            for edge, taken in rosters.items()
            if taken.roster and (taken.samples > 1 or edge == first)
        }
        settled = {
            "epochs": training.epochs or schedule.epochs or None,
            "learning_rate": training.learning_rate or schedule.learning_rate,
        }
        recipe = Recipe(
            format=1,
            kind="train",
            parent=start.digest() if start else "",
            settings=training.model_dump(mode="json") | settled,
            rosters=read,
            platforms=platforms_of(cluster, list(read)),
        )
        key = digest_of(
            [
                pair.digest(),
                training.digest(),
                (schedule if plain else plan).digest(),
                forget.digest(),
                [recipe.digest()],
            ]
        )
        run = _Run(format=1, turns=0, pair=pair, latest={})
        saved = cluster.fleet.database.runs.get(_Run, key) or run
        if all(state in cluster.states.on.get(node, ()) for node, state in saved.latest.items()):
            run = saved
        return cls(
            cluster,
            training,
            forget,
            plan,
            rosters,
            turns,
            pair,
            logits,
            frozen,
            recipe,
            key,
            run,
        )

    @property
    def epochs(self) -> int:
        return self._training.epochs or self._plan.schedule.epochs

    def _roster(self, edge: str) -> str:
        return self._rosters[edge].roster or ""

    def _discard_superseded(self) -> None:
        for node, state in self._run.superseded.items():
            discard(self._cluster, node, state)

    @property
    def loss(self) -> float | None:
        return self._run.loss

    def _take_gradients(self) -> None:
        """Has the edges sum the gradients that the method needs.

        The server holds them under the lease only, so a run that resumes takes them again.
        """
        options = {"pair": self.origin, "method": self._training.method, "forget": self._forget}
        options |= {"batch_size": self._training.batch_size, "logits": self._logits}
        for name, wanted in self._plan.gradients.items():
            for edge in holders(self._rosters, wanted.data):
                question = checked(
                    ask.Gradients,
                    edge=edge,
                    name=name,
                    squared=wanted.squared,
                    roster=self._roster(edge),
                    **options,
                )
                self._cluster.evidence.ask([(edge, question), (SERVER, question)], Derived)

    def _cache_frozen(self) -> None:
        if (frozen := self._frozen) and frozen.cached:
            edges = dict.fromkeys(edge for turn in self._turns for edge in turn.edges)
            asked = [
                (edge, ask.Embed(edge=edge, pair=self.origin, frozen=frozen, roster=self._roster(edge)))
                for edge in edges
            ]
            self._cluster.evidence.ask(asked, Derived)

    def _epoch(self, turn: Turn, edge: str) -> ask.Epoch:
        run, training, plan, together = self._run, self._training, self._plan, len(turn.edges) > 1
        sources = turn.edges if together else self.recipe.rosters if plan.gradients else ()
        # Batches that hold forget samples would write them into the statistics, and fake a deletion.
        frozen = training.bn == "frozen" or (training.bn == "recalibrate" and turn.data != "retain")
        return ask.Epoch(
            edge=edge,
            pair=run.pair,
            method=training.method,
            forget=self._forget,
            number=run.turns,
            seed=training.seed,
            batch_size=training.batch_size,
            learning_rate=(training.learning_rate or plan.schedule.learning_rate) * turn.share,
            freeze_buffers=frozen and not (plan.schedule.from_scratch and training.bn != "frozen"),
            edge_optimiser=run.latest.get(edge, ""),
            server_optimiser=run.latest.get(SERVER, ""),
            logits=self._logits,
            phase=turn.phase,
            origin=self.origin if plan.teacher or plan.gradients else None,
            teacher=plan.teacher,
            roster=self._roster(edge),
            sources=tuple(ask.Source(edge=name, roster=self._roster(name)) for name in sources),
            steps=steps_of(turn, self._rosters, training.batch_size) if together else 0,
            frozen=self._frozen,
            added_classes=training.added_classes,
            constants=tuple(sorted(training.constants.items())),
            **training.steps(),
        )

    def _take(self, turn: Turn) -> None:
        """Takes one turn, and saves the run's place.

        Edges that train together make the same half but for rounding, so the first one's is taken.
        """
        cluster, run, first = self._cluster, self._run, turn.edges[0]
        asked = [(edge, self._epoch(turn, edge)) for edge in turn.edges]
        *on_edges, on_server = cluster.evidence.ask([*asked, (SERVER, asked[0][1])], Derived)
        made = {edge: answer.state for edge, answer in zip(turn.edges, on_edges, strict=True)}
        made[SERVER] = on_server.state
        cluster.tasks.each(lambda node: cluster.states.keep(node, made[node]), list(made))
        pair = ask.Pair(edge=made[first], server=on_server.state)
        losses = [(answer.loss, answer.samples) for answer in on_edges if answer.loss is not None]
        total = sum(samples for _, samples in losses)
        loss = sum(edge_loss * samples / total for edge_loss, samples in losses) if losses else None
        old = {node: run.latest[node] for node, state in made.items() if run.latest.get(node, state) != state}
        latest, turns = run.latest | made, run.turns + 1
        self._run = _Run(format=1, turns=turns, pair=pair, latest=latest, loss=loss, superseded=old)
        cluster.fleet.database.runs.put(self._key, self._run)
        self._discard_superseded()
        for edge in turn.edges if run.turns else ():
            if run.pair.edge not in (run.latest.get(edge), made[edge], pair.edge):
                # This is the copy that another edge handed on.
                discard(cluster, edge, run.pair.edge)

    def train(self) -> Version:
        cluster, training = self._cluster, self._training
        self._discard_superseded()
        self._take_gradients()
        self._cache_frozen()
        label = f"Training, {self.epochs} epochs"
        for number in range(self._run.turns, len(self._turns)):
            with cluster.tasks.part_of(label, number, len(self._turns)):
                self._take(self._turns[number])
        if training.bn != "recalibrate":
            return Version.of(self._run.pair)
        edge = max(self._rosters, key=lambda name: samples_in(self._rosters[name], "retain"))
        retain = ask.Calibration(
            forget=self._forget, part="retain", estimator="pooled", batch_size=128, roster=self._roster(edge)
        )
        question = ask.Recalibration(edge=edge, pair=self._run.pair, location="joint", calibration=retain)
        return Version.of(cluster.evidence.recalibrate([question])[0])

    def finish(self, spare: Collection[str] = ()) -> None:
        """Drops what was kept for resuming. Call it once the result is registered."""
        for node, state in self._run.latest.items():
            if state not in spare:
                discard(self._cluster, node, state)
        self._cluster.fleet.database.forget_run(self._key)
