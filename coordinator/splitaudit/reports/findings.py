"""Judged results with their sentences, which are computed from the numbers and are in no record."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeVar

from splitaudit.judging import merging, results
from splitaudit.judging.verdicts import PASS, Verdict, rejects
from splitaudit.reports import sentences
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import listing

R = TypeVar("R", bound=Document)


def explained(kind: type[R], result: Document, **more: object) -> R:
    return kind.model_validate(dict(result) | more, from_attributes=True)


def _not_covered(away: Sequence[str]) -> str:
    return f"Away, and so not covered: {', '.join(away)}."


def _site_warnings(report: "AuditReport | VerifyReport", near_chance: bool) -> list[str]:
    attestation = report.setting.attestation
    found = attestation.problems + [n for node in attestation.nodes.values() for n in node.measurement.notes]
    for edge, data in report.setting.data.items():
        found += [f"{edge}: {warning}" for warning in data.warnings]
        if data.overlap:
            found.append(
                f"{edge}: {data.overlap} of {sum(data.test)} test samples are also training samples, "
                "so they may calibrate the state that they test."
            )
    if near_chance:
        found.append(
            "The model's accuracy is near chance. That usually means wrong preprocessing or class order: "
            "check --mean, --std, --resize, --crop and --classes."
        )
    if report.away:
        found.append(_not_covered(report.away))
    if report.left_out:
        found.append(f"Not asked, and so not covered: {', '.join(report.left_out)}.")
    return list(dict.fromkeys(found))


class AuditReport(results.AuditResult):
    left_out: tuple[str, ...] = ()  # edges that were not asked

    @property
    def worst(self) -> results.Row:
        return max(self.rows, key=lambda row: (row.state_confounded, row.forget_drop))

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
        confounded = [row for row in self.rows if row.state_confounded]
        if not confounded:
            return f"None of the {len(self.rows)} recalibrations faked a deletion (Eq. 11)."
        worst = self.worst
        return (
            f"With no weight changed, {len(confounded)} of {len(self.rows)} recalibrations faked a deletion "
            f"(Eq. 11): at worst, {worst.location} statistics took accuracy on "
            f"class {worst.forget_name} from "
            f"{worst.baseline_forget_accuracy:.1%} to {worst.forget_accuracy:.1%}."
        )

    @computed
    def warnings(self) -> list[str]:
        found = _site_warnings(self, self.near_chance)
        if self.skipped:
            found.append(f"Left out for lack of training or test samples: {listing(self.skipped)}.")
        most = max(self.setting.data[row.edge].train[row.forget] for row in self.rows)
        if self.settings.estimator == "ema" and most < 10 * self.settings.batch_size:
            found.append("A class this small hardly moves an `ema` estimate. Try --estimator pooled.")
        return found


Basis = Literal["tested", "logged"]


def weakest_basis(logged: Iterable[bool]) -> Basis:
    """The weakest of several."""
    return "logged" if set(logged) == {True} else "tested"


class Coverage(Document):
    erased: int
    tested: int
    edges: dict[str, dict[str, int]]  # the same two, for each edge that holds any


class EdgeReport(results.EdgeResult):
    @computed
    def basis(self) -> Basis:
        return weakest_basis([self.retrained])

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
        return weakest_basis(each.retrained for each in self.judgements)

    @property
    def gravest(self) -> EdgeReport:
        return merging.gravest_of(self.judgements, lambda each: each.verdict)


class VerifyReport(results.VerifyResult):
    claims: tuple[ClaimReport, ...]

    @property
    def gravest_claim(self) -> ClaimReport:
        return merging.gravest_of(self.claims, lambda claim: claim.gravest.verdict)

    @property
    def gravest(self) -> EdgeReport:
        return self.gravest_claim.gravest

    @property
    def exit_code(self) -> int:
        return 0 if self.verdict == PASS else 4 if rejects(self.verdict) else 3 if self.away else 5

    @computed
    def basis(self) -> Basis:
        return weakest_basis(claim.basis == "logged" for claim in self.claims)

    @computed
    def coverage(self) -> Coverage | None:
        """Of records or an edge's data. A class is judged on its test samples."""
        if self.forget.classes:
            return None
        tested = {each.edge: each.samples for each in self.claims[0].judgements}
        held = {edge: data.forget + data.missing for edge, data in self.setting.data.items()}
        edges = {edge: {"erased": n, "tested": tested.get(edge, 0)} for edge, n in held.items() if n}
        return Coverage(erased=sum(held.values()), tested=sum(tested.values()), edges=edges)

    @property
    def headline(self) -> str:
        passed = self.verdict == PASS and self.rules > 1
        return sentences.PASSES[self.basis] if passed else sentences.HEADLINES[self.verdict]

    @property
    def footing(self) -> str:
        """What the verdict rests on, in one line."""
        said = f"Rules {self.rules}. Basis: {self.basis}."
        if covered := self.coverage:
            where = ", ".join(
                f"{n['tested']} of {n['erased']} on {edge}" for edge, n in covered.edges.items()
            )
            said += f" Records tested: {where or 'none'}."
        return said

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
        found = [self.verdicts_on(claim) for claim in self.claims]
        worst = {edge: merging.gravest(each[edge] for each in found) for edge in self.setting.data}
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
        guessed = any(each.doubt == "near-chance" for claim in self.claims for each in claim.judgements)
        remarks = sentences.remarks(self.gravest) if len(self.claims) == 1 else []
        declared = (name for claim in self.claims for each in claim.judgements for name in each.declared)
        return _site_warnings(self, guessed) + remarks + sentences.declarations(declared)


Report = AuditReport | VerifyReport
