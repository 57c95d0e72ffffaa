"""A run of training: epoch by epoch, the edges in turn, and resumable after any of them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from splitaudit.cluster.present import Cluster
from splitaudit.judging.site_summary import survey
from splitaudit.workflows.steps.starting import untrained
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, checked, digest_of, parse
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import DataSummary, Derived
from splitaudit_common.evidence.description import Plan
from splitaudit_common.evidence.version import Version
from splitaudit_common.files import write_atomically


class Training(Document):
    """Where `epochs` or `learning_rate` is not given, the method's own schedule decides."""

    method: str = "train"
    epochs: int | None = Field(None, ge=1)
    learning_rate: float | None = Field(None, gt=0)
    batch_size: ask.BatchSize = 128
    seed: ask.Seed = 0
    bn: Literal["frozen", "update", "recalibrate"] = "update"
    optimiser: Literal["adam", "sgd"] = "adam"
    momentum: float | None = Field(None, ge=0, lt=1)  # of SGD; by default 0.9
    weight_decay: float = Field(0.0, ge=0)
    random_crop: int = Field(0, ge=0, le=ask.MOST_SHIFT)
    flip: bool = False
    declare_clean: tuple[str, ...] = ()  # patterns of tensors that ignore the seed, but hold none of the data

    @model_validator(mode="after")
    def _momentum_is_sgds(self) -> "Training":
        if self.momentum is not None and self.optimiser != "sgd":
            raise ValueError("--momentum goes with --optimiser sgd")
        return self

    def steps(self) -> dict[str, Any]:
        """The fields of an Epoch that say how each step is taken, where they are not the defaults."""
        momentum = 0.9 if self.momentum is None else self.momentum
        sgd = {"rule": "sgd", "momentum": momentum} if self.optimiser == "sgd" else {}
        more = {"weight_decay": self.weight_decay, "shift": self.random_crop, "flip": self.flip}
        return sgd | {name: value for name, value in more.items() if value}


class _Run(Document):
    format: Literal[1]
    turns: int
    pair: ask.Pair
    latest: dict[str, str]  # the last state that each node made, which carries its optimiser
    loss: float | None = None
    superseded: dict[str, str] = Field(default_factory=dict)  # by the last turn, and perhaps not yet dropped


def _samples(data: DataSummary, part: str) -> int:
    return {"forget": data.forget, "retain": sum(data.train) - data.forget}.get(part, sum(data.train))


def plan_of(cluster: Cluster, method: str) -> Plan:
    offered = cluster.capabilities()
    for edge in cluster.edges:
        if method not in (known := offered[edge].methods):
            raise InputError(f"{edge} knows no method {method!r}. It has {listing(list(known), 20)}.")
    return known[method]


@dataclass(frozen=True)
class _Turn:
    """One edge's pass."""

    edge: str
    phase: str
    data: str
    share: float  # of the first learning rate


def _turns(plan: Plan, epochs: int, data: dict[str, DataSummary]) -> list[_Turn]:
    """Each epoch has the method's phases and then its main pass, and each of those the edges in turn."""
    turns = [_Turn(next(iter(data)), ask.SCALE, "", 1)] if plan.scales else []
    for epoch in range(epochs):
        passes = {name: each.data for name, each in plan.phases.items() if epoch < (each.epochs or epochs)}
        for phase, part in (passes | {"": plan.schedule.data}).items():
            share = (1 + math.cos(math.pi * epoch / epochs)) / 2
            turns += [_Turn(edge, phase, part, share) for edge in _holders(data, part)]
    return turns


def _holders(data: dict[str, DataSummary], part: str) -> list[str]:
    edges = [edge for edge, each in data.items() if _samples(each, part) > 1]
    if not edges:
        raise InputError(f"no edge has {part} data to train on")
    return edges


def _discard(cluster: Cluster, node: str, state: str) -> None:
    """Drops a state between two epochs, unless a version happens to use it."""
    if state not in cluster.fleet.registry().states:
        cluster.states.drop(node, state)


