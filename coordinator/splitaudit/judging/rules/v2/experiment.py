"""An experiment of rules 2 tries the repairs of rules 1 on logits, and adds references and fine-tuning."""

from dataclasses import dataclass, field

from splitaudit.judging.evidence import BOTH
from splitaudit.judging.history import history
from splitaudit.judging.rules.v1 import experiment
from splitaudit.judging.rules.v2 import thresholds
from splitaudit.judging.rules.v2.lineage import is_retrain
from splitaudit_common.config import SERVER
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import Derived, Footprints, Tally
from splitaudit_common.evidence.questions import Count, Pair, Tune


@dataclass
class Experiment(experiment.Experiment):
    """Adds the references, the fine-tuned states and the footprints to what rules 1 measure."""

    retrains: set[Pair] = field(default_factory=set)  # These are the models that are logged retrains.
    relearnt: dict[tuple[Pair, int], Pair] = field(default_factory=dict)  # The keys are a model and a class.
    finetuned: Pair | None = None
    probing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # Rules 2 compare with `references` in their own way, so the questions of rules 1 must not name one.
        self.reference = None
        self.references = tuple(
            dict.fromkeys(version.pair(self.edge) for version in self.question.references)
        )
        self.data = self.site.data[self.edge]

    @property
    def logged(self) -> bool:
        """Returns whether the logs show that the after-state is a retrain from a clean start."""
        return self.after in self.retrains

    def is_logged_reference(self, pair: Pair) -> bool:
        """A retrain whose start was only declared clean does not count as logged, but is taken on trust."""
        sides = (history(self.logs, side, None, pair.of(side), self.forget) for side in BOTH)
        return pair in self.retrains and not any(half.declared for half in sides)

    @property
    def calibrators(self) -> tuple[Pair, ...]:
        """Returns the references that are not the after-state, which would explain its own signal away."""
        return tuple(reference for reference in self.references if reference != self.after)

    def find_retrains(self) -> set[Pair]:
        evidence, models = self.repairer.evidence, (self.after, *self.references)
        return {pair for pair in models if is_retrain(evidence, self.logs, pair, self.forget, self.edge)}

    def plan_repairs(self) -> None:
        super().plan_repairs()
        self.retrains = self.find_retrains()
        if not self.has_before:
            return
        if not self.forget.classes and not self.logged and self.can_be_tuned():
            self.finetuned = self._tuned(self.repairer.retain_edge, self.after, thresholds.FINE_TUNING)
        self.plan_relearning_and_probes()

    def can_be_tuned(self) -> bool:
        """Rules 2 always ask for a fine-tune, and a node that takes no gradients then refuses."""
        return True

    def plan_relearning_and_probes(self) -> None:
        evidence, models = self.repairer.evidence, (self.after, *self.references)
        for label in self.forget.classes if self.repairer.retain_edge == self.edge else ():
            if self.data.train[label] >= thresholds.RELEARNING["erased"]:
                options = thresholds.RELEARNING | {"label": label}
                self.relearnt |= {(pair, label): self._tuned(self.edge, pair, options) for pair in models}
        if self.forget.classes and self.references:
            alone = self._accuracy(self.before).model_copy(update={"after": self.before})
            self.probing = _footprints_in(evidence.ask([(self.edge, alone)], Tally)[0]).features > 0

    def _tuned(self, edge: str, pair: Pair, options: dict[str, float]) -> Pair:
        question = Tune.model_validate({"edge": edge, "pair": pair, "forget": self.forget, **options})
        on_edge, on_server = self.repairer.evidence.ask([(edge, question), (SERVER, question)], Derived)
        return Pair(edge=on_edge.state, server=on_server.state)

    def _accuracy(self, pair: Pair) -> Count:
        footprint = bool(self.forget.classes) and pair in (self.before, self.after, *self.references)
        return super()._accuracy(pair).model_copy(update={"logits": True, "footprint": footprint})

    def _membership(self, pair: Pair, reference: Pair | None) -> Count:
        more = self.calibrators[1:] if reference else ()
        return (
            super()
            ._membership(pair, reference)
            .model_copy(update={"measure": "tails", "more_references": more})
        )

    def _beside_after(self, reference: Pair, measure: str) -> Count:
        changes = {"measure": measure, "before": self.after, "footprint": False}
        return self._accuracy(reference).model_copy(update=changes)

    def questions(self) -> list[Count]:
        pairs = [self.before, self.after, *self.repaired.values(), *self.references]
        pairs += filter(None, (self.finetuned, *self.relearnt.values()))
        counts = [self._accuracy(pair) for pair in pairs]
        measures = ("accuracy", "probe") if self.probing else ("accuracy",)
        counts += [self._beside_after(pair, measure) for pair in self.references for measure in measures]
        for against in () if self.forget.classes else (None, *self.calibrators[:1]):
            counts += [self._membership(pair, against) for pair in pairs]
        return counts

    def beside_after(self, reference: Pair, measure: str = "accuracy") -> Tally:
        return self.repairer.evidence.ask([(self.edge, self._beside_after(reference, measure))], Tally)[0]

    def footprints(self, pair: Pair) -> Footprints:
        return _footprints_in(self.tally(pair))


def _footprints_in(tally: Tally) -> Footprints:
    if tally.footprints is None:
        raise IntegrityError("an edge was asked for footprints, and signed none")
    return tally.footprints
