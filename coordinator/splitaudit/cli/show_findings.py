"""Shows audits and verdicts on the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from splitaudit.cli.terminal import say, table, warn
from splitaudit.judging.verdicts import rejects
from splitaudit.reports.estimates import interval, recovered

if TYPE_CHECKING:
    from splitaudit.judging.results import EdgeResult, Spread, Summary
    from splitaudit.reports.findings import AuditReport, VerifyReport

_STYLES = {0: "bold green", 3: "bold yellow", 4: "bold red", 5: "bold yellow"}


def spread(value: Spread) -> str:
    return f"{value.mean:.3f}" + ("" if value.sd is None else f" ±{value.sd:.3f}")


def audit(report: AuditReport) -> None:
    several = len(report.by_edge) > 1
    measures = ["Af was", "Af", "Ar", "SIFG", "Dpred", "Δθ", "ΔBc", "ΔBs", "Eq. 11"]
    rows = [
        [
            f"{row.edge}: {row.forget_name}" if several else row.forget_name,
            row.location,
            row.calibration,
            *(
                f"{value:.3f}"
                for value in (row.baseline_forget_accuracy, row.forget_accuracy, row.retain_accuracy)
            ),
            *(f"{value:.3f}" for value in (row.sifg, row.disagreement)),
            f"{row.delta_theta:g}",
            *(f"{value:.2f}" for value in (row.delta_b_edge, row.delta_b_server)),
            "holds" if row.state_confounded else "no",
        ]
        for row in report.rows
    ]
    table(["class", "location", "data", *measures], rows, words=3)
    if several:
        counts = [
            [edge, f"{sum(part.confounded for part in summaries)}/{sum(part.rows for part in summaries)}"]
            for edge, summaries in report.by_edge.items()
        ]
        table(["edge", "Eq. 11"], counts + [[edge, "away"] for edge in report.away])
    if len(report.summary) < len(report.rows):
        summary(report.summary)
    if report.pooled_rows:
        say(
            "Tried again with the estimator `pooled`, which a small class or a low momentum cannot hold back:"
        )
        summary(report.pooled_summary)
    warn(report.warnings)
    say(report.conclusion, "bold")


def summary(parts: Sequence[Summary]) -> None:
    names = ("forget_drop", "retain_drop", "sifg", "disagreement")
    rows = [
        [
            part.location,
            part.calibration,
            *(spread(part.measures[name]) for name in names),
            f"{part.confounded}/{part.rows}",
        ]
        for part in parts
    ]
    table(["location", "data", "δf", "δr", "SIFG", "Dpred", "Eq. 11"], rows, words=2)


def _show_result(result: EdgeResult) -> None:
    from splitaudit.reports import knowledge, proofs

    measures = result.measures
    rows = [["after", interval(result.after), f"{measures.retain_accuracy:.3f}" if measures else "", ""]]
    if measures:
        rows.insert(0, ["before", interval(result.before), f"{measures.baseline_retain_accuracy:.3f}", ""])
    rows += [
        [f"  {trial.label}", interval(trial.signal), f"{trial.retain_accuracy:.3f}", recovered(trial)]
        for trial in result.trials
    ]
    table([result.subject, result.signal, "Ar", "recovered"], rows)
    if result.proof:
        applying = [row for row in proofs.rows(result.proof.readings) if row[1] != "-"]
        if applying:
            table(["check", "figure", "limit", "outcome"], applying)
    elif result.knowledge:
        table(["what is left", "claim", "references"], knowledge.rows(result.knowledge))
    for tails in result.tails:
        say(knowledge.tails_line(tails))
    if skipped := [check for check, outcome in result.checks if outcome == "not applicable"]:
        say(f"Checks that do not apply: {', '.join(skipped)}.")
    if measures:
        say(
            f"Af {measures.forget_accuracy:.3f}  Ar {measures.retain_accuracy:.3f}  "
            f"Atest {measures.test_accuracy:.3f}  Dpred {measures.disagreement:.3f}  "
            f"SIFG {measures.sifg:.3f}  Δθ {measures.delta_theta:.4g}  "
            f"ΔBc {measures.delta_b_edge:.4g}  ΔBs {measures.delta_b_server:.4g}"
        )
        say(f"Table I: {measures.case}. Eq. 11 {'holds' if measures.state_confounded else 'does not hold'}.")
    if reference := result.reference:
        probe = f"; probe {interval(reference.probe_after)} against its {interval(reference.probe_reference)}"
        say(
            f"Reference: Af {reference.forget_accuracy:.3f}, Ar {reference.retain_accuracy:.3f}, "
            f"Dpred {reference.disagreement:.3f}{probe if reference.probe_after else ''}."
        )


def _show_claims(report: VerifyReport) -> None:
    several = len(report.by_edge) > 1
    rows = [
        [
            claim.name,
            f"{judgement.edge}: {judgement.subject}" if several else judgement.subject,
            judgement.verdict,
            judgement.location or "-",
            judgement.decisive.repair if judgement.decisive else "-",
            recovered(judgement.decisive),
            f"{judgement.after.value:.3f}" if judgement.samples else "-",
            "holds" if judgement.measures and judgement.measures.state_confounded else "no",
        ]
        for claim in report.claims
        for judgement in claim.judgements
    ]
    signal = "Af" if report.forget.classes else "AUC"
    table(["claim", "of", "verdict", "location", "best repair", "recovered", signal, "Eq. 11"], rows, words=5)
    for claim in report.claims if len(report.claims) > 1 else ():
        say(f"{claim.name}: {claim.gravest.reason}")
        say()


def verification(report: VerifyReport) -> None:
    if sum(len(claim.judgements) for claim in report.claims) > 1:
        _show_claims(report)
    if len(report.claims) == 1 and report.gravest.samples:
        _show_result(report.gravest)
    if len(report.by_edge) > 1:
        table(["edge", "verdict"], report.by_edge.items(), words=2)
    warn(report.warnings)
    verdict(report)
    say(f"Next: {report.next_step}")


def verdict(report: VerifyReport) -> None:
    lead = "Verdict" if len(report.claims) == 1 else "Gravest verdict"
    whose = f", for {report.gravest_claim.name}" if len(report.claims) > 1 else ""
    where = f" ({report.location})" if report.location and rejects(report.verdict) else ""
    say(f"{lead}: {report.verdict}{where}{whose}", _STYLES[report.exit_code])
    for question, answer in report.answers.items():
        say(f"{question} {answer}")
    say(report.conclusion)
    say(report.footing)