@dataclass
class TrainingRun:
    _cluster: Cluster
    _training: Training
    _forget: ask.Forget
    _plan: Plan
    _data: dict[str, DataSummary]
    _turns: list[_Turn]
    origin: ask.Pair
    _logits: bool  # the model ends in a softmax or the like, which a loss must look behind
    _path: Path
    _run: _Run

    @classmethod
    def prepare(
        cls, cluster: Cluster, start: Version | None, training: Training, forget: ask.Forget
    ) -> "TrainingRun":
        """Surveys the data, and takes up an interrupted run of the same training."""
        plan, data = plan_of(cluster, training.method), survey(cluster.evidence, cluster.edges, forget)
        schedule, offered = plan.schedule, cluster.capabilities()
        if training.steps() or training.declare_clean or plan != Plan(schedule=schedule):
            cluster.require_rules(2, "this way of training", "train without it")
        turns = _turns(plan, training.epochs or schedule.epochs, data)
        if not turns:
            raise InputError(f"{training.method} has no epochs of its own. Give --epochs.")
        if start is None or schedule.from_scratch:
            pair = untrained(
                cluster, turns[0].edge, training.seed, training.declare_clean, schedule.from_scratch
            )
        else:
            pair = start.pair(turns[0].edge)
        logits = bool(offered[SERVER].squashing) and all(each.rules > 1 for each in offered.values())
        digests = [each.digest() for each in data.values()]  # with what is excluded
        method = schedule if plan == Plan(schedule=schedule) else plan  # as the first release named its runs
        key = digest_of([pair.digest(), training.digest(), method.digest(), forget.digest(), digests])
        path, run = cluster.fleet.runs / f"{key}.json", _Run(format=1, turns=0, pair=pair, latest={})
        saved = parse(_Run, path.read_bytes(), path) if path.exists() else run
        if all(state in cluster.states.on.get(node, ()) for node, state in saved.latest.items()):
            run = saved
        return cls(cluster, training, forget, plan, data, turns, pair, logits, path, run)

    def _discard_superseded(self) -> None:
        for node, state in self._run.superseded.items():
            _discard(self._cluster, node, state)

    @property
    def loss(self) -> float | None:
        return self._run.loss

    def _take_gradients(self) -> None:
        """The server holds them under the lease only, so a run that resumes takes them again."""
        how = {"pair": self.origin, "method": self._training.method, "forget": self._forget}
        how |= {"batch_size": self._training.batch_size, "logits": self._logits}
        for name, wanted in self._plan.gradients.items():
            for edge in _holders(self._data, wanted.data):
                question = checked(ask.Gradients, edge=edge, name=name, squared=wanted.squared, **how)
                self._cluster.evidence.ask([(edge, question), (SERVER, question)], Derived)

    def _take(self, turn: _Turn) -> None:
        cluster, run, training, plan, edge = self._cluster, self._run, self._training, self._plan, turn.edge
        # Batches that hold forget samples would write them into the statistics, and fake a deletion.
        frozen = training.bn == "frozen" or (training.bn == "recalibrate" and turn.data != "retain")
        epoch = ask.Epoch(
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
            **training.steps(),
        )
        on_edge, on_server = cluster.evidence.ask([(edge, epoch), (SERVER, epoch)], Derived)
        made = {edge: on_edge.state, SERVER: on_server.state}
        for node, state in made.items():
            cluster.states.keep(node, state)
        pair = ask.Pair(edge=on_edge.state, server=on_server.state)
        old = {node: run.latest[node] for node, state in made.items() if run.latest.get(node, state) != state}
        latest, turns = run.latest | made, run.turns + 1
        self._run = _Run(format=1, turns=turns, pair=pair, latest=latest, loss=on_edge.loss, superseded=old)
        write_atomically(self._path, self._run.to_json())
        self._discard_superseded()
        if run.turns and run.pair.edge not in (run.latest.get(edge), pair.edge):
            _discard(cluster, edge, run.pair.edge)  # the copy that the edge before it handed on

    def train(self) -> Version:
        cluster, training = self._cluster, self._training
        self._discard_superseded()
        self._take_gradients()
        label = f"Training, {training.epochs or self._plan.schedule.epochs} epochs"
        for number in range(self._run.turns, len(self._turns)):
            with cluster.tasks.part_of(label, number, len(self._turns)):
                self._take(self._turns[number])
        if training.bn != "recalibrate":
            return Version.of(self._run.pair)
        edge = max(self._data, key=lambda name: _samples(self._data[name], "retain"))
        retain = ask.Calibration(forget=self._forget, part="retain", estimator="pooled", batch_size=128)
        question = ask.Recalibration(edge=edge, pair=self._run.pair, location="joint", calibration=retain)
        return Version.of(cluster.evidence.recalibrate([question])[0])

    def finish(self) -> None:
        """Once the result is registered, nothing is left to resume."""
        for node, state in self._run.latest.items():
            _discard(self._cluster, node, state)
        self._path.unlink(missing_ok=True)
