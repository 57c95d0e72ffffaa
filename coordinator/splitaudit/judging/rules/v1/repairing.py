"""Asks the nodes to build the repaired states."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitaudit.judging.evidence import Evidence, node_of
from splitaudit.judging.results import Alignment
from splitaudit.judging.rules.v1 import thresholds
from splitaudit.judging.rules.v1.repairs import Repair
from splitaudit_common.config import SERVER
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import Aligned, Derived


@dataclass(frozen=True)
class Attempt:
    """Names one repair of one state, on one side of the cut or on both."""

    repair: Repair
    location: ask.Location
    base: ask.Pair  # This is the after-state, or that state aligned.
    aligned: bool = False


@dataclass(frozen=True)
class Repairer:
    """Repairs after-states on one edge, with the tensors of one before-state."""

    evidence: Evidence
    edge: str
    retain_edge: str  # This is the same edge, unless all its data is to be forgotten.
    before: ask.Pair
    forget: ask.Forget

    def align(self, after: ask.Pair) -> tuple[ask.Pair, Alignment]:
        """The edge proposes an order, the server follows and asks for a scale, and the edge applies it."""
        on_edge = ask.Align(base=after.edge, target=self.before.edge)
        [proposal] = self.evidence.ask([(self.edge, on_edge)], Aligned)
        on_server = ask.Align(base=after.server, target=self.before.server, order=proposal.order)
        [server] = self.evidence.ask([(SERVER, on_server)], Aligned)
        [edge] = self.evidence.ask([(self.edge, on_edge.model_copy(update={"scale": server.scale}))], Aligned)
        if server.scale and not edge.scale:  # The edge cannot rescale, so the server must align alone.
            [server] = self.evidence.ask([(SERVER, on_server.model_copy(update={"order": ()}))], Aligned)
            edge = proposal
        alignment = Alignment(aligned=edge.layers + server.layers, not_tried=edge.skipped + server.skipped)
        return ask.Pair(edge=edge.state, server=server.state), alignment

    def _mixed(self, attempt: Attempt) -> ask.Pair:
        """Returns the attempt's base, with the tensors that the repair takes from the before-state."""
        parts, base = attempt.repair.takes, attempt.base
        sides = [
            side for side in ask.SIDES[attempt.location] if parts and base.of(side) != self.before.of(side)
        ]
        asked = [
            (node_of(side, self.edge), ask.Mix(base=base.of(side), donor=self.before.of(side), parts=parts))
            for side in sides
        ]
        mixed = self.evidence.ask(asked, Derived)
        return base.model_copy(
            update={side: derived.state for side, derived in zip(sides, mixed, strict=True)}
        )

    def apply(self, attempts: Sequence[Attempt]) -> list[ask.Pair]:
        """Returns the repaired state of each attempt. All are recalibrated together, to share the work."""
        size = {"batch_size": thresholds.BATCH_SIZE, "limit": thresholds.RETAIN_SAMPLES}
        retain = ask.Calibration(forget=self.forget, part="retain", estimator="pooled", **size)
        pairs = {attempt: self._mixed(attempt) for attempt in attempts}
        questions = {
            attempt: ask.Recalibration(
                edge=self.retain_edge, pair=pair, location=attempt.location, calibration=retain
            )
            for attempt, pair in pairs.items()
            if attempt.repair.then == "recalibrate"
        }
        pairs.update(zip(questions, self.evidence.recalibrate(list(questions.values())), strict=True))
        return [pairs[attempt] for attempt in attempts]
