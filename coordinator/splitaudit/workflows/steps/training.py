"""A run of training: epoch by epoch, the edges in turn, and resumable after any of them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from splitaudit.cluster.present import Cluster
from splitaudit.judging.evidence import BOTH, node_of
from splitaudit.judging.site_summary import survey
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, digest_of, parse
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import DataSummary, Derived
from splitaudit_common.evidence.description import Schedule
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


class _Run(Document):
    format: Literal[1]
    turns: int
    pair: ask.Pair
    latest: dict[str, str]  # the last state that each node made, which carries its optimiser
    loss: float | None = None
    superseded: dict[str, str] = Field(default_factory=dict)  # by the last turn, and perhaps not yet dropped


def _samples(data: DataSummary, part: str) -> int:
    return {"forget": data.forget, "retain": sum(data.train) - data.forget}.get(part, sum(data.train))


def schedule_of(cluster: Cluster, method: str) -> Schedule:
    for edge in cluster.edges:
        known = cluster.descriptions[edge].methods
        if method not in known:
            raise InputError(f"{edge} knows no method {method!r}. It has {listing(list(known), 20)}.")
    return known[method]


def _discard(cluster: Cluster, node: str, state: str) -> None:
    """Drops a state between two epochs, unless a version happens to use it."""
    if state not in cluster.fleet.registry().states:
        cluster.states.drop(node, state)


@dataclass
class TrainingRun:
    _cluster: Cluster
    _training: Training
    _forget: ask.Forget
    _schedule: Schedule
    _data: dict[str, DataSummary]
    _edges: list[str]  # those that have something to train on
    _path: Path
    _run: _Run

    @classmethod
    def prepare(
        cls, cluster: Cluster, start: Version | None, training: Training, forget: ask.Forget
    ) -> "TrainingRun":
        """Surveys the data, and takes up an interrupted run of the same training."""
        schedule = schedule_of(cluster, training.method)
        data = survey(cluster.evidence, cluster.edges, forget)
        edges = [edge for edge, each in data.items() if _samples(each, schedule.data) > 1]
        if not edges:
            raise InputError(f"no edge has {schedule.data} data for {training.method} to train on")
        if start is None or schedule.from_scratch:
            seeded = [(node_of(side, edges[0]), ask.Initialise(seed=training.seed)) for side in BOTH]
            edge, server = cluster.evidence.ask(seeded, Derived)
            pair = ask.Pair(edge=edge.state, server=server.state)
        else:
            pair = start.pair(edges[0])
        digests = [each.digest() for each in data.values()]  # with what is excluded
        key = digest_of([pair.digest(), training.digest(), schedule.digest(), forget.digest(), digests])
        path, run = cluster.fleet.runs / f"{key}.json", _Run(format=1, turns=0, pair=pair, latest={})
        saved = parse(_Run, path.read_bytes(), path) if path.exists() else run
        if all(state in cluster.states.on.get(node, ()) for node, state in saved.latest.items()):
            run = saved
        return cls(cluster, training, forget, schedule, data, edges, path, run)

    def _discard_superseded(self) -> None:
        for node, state in self._run.superseded.items():
            _discard(self._cluster, node, state)

    @property
    def loss(self) -> float | None:
        return self._run.loss

    def _turn(self, edge: str, rate: float) -> None:
        cluster, run, training = self._cluster, self._run, self._training
        # Batches that hold forget samples would write them into the statistics, and fake a deletion.
        frozen = training.bn == "frozen" or (training.bn == "recalibrate" and self._schedule.data != "retain")
        epoch = ask.Epoch(
            edge=edge,
            pair=run.pair,
            method=training.method,
            forget=self._forget,
            number=run.turns,
            seed=training.seed,
            batch_size=training.batch_size,
            learning_rate=rate,
            freeze_buffers=frozen and not (self._schedule.from_scratch and training.bn != "frozen"),
            edge_optimiser=run.latest.get(edge, ""),
            server_optimiser=run.latest.get(SERVER, ""),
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
        epochs = training.epochs or self._schedule.epochs
        peak = training.learning_rate or self._schedule.learning_rate
        self._discard_superseded()
        for turn in range(self._run.turns, epochs * len(self._edges)):
            epoch, position = divmod(turn, len(self._edges))
            with cluster.tasks.part_of(f"Training, {epochs} epochs", turn, epochs * len(self._edges)):
                self._turn(self._edges[position], peak * (1 + math.cos(math.pi * epoch / epochs)) / 2)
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
