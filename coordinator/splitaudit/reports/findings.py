"""Adds sentences to judged results. They are computed from the numbers, and are in no signed record."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeVar, get_args

from splitaudit.judging import merging, results
from splitaudit.judging.rules.v1.audit import FEWEST_BATCHES
from splitaudit.judging.verdicts import PASS, Verdict, rejects
from splitaudit.reports import proofs, sentences
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import listing

R = TypeVar("R", bound=Document)


def explained(kind: type[R], result: Document, **more: object) -> R:
    """Returns `result` as the report class `kind`, which adds the sentences."""
    return kind.model_validate(dict(result) | more, from_attributes=True)


def _not_covered(away: Sequence[str]) -> str:
    return f"Away, and so not covered: {', '.join(away)}."


def _site_warnings(report: "AuditReport | VerifyReport", near_chance: bool) -> list[str]:
    attestation = report.setting.attestation
    lines = attestation.problems + [
        note for node in attestation.nodes.values() for note in node.measurement.notes
    ]
    for edge, data in report.setting.data.items():
        lines += [f"{edge}: {warning}" for warning in data.warnings]
        if data.overlap:
            lines.append(
                f"{edge}: {data.overlap} of {sum(data.test)} test samples are also training samples, "
                "so they may calibrate the state that they test."
            )
    if near_chance:
        lines.append(
            "The model's accuracy is near chance. That usually means wrong preprocessing or class order: "
            "check --mean, --std, --resize, --crop and --classes."
        )
    if report.away:
        lines.append(_not_covered(report.away))
    if report.left_out:
        lines.append(f"Not asked, and so not covered: {', '.join(report.left_out)}.")
    return list(dict.fromkeys(lines))


def _gravity(row: results.Row) -> tuple[bool, float]:
    return row.state_confounded, row.forget_drop


def _faked(rows: Sequence[results.Row]) -> str:
    return f"{sum(row.state_confounded for row in rows)} of {len(rows)}"


class AuditReport(results.AuditResult):
    left_out: tuple[str, ...] = ()  # These edges were not asked.

    @property
    def leading_rows(self) -> tuple[results.Row, ...]:
        """Returns the rows of the estimator that faked most."""
        return max(
            self.rows, self.pooled_rows, key=lambda rows: max(map(_gravity, rows), default=(False, -1))
        )

    @property
    def leading_estimator(self) -> str:
        return self.settings.estimator if self.leading_rows is self.rows else "pooled"

    @property
    def worst(self) -> results.Row:
        return max(self.leading_rows, key=_gravity)

    @computed
    def pooled_summary(self) -> list[results.Summary]:
        return results.summaries(self.pooled_rows)

    @property
    def exit_code(self) -> int:
        return 3 if self.away else 0

    @computed
    def by_edge(self) -> dict[str, list[results.Summary]]:
        return {
            edge: results.summaries([row for row in self.rows if row.edge == edge])
            for edge in self.setting.data
        }

    @computed
    def conclusion(self) -> str:
        worst, count = self.worst, _faked(self.leading_rows)
        if not worst.state_confounded:
            both = " by ema and by pooled" if self.pooled_rows else ""
            tried = len(self.rows) + len(self.pooled_rows)
            return f"None of the {tried} recalibrations{both} faked a deletion (Eq. 11)."
        by = f" by {self.leading_estimator}" if self.pooled_rows else ""
        name, rows = ("pooled", self.pooled_rows) if self.leading_rows is self.rows else ("ema", self.rows)
        other = f" By {name}, {_faked(rows)} did." if self.pooled_rows else ""
        return (
            f"With no weight changed, {count} recalibrations{by} faked a deletion "
            f"(Eq. 11): at worst, {worst.location} statistics took accuracy on "
            f"class {worst.forget_name} from "
            f"{worst.baseline_forget_accuracy:.1%} to {worst.forget_accuracy:.1%}.{other}"
        )

    @computed
    def warnings(self) -> list[str]:
        lines = _site_warnings(self, self.near_chance)
        if self.skipped:
            lines.append(f"Left out for lack of training or test samples: {listing(self.skipped)}.")
        largest_class = max(self.setting.data[row.edge].train[row.forget] for row in self.rows)
        is_small = largest_class < FEWEST_BATCHES * self.settings.batch_size
        if (
            self.settings.estimator == "ema"
            and is_small
            and self.setting.has_statistics
            and not self.pooled_rows
        ):
            lines.append("A class this small hardly moves an `ema` estimate. Try --estimator pooled.")
        return lines


Basis = Literal["tested", "marks", "logged"]  # The weakest comes first.
PassOn = Literal["proof", "tested"]


def weakest_basis(bases: Iterable[Basis]) -> Basis:
    return min(bases, key=get_args(Basis).index, default="tested")


class Coverage(Document):
    """Counts the erased samples, and those of them that could be tested."""

    erased: int
    tested: int
    edges: dict[str, dict[str, int]]  # This gives the same two counts for each edge that holds any.


class EdgeReport(results.EdgeResult):
    @computed
    def basis(self) -> Basis:
        on_marks = self.verdict == "mark-remains" or proofs.was_left_out(self) == "no-trace"
        return "marks" if on_marks else "logged" if self.retrained else "tested"

    @computed
    def reason(self) -> str:
        return sentences.reason(self)

    @computed
    def unexplained_buffer_changes(self) -> list[str]:
        return sentences.unexplained_sides(self)


class ClaimReport(results.ClaimResult):
    judgements: tuple[EdgeReport, ...]

    @computed
    def basis(self) -> Basis:
        return weakest_basis(judgement.basis for judgement in self.judgements)

    @computed
    def data_left_out(self) -> proofs.LeftOut:
        answers = [proofs.was_left_out(judgement) for judgement in self.judgements]
        # What an edge that is away would say, or a deleted sample would show, is not known.
        answers += ["unknown"] if self.verdict != self.gravest.verdict else []
        return min(answers, key=get_args(proofs.LeftOut).index)

    @computed
    def fault(self) -> Verdict | None:
        faults = list(filter(None, map(proofs.fault_of, self.judgements)))
        return merging.gravest(faults) if faults else None

    @property
    def gravest(self) -> EdgeReport:
        return merging.gravest_of(self.judgements, lambda judgement: judgement.verdict)


class VerifyReport(results.VerifyResult):
    claims: tuple[ClaimReport, ...]
    pass_on: PassOn = "proof"

    @property
    def gravest_claim(self) -> ClaimReport:
        return merging.gravest_of(self.claims, lambda claim: claim.gravest.verdict)

    @property
    def gravest(self) -> EdgeReport:
        return self.gravest_claim.gravest

    @property
    def exit_code(self) -> int:
        if self.verdict == PASS or (self.passed_on_tests and not self.away):
            return 0
        return 4 if rejects(self.verdict) else 3 if self.away else 5

    @property
    def _judgements(self) -> list[EdgeReport]:
        return [judgement for claim in self.claims for judgement in claim.judgements]

    @property
    def passed_on_tests(self) -> bool:
        """Returns whether the tests alone are the gate, and all of them could look and found no fault."""
        verdicts = {verdict for claim in self.claims for verdict in self.verdicts_on(claim).values()}
        blind = any(judgement.doubt and judgement.verdict != PASS for judgement in self._judgements)
        return self.pass_on == "tested" and verdicts <= {PASS, "unproven"} and not blind

    @property
    def may_go_live(self) -> bool:
        """A retrain that went wrong has left the data out, but must not replace a model that works."""
        return (self.passed_where_heard or self.passed_on_tests) and not any(
            proofs.is_damaged(judgement) for judgement in self._judgements
        )

    @computed
    def data_left_out(self) -> proofs.LeftOut:
        return min((claim.data_left_out for claim in self.claims), key=get_args(proofs.LeftOut).index)

    @computed
    def fault(self) -> Verdict | None:
        faults = [claim.fault for claim in self.claims if claim.fault]
        return merging.gravest(faults) if faults else None

    @property
    def answers(self) -> dict[str, str]:
        """Returns the two questions that every result answers, with their answers."""
        blind = any(judgement.doubt for judgement in self._judgements)
        no_fault = "No, but the tests could not settle everything here." if blind else "No."
        return {
            "Was the data left out?": proofs.ANSWERS[self.data_left_out],
            "Did a test find a fault?": f"Yes: {self.fault}." if self.fault else no_fault,
        }

    @computed
    def basis(self) -> Basis:
        return weakest_basis(claim.basis for claim in self.claims)

    @computed
    def coverage(self) -> Coverage | None:
        """Returns how many erased samples were tested, or None for a class, whose test samples are used."""
        if self.forget.classes:
            return None
        tested = {judgement.edge: judgement.samples for judgement in self.claims[0].judgements}
        held = {edge: data.forget + data.missing for edge, data in self.setting.data.items()}
        edges = {
            edge: {"erased": count, "tested": tested.get(edge, 0)} for edge, count in held.items() if count
        }
        return Coverage(erased=sum(held.values()), tested=sum(tested.values()), edges=edges)

    @property
    def headline(self) -> str:
        passed = self.verdict == PASS and self.rules > 1
        return sentences.PASSES[self.basis] if passed else sentences.HEADLINES[self.verdict]

    @property
    def footing(self) -> str:
        """Returns one line that says what the verdict rests on."""
        line = f"Rules {self.rules}. Basis: {self.basis}."
        if self.passed_on_tests and self.verdict != PASS:
            line += " It exits 0 on the tests alone, as --pass-on asks, and closes no request."
        if covered := self.coverage:
            where = ", ".join(
                f"{counts['tested']} of {counts['erased']} on {edge}"
                for edge, counts in covered.edges.items()
            )
            line += f" Records tested: {where or 'none'}."
        return line

    @property
    def awaits_edges(self) -> bool:
        return bool(self.away) and self.passed_where_heard

    @property
    def passed_where_heard(self) -> bool:
        return all(set(self.verdicts_on(claim).values()) == {PASS} for claim in self.claims)

    def verdicts_on(
        self, claim: results.ClaimResult, earlier: Mapping[str, Verdict] | None = None
    ) -> dict[str, Verdict]:
        return merging.by_edge(self, claim, earlier)

    @computed
    def by_edge(self) -> dict[str, str]:
        by_claim = [self.verdicts_on(claim) for claim in self.claims]
        worst = {edge: merging.gravest(verdicts[edge] for verdicts in by_claim) for edge in self.setting.data}
        return {**worst, **dict.fromkeys(self.away, "away")}

    @computed
    def reason(self) -> str:
        if self.awaits_edges:
            return f"No edge that answered found a fault, but that is no pass. {_not_covered(self.away)}"
        if self.verdict != self.gravest.verdict:
            return "The erased samples that are left show no fault, but others were deleted before the test."
        whose = [f"the claim {self.gravest_claim.name}"] if len(self.claims) > 1 else []
        whose += [self.gravest.edge] if len(self.setting.data) > 1 else []
        lead = f"For {', on '.join(whose)}: " if whose else ""
        only = f" This says nothing of {', '.join(self.left_out)}." if self.left_out else ""
        return f"{lead}{self.gravest.reason}{only}"

    @computed
    def conclusion(self) -> str:
        return f"{self.headline} {self.reason}"

    @computed
    def next_step(self) -> str:
        if self.awaits_edges:
            return (
                "Verify again when they are back. For a version that `unlearn` made, passes add up by edge."
            )
        if self.verdict != self.gravest.verdict:
            return "Put them back and verify again, or retrain and see: splitaudit erasure status"
        if self.verdict == PASS and self.left_out:
            return f"Verify on {', '.join(self.left_out)} too, before you report the data as erased."
        return sentences.next_step(self.gravest)

    @computed
    def warnings(self) -> list[str]:
        near_chance = any(
            judgement.doubt == "near-chance" for claim in self.claims for judgement in claim.judgements
        )
        remarks = sentences.remarks(self.gravest) if len(self.claims) == 1 else []
        declared = (
            name for claim in self.claims for judgement in claim.judgements for name in judgement.declared
        )
        return _site_warnings(self, near_chance) + remarks + sentences.declarations(declared)


Report = AuditReport | VerifyReport
