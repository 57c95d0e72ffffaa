"""This is the edge's end of an evaluation job, in which one pass over the data answers every question."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Fact, FieldCounts, Membership, Tally
from splitaudit_common.evidence.questions import Count, Pair
from splitaudit_common.node.jobs import evaluation_feeds, footprint_readers
from splitaudit_common.node.service import Work, progress
from splitaudit_common.rpc.v1.node_pb2 import JobEvent, Packet
from splitaudit_common.states.tensors import AnyTensor, as_numbers
from splitaudit_edge import counting
from splitaudit_edge.batching import in_order, shuffled
from splitaudit_edge.data.source import Array
from splitaudit_edge.driving import Driver
from splitaudit_edge.footprints import footprints
from splitaudit_edge.leaning import NOTHING, Outputs, mark_sums, parts_to_read
from splitaudit_edge.marks import Direction
from splitaudit_edge.splits import DecodedSplit

PROBE_SAMPLES = 3000
# A sink is given a pair, what the server returned for it, and the labels of that batch.
Sink = Callable[[Pair, Array, Array], None]


class _Part(NamedTuple):
    """Names some samples to stream, and what is to be done with the replies."""

    split: DecodedSplit
    rows: Array
    sinks: Sequence[Sink]
    mark: Direction = 0


class _Collected:
    """Collects one small value for each sample and pair, so that the outputs need not be kept."""

    def __init__(self, reduce: Callable[[Pair, Array, Array], Array]) -> None:
        self._reduce = reduce
        self._parts: dict[Pair, list[Array]] = {}

    def __call__(self, pair: Pair, outputs: Array, labels: Array) -> None:
        self._parts.setdefault(pair, []).append(self._reduce(pair, outputs, labels))

    def __getitem__(self, pair: Pair) -> Array:
        return np.concatenate(self._parts[pair])


def _odds_and_hits() -> tuple[_Collected, _Collected]:
    odds = _Collected(lambda _, scores, labels: counting.log_odds(scores, labels))
    return odds, _Collected(lambda _, scores, labels: counting.predictions(scores) == labels)


def evaluate(driver: Driver, questions: list[Count]) -> Work:
    return Evaluation(driver, questions).run()


class Evaluation:
    """Streams the data through every pair that the questions name, and counts the answers."""

    def __init__(self, driver: Driver, questions: list[Count]) -> None:
        node, data, job = driver.node, driver.data, driver.job
        self._runtime, self._data, self._driver = node.runtime, data, driver
        self._questions, self._forget = questions, questions[0].forget
        erased = data.erased(self._forget, job.lease)
        self._usable = data.usable(self._forget, erased)
        self._erased = erased & self._usable
        self._classes = len(node.runtime.config.classes)
        self._feeds = evaluation_feeds(questions)
        self._readers = [footprint_readers(feed, questions) for feed in self._feeds]
        self._features: dict[Pair, list[Array]] = {}
        states = [node.state(feed.edge, job.lease, measuring=True) for feed in self._feeds]
        self._forward = node.runtime.evaluator(states, job.may_fold)

    def run(self) -> Work:
        measures = {"accuracy": self._accuracy, "probe": self._probe, "field": self._field}
        measures |= {"membership": self._membership, "tails": self._membership, "marks": self._marks}
        return measures[self._questions[0].measure]()

    def _deliver(self, feed: int, labels: Array, sinks: Sequence[Sink], reply: list[AnyTensor]) -> None:
        scores, *features = (as_numbers(tensor).astype(np.float32, copy=False) for tensor in reply)
        for server, outputs in zip(self._feeds[feed].servers, scores, strict=True):
            for sink in sinks:
                sink(Pair(edge=self._feeds[feed].edge, server=server), outputs, labels)
        for server, read in zip(self._readers[feed], features[0], strict=True) if features else ():
            self._features.setdefault(Pair(edge=self._feeds[feed].edge, server=server), []).append(read)

    def _stream(self, *parts: _Part) -> Generator[JobEvent, None, None]:
        size = self._runtime.evaluation_batch
        batches = [part._replace(rows=batch) for part in parts for batch in in_order(part.rows, size)]
        with self._driver.driving(batches=len(batches)) as drive:
            for number, (split, rows, sinks, mark) in enumerate(batches):
                for feed, outputs in self._forward([self._data.inputs(split, rows, mark=mark)]):
                    on_reply = partial(self._deliver, feed, split.labels[rows], sinks)
                    drive.send(Packet.Batch(number=number, feed=feed), outputs, on_reply)
                yield progress(number + 1, len(batches))

    def _tally(self, predicted: _Collected, question: Count) -> Tally:
        pairs = (question.before, question.after, question.pair)
        tally = counting.tally(self._data.test.labels, self._classes, *(predicted[pair] for pair in pairs))
        return counting.focused(tally, question.focus) if question.focus else tally

    def _accuracy(self) -> Work:
        test, forgotten = self._data.test, self._forget.classes
        predicted = _Collected(lambda _, scores, __: counting.predictions(scores))
        margins = _Collected(lambda _, scores, __: counting.margins(scores, forgotten))
        yield from self._stream(
            _Part(test, np.arange(len(test)), [predicted, margins] if forgotten else [predicted])
        )
        headless = [np.empty((len(test), 0))]
        measured = {
            pair: footprints(np.concatenate(self._features.pop(pair, headless)), test.labels)
            for pair in {question.pair for question in self._questions if question.footprint}
        }
        facts = []
        for question in self._questions:
            tally = self._tally(predicted, question)
            if question.footprint:
                tally = tally.model_copy(update={"footprints": measured[question.pair]})
            if forgotten:
                raised = counting.unmuted(
                    test.labels, forgotten, predicted[question.before], margins[question.pair]
                )
                tally = tally.model_copy(update={"unmuted": raised})
            facts.append(Fact(question=question, answer=tally))
        return facts

    def _probe(self) -> Work:
        if self._runtime.library != "torch":
            raise InputError("a probe is fitted by gradients, and an edge on ONNX Runtime has none")
        from splitaudit_edge.probing import Probe

        train, test = self._data.train, self._data.test
        rows = np.sort(shuffled(np.flatnonzero(self._usable), 0)[:PROBE_SAMPLES])
        features = _Collected(lambda _, outputs, __: outputs)
        probes: dict[Pair, Probe] = {}

        def predict(pair: Pair, outputs: Array, _: Array) -> Array:
            # Replies come in order, so all training features are here by the first test batch.
            if pair not in probes:
                probes[pair] = Probe(features[pair], train.labels[rows], self._classes)
            return counting.predictions(probes[pair].scores(outputs))

        predicted = _Collected(predict)
        yield from self._stream(
            _Part(train, rows, [features]), _Part(test, np.arange(len(test)), [predicted])
        )
        return [
            Fact(question=question, answer=self._tally(predicted, question)) for question in self._questions
        ]

    def _membership(self) -> Work:
        train, test = self._data.train, self._data.test
        detailed = self._questions[0].measure == "tails"
        erased, tested = (
            np.bincount(group, minlength=self._classes) for group in (train.labels[self._erased], test.labels)
        )
        # A variance needs two test samples in a class, and two records. Rules 1 want two in each class.
        usable = (erased > (0 if detailed else 1)) & (tested > 1)
        members = np.flatnonzero(self._erased & usable[train.labels])
        outsiders = np.flatnonzero(usable[test.labels])
        if len(members) < 2:
            nothing = Membership(members=0, outsiders=0, auc=0.5, variance=1, covariance_with_after=0)
            yield from self._stream()
            return [Fact(question=question, answer=nothing) for question in self._questions]
        odds, right = _odds_and_hits()
        yield from self._stream(_Part(train, members, [odds, right]), _Part(test, outsiders, [odds]))
        labels = np.concatenate([train.labels[members], test.labels[outsiders]])
        member = np.arange(len(labels)) < len(members)

        def signal(pair: Pair, references: Sequence[Pair]) -> Array:
            if any(np.isnan(odds[model]).any() for model in (pair, *references)):
                raise InputError("a model gives NaN scores, so its losses cannot be compared")
            if not references:
                return odds[pair]
            usual: Array = np.mean([odds[model] for model in references], 0)
            values = counting.residuals(odds[pair], usual) if detailed else odds[pair] - usual
            if np.isnan(values).any():
                raise InputError("a model gives infinite scores, so its losses cannot be compared")
            return values

        facts = []
        for question in self._questions:
            own, after = (signal(pair, question.references) for pair in (question.pair, question.after))
            more = {
                "right": int(right[question.pair].sum()),
                "distribution": counting.distribution(labels, member, own) if detailed else None,
            }
            answer = counting.membership(labels, member, own, after).model_copy(update=more)
            facts.append(Fact(question=question, answer=answer))
        return facts

    def _marks(self) -> Work:
        data = self._data
        rows = data.marked_rows(self._forget, (), self._driver.job.lease) if data.marks else np.arange(0)
        if not len(rows):
            yield from self._stream()
            return [Fact(question=question, answer=NOTHING) for question in self._questions]
        scores = _Collected(lambda _, outputs, __: outputs)
        yield from self._stream(
            *(_Part(split, part, [scores], mark) for split, part, mark in parts_to_read(data, rows))
        )
        facts, labels = [], data.train.labels[rows]
        for question in self._questions:
            features = self._features.get(question.pair)
            outputs = Outputs(scores[question.pair], np.concatenate(features) if features else None)
            chosen = np.isin(labels, question.focus or labels)
            facts.append(Fact(question=question, answer=mark_sums(data, rows, chosen, outputs)))
        return facts

    def _field(self) -> Work:
        train, test = self._data.train, self._data.test
        forget, retain = np.flatnonzero(self._erased), np.flatnonzero(self._usable & ~self._erased)
        held_out = np.flatnonzero(~np.isin(test.labels, self._forget.classes))
        if not (len(retain) and len(held_out)):
            raise InputError("it has no retain or no test samples, to fit an attack on")
        odds, right = _odds_and_hits()
        parts = ((train, forget), (train, retain), (test, held_out))
        yield from self._stream(*(_Part(split, rows, [odds, right]) for split, rows in parts))
        facts, ends = [], [len(forget), len(forget) + len(retain)]
        for question in self._questions:
            hits = [(int(correct.sum()), len(correct)) for correct in np.split(right[question.pair], ends)]
            unseen = counting.taken_for_unseen(*np.split(odds[question.pair], ends)), len(forget)
            counts = FieldCounts(forget=hits[0], retain=hits[1], test=hits[2], unseen=unseen)
            facts.append(Fact(question=question, answer=counts))
        return facts
