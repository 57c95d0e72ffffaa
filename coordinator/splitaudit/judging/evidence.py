"""`Evidence` holds the nodes' signed answers, and looks each one up by its question.

Every verdict is a function of this lookup. On a live site a missing answer is fetched from the nodes; in the
offline check of a record it is an error. So both run the very same code.
"""

from collections.abc import Callable, Container, Sequence
from datetime import datetime
from typing import TypeVar

from splitaudit_common.config import SERVER, Side
from splitaudit_common.documents import digest_of, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import (
    TESTIMONY_TYPE,
    Answer,
    Derived,
    Drift,
    Excerpt,
    Testimony,
    Vouched,
)
from splitaudit_common.evidence.questions import SIDES, Attest, Compare, Count, Pair, Question, Recalibration
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.signing import Signed, open_signed
from splitaudit_common.identity.tpm import check_quote
from splitaudit_common.identity.trust import Trusted

A = TypeVar("A")
T = TypeVar("T")
Asked = tuple[str, Question]  # This is a node's name, and what the node is asked.
Drifts = tuple[Drift, Drift]  # The edge's comes first, and then the server's.
BOTH: tuple[Side, Side] = ("edge", "server")


def node_of(side: Side, edge: str) -> str:
    return edge if side == "edge" else SERVER


def open_testimony(
    signed: Signed, ca: Trusted, nonce: str | None, attestation_nonce: str, moment: datetime
) -> Testimony:
    """Checks who signed a testimony and for which command, and returns its content.

    If `nonce` is None, the testimony may be of any age, but it may not hold an attestation.
    """
    holder, payload = open_signed(signed, TESTIMONY_TYPE, ca, moment)
    testimony = parse(Testimony, payload, f"the testimony of {holder.name}", IntegrityError)
    # This stops an edge, or the coordinator, from signing as the server or as another edge.
    if holder != Holder(testimony.node, testimony.role) or (
        holder.name == SERVER and holder.role != "server"
    ):
        raise IntegrityError(f"{holder.name}, in the role {holder.role}, signed as {testimony.node}")
    # This stops an old answer from being replayed.
    attests = any(isinstance(fact.question, Attest) for fact in testimony.facts)
    if testimony.nonce != (attestation_nonce if attests else nonce or testimony.nonce):
        raise IntegrityError(
            f"an answer of {holder.name} was signed for another nonce or question, so it is a replay"
        )
    if signed.quote:
        check_quote(signed.quote, payload, holder, ca, moment)
    return testimony


class Evidence:
    """Holds the answers whose signatures have been checked. A live site overrides `fetch` and `each`."""

    def __init__(self, ca: Trusted, nonce: str) -> None:
        self.ca, self.nonce = ca, nonce
        self.question = ""  # This is the digest of the question that the report answers.
        self.opened: list[tuple[Signed, Testimony]] = []
        self.quoted: set[Asked] = set()  # A TPM vouched for the answers to these.
        self.earlier: list[tuple[Signed, Testimony]] = []  # Edges that are away signed these.
        self._answers: dict[Asked, Answer] = {}

    @property
    def attestation_nonce(self) -> str:
        """Binds attestations to the question, so that no edge can be left out once the answers are known."""
        return digest_of([self.nonce, self.question])

    @property
    def testimonies(self) -> list[Signed]:
        return [signed for signed, _ in self.opened]

    def admit(self, signed: Signed, moment: datetime) -> Testimony:
        """Checks a testimony that was signed for this command, and makes its answers available."""
        testimony = open_testimony(signed, self.ca, self.nonce, self.attestation_nonce, moment)
        for fact in testimony.facts:
            # A replica may take the server's end of an audit, and speaks for itself in all else.
            stands_in = testimony.role == "server" and isinstance(
                fact.question, Recalibration | Count | Compare
            )
            asked = (SERVER if stands_in else testimony.node, fact.question)
            if self._answers.setdefault(asked, fact.answer) != fact.answer:
                raise IntegrityError(f"{testimony.node} gave two answers to one question")
            if signed.quote:
                self.quoted.add((testimony.node, fact.question))
        self.opened.append((signed, testimony))
        return testimony

    def admit_earlier(self, signed: Signed, moment: datetime, absent: Container[str]) -> None:
        """Accepts what an absent edge once said of its log and rosters, which does not go stale."""
        testimony = open_testimony(signed, self.ca, None, "", moment)
        if testimony.node not in absent or not all(
            isinstance(fact.answer, Excerpt | Vouched) for fact in testimony.facts
        ):
            raise IntegrityError(f"an earlier answer of {testimony.node} stands in for a fresh one")
        self.earlier.append((signed, testimony))

    def fetch(self, missing: Sequence[Asked]) -> None:
        """Gets the missing answers from the nodes. Offline there is no node, so this does nothing."""

    def each(self, work: Callable[[T], A], items: Sequence[T]) -> list[A]:
        """Applies `work` to every item. A live site does so in parallel, one edge beside another."""
        return [work(item) for item in items]

    def has(self, asked: Asked) -> bool:
        return asked in self._answers

    def ask(self, asked: Sequence[Asked], kind: type[A]) -> list[A]:
        """Returns the answers in order. Questions that are asked together share their computation."""
        if missing := [key for key in dict.fromkeys(asked) if key not in self._answers]:
            self.fetch(missing)
        answers = []
        for node, question in asked:
            answer = self._answers.get((node, question))
            if not isinstance(answer, kind):
                raise IntegrityError(
                    f"no signed answer of {node} covers a question of the kind {question.kind}"
                )
            answers.append(answer)
        return answers

    def recalibrate(self, questions: Sequence[Recalibration]) -> list[Pair]:
        """Returns the pair of states that each recalibration gives."""
        asked = [
            (node_of(side, question.edge), question)
            for question in questions
            for side in SIDES[question.location]
        ]
        derived = iter(self.ask(asked, Derived))
        return [
            question.pair.model_copy(update={side: next(derived).state for side in SIDES[question.location]})
            for question in questions
        ]

    def compare(self, edge: str, before: Pair, after: Pair) -> Drifts:
        asked = [
            (node_of(side, edge), Compare(before=before.of(side), after=after.of(side))) for side in BOTH
        ]
        on_edge, on_server = self.ask(asked, Drift)
        return on_edge, on_server
