"""Works out from a job's request the things that both its ends must agree on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from splitaudit_common.evidence.answers import Fact
from splitaudit_common.evidence.questions import SIDES, Count, Pair, Recalibration, Tune
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.states.state import State


def job_id(request: bytes) -> str:
    """Names a job by the bytes of its request, so that the edge can tell the server which job it drives."""
    return hashlib.sha256(request).hexdigest()


@dataclass(frozen=True)
class Feed:
    """A feed is one stream of activations, made by one edge state and read by some server states."""

    edge: str
    updating: bool  # The edge's running statistics are being estimated anew.
    servers: tuple[str, ...]


def _feeds(rows: Sequence[tuple[str, bool, str | None]]) -> list[Feed]:
    """Groups rows of (edge state, whether it is recalibrated, server state) into as few feeds as possible."""
    readers: dict[tuple[str, bool], dict[str, None]] = {}
    for edge, updating, server in rows:
        readers.setdefault((edge, updating), {}).update({server: None} if server else {})
    return [Feed(edge, updating, tuple(servers)) for (edge, updating), servers in readers.items()]


def calibration_feeds(questions: Sequence[Recalibration]) -> list[Feed]:
    """Returns a job's feeds. Edge-only and joint recalibration share one, since they give the same Bc."""
    return _feeds(
        [
            (
                q.pair.edge,
                "edge" in SIDES[q.location],
                q.pair.server if "server" in SIDES[q.location] else None,
            )
            for q in questions
        ]
    )


def feed_of(question: Recalibration, feeds: Sequence[Feed]) -> int:
    key = (question.pair.edge, "edge" in SIDES[question.location])
    return [(feed.edge, feed.updating) for feed in feeds].index(key)


def evaluation_feeds(questions: Sequence[Count]) -> list[Feed]:
    return _feeds([(pair.edge, False, pair.server) for question in questions for pair in question.pairs])


def footprint_readers(feed: Feed, questions: Sequence[Count]) -> list[str]:
    """Returns those of the feed's server states that send back their features as well as their scores."""
    wanted = {question.pair for question in questions if question.footprint}
    return [server for server in feed.servers if Pair(edge=feed.edge, server=server) in wanted]


def keep_tuned(lease: Lease, state: State, parent: str, fact: Fact) -> None:
    assert isinstance(fact.question, Tune)
    if state.id != parent:  # A half with no weights to train has learnt nothing.
        lease.add(Scratch(state, "derive", parent, fact, relearnt=fact.question.erased > 0))
