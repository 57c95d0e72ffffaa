"""An experiment decides which repairs one edge tries on one claim, and which counts they need."""

from collections.abc import Callable
from dataclasses import dataclass, field

from splitaudit.judging.evidence import BOTH, Drifts
from splitaudit.judging.history import Logs
from splitaudit.judging.intervals import BEFORE, THIS, Paired
from splitaudit.judging.measures import others
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import Alignment
from splitaudit.judging.rules.v1.repairing import Attempt, Repairer
from splitaudit.judging.rules.v1.repairs import REPAIRS
from splitaudit.judging.site_summary import SiteSummary
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Membership, Tally
from splitaudit_common.evidence.questions import Count, Location, Pair


def recalibrating(pair: Pair, location: Location = "joint") -> Attempt:
    return Attempt(REPAIRS["recalibrated"], location, pair)


@dataclass
class Experiment:
    """Holds one claim on one edge, and asks that edge for the counts by which the claim is judged."""

    question: VerifyQuestion
    site: SiteSummary
    logs: Logs
    repairer: Repairer  # Its `before` is the after-state itself when no before-state was given.
    after: Pair
    alignment: Alignment | None = None
    attempts: list[Attempt] = field(default_factory=list)
    repaired: dict[Attempt, Pair] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.before, self.forget, self.edge = self.repairer.before, self.repairer.forget, self.repairer.edge
        self.has_before = self.question.before is not None
        self.reference = self.question.reference.pair(self.edge) if self.question.reference else None

    def plan_repairs(self) -> None:
        """Has the nodes align the after-state, and lists the first round of attempts."""
        if not self.has_before:
            self.attempts = [recalibrating(self.after, where) for where in ("joint", *BOTH)]
            return
        aligned, self.alignment = self.repairer.align(self.after)
        # Unmuting needs no new state, since every tally counts it.
        repairs = [repair for repair in REPAIRS.values() if repair.then != "unmute"]
        self.attempts = [Attempt(repair, "joint", self.after) for repair in repairs]
        self.attempts += [Attempt(REPAIRS["old-buffers"], side, self.after) for side in BOTH]
        # Aligning keeps the function, so recalibration alone would give nothing new.
        copying = [repair for repair in repairs if repair.takes and aligned != self.after]
        self.attempts += [Attempt(repair, "joint", aligned, aligned=True) for repair in copying]

    def pending(self) -> list[Attempt]:
        """Returns the attempts that have no state yet.

        Each recalibration is also made of the before-state, since what it adds there is no recovery.
        """
        places = [attempt.location for attempt in self.attempts if attempt.repair.then == "recalibrate"]
        controls = [recalibrating(self.before, place) for place in places]
        return [
            attempt for attempt in dict.fromkeys(self.attempts + controls) if attempt not in self.repaired
        ]

    def _accuracy(self, pair: Pair) -> Count:
        return Count(measure="accuracy", pair=pair, before=self.before, after=self.after, forget=self.forget)

    def _membership(self, pair: Pair, reference: Pair | None) -> Count:
        return self._accuracy(pair).model_copy(update={"measure": "membership", "reference": reference})

    def _of_reference(self, probe: bool) -> Count:
        """Asks for the reference to be counted beside the after-state, so that the two can be paired."""
        assert self.reference is not None
        changes = {"measure": "probe" if probe else "accuracy", "before": self.after}
        return self._accuracy(self.reference).model_copy(update=changes)

    def questions(self) -> list[Count]:
        pairs = [self.before, self.after, *self.repaired.values()]
        counts = [self._accuracy(pair) for pair in pairs]
        if self.reference:
            counts += [self._of_reference(probe=False), self._of_reference(probe=bool(self.forget.classes))]
        if not self.forget.classes:
            counts += [
                self._membership(pair, against)
                for pair in [*pairs, self.reference]
                if pair
                for against in (None, self.reference)
            ]
        return counts

    def tally(self, pair: Pair) -> Tally:
        return self.repairer.evidence.ask([(self.edge, self._accuracy(pair))], Tally)[0]

    def checked_drifts(self) -> Drifts:
        """Returns how each half changed. A state whose scores are not finite cannot be judged at all."""
        for name, pair in (("after", self.after), ("before", self.before)):
            if broken := self.tally(pair).non_finite:
                raise InputError(f"the {name}-state gives NaN or infinite scores for {broken} test samples")
        return self.repairer.evidence.compare(self.edge, self.before, self.after)

    def reference_tally(self, probe: bool) -> Tally:
        return self.repairer.evidence.ask([(self.edge, self._of_reference(probe))], Tally)[0]

    def membership(self, pair: Pair, reference: Pair | None = None) -> Membership:
        return self.repairer.evidence.ask([(self.edge, self._membership(pair, reference))], Membership)[0]

    def retained(self, pair: Pair, beside: int = BEFORE) -> Paired:
        tally = self.tally(pair)
        return Paired.of(tally, others(tally, self.forget.classes), beside, THIS)

    def forgotten(self, label: int, pair: Pair) -> Paired:
        return Paired.of(self.tally(pair), [label], BEFORE, THIS)

    def gain(self, attempt: Attempt, signal: Callable[[Pair], float]) -> float:
        """Returns what the attempt's recalibration adds to the before-state's signal, and at least 0."""
        if attempt.repair.then != "recalibrate" or not self.has_before:
            return 0
        control = self.repaired[recalibrating(self.before, attempt.location)]
        return max(0, signal(control) - signal(self.before))
