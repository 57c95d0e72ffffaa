"""Audits and verdicts on the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from splitaudit.cli.terminal import say, table, warn
from splitaudit.judging.verdicts import rejects
from splitaudit.reports.estimates import interval, recovered

if TYPE_CHECKING:
    from splitaudit.judging.results import EdgeResult, Spread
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
            *(f"{n:.3f}" for n in (row.baseline_forget_accuracy, row.forget_accuracy, row.retain_accuracy)),
            *(f"{n:.3f}" for n in (row.sifg, row.disagreement)),
            f"{row.delta_theta:g}",
            *(f"{n:.2f}" for n in (row.delta_b_edge, row.delta_b_server)),
            "holds" if row.state_confounded else "no",
        ]
        for row in report.rows
    ]
    table(["class", "location", "data", *measures], rows, words=3)
    if several:
        counts = [
            [edge, f"{sum(each.confounded for each in found)}/{sum(each.rows for each in found)}"]
            for edge, found in report.by_edge.items()
        ]
        table(["edge", "Eq. 11"], counts + [[edge, "away"] for edge in report.away])
    if len(report.summary) < len(report.rows):
        summary(report)
    warn(report.warnings)
    say(report.conclusion, "bold")


def summary(report: AuditReport) -> None:
    names = ("forget_drop", "retain_drop", "sifg", "disagreement")
    rows = [
        [s.location, s.calibration, *(spread(s.measures[n]) for n in names), f"{s.confounded}/{s.rows}"]
        for s in report.summary
    ]
    table(["location", "data", "δf", "δr", "SIFG", "Dpred", "Eq. 11"], rows, words=2)


def _show_result(result: EdgeResult) -> None:
    from splitaudit.reports import knowledge

    measures = result.measures
    rows = [["after", interval(result.after), f"{measures.retain_accuracy:.3f}" if measures else "", ""]]
    if measures:
        rows.insert(0, ["before", interval(result.before), f"{measures.baseline_retain_accuracy:.3f}", ""])
    rows += [
        [f"  {t.label}", interval(t.signal), f"{t.retain_accuracy:.3f}", recovered(t)] for t in result.trials
    ]
    table([result.subject, result.signal, "Ar", "recovered"], rows)
    if result.knowledge:
        table(["what is left", "claim", "references"], knowledge.rows(result.knowledge))
    for tails in result.tails:
        say(knowledge.tails_line(tails))
    if skipped := [check for check, outcome in result.checks if outcome == "not applicable"]:
        say(f"Checks that do not apply: {', '.join(skipped)}.")
    if m := measures:
        scores = f"Af {m.forget_accuracy:.3f}  Ar {m.retain_accuracy:.3f}  Atest {m.test_accuracy:.3f}"
        drifts = f"Δθ {m.delta_theta:.4g}  ΔBc {m.delta_b_edge:.4g}  ΔBs {m.delta_b_server:.4g}"
        say(f"{scores}  Dpred {m.disagreement:.3f}  SIFG {m.sifg:.3f}  {drifts}")
        say(f"Table I: {m.case}. Eq. 11 {'holds' if m.state_confounded else 'does not hold'}.")
    if other := result.reference:
        probe = f"; probe {interval(other.probe_after)} against its {interval(other.probe_reference)}"
        say(
            f"Reference: Af {other.forget_accuracy:.3f}, Ar {other.retain_accuracy:.3f}, "
            f"Dpred {other.disagreement:.3f}{probe if other.probe_after else ''}."
        )


def _show_claims(report: VerifyReport) -> None:
    several = len(report.by_edge) > 1
    rows = [
        [
            claim.name,
            f"{each.edge}: {each.subject}" if several else each.subject,
            each.verdict,
            each.location or "-",
            each.decisive.repair if each.decisive else "-",
            recovered(each.decisive),
            f"{each.after.value:.3f}" if each.samples else "-",
            "holds" if each.measures and each.measures.state_confounded else "no",
        ]
        for claim in report.claims
        for each in claim.judgements
    ]
    signal = "Af" if report.forget.classes else "AUC"
    table(["claim", "of", "verdict", "location", "best repair", "recovered", signal, "Eq. 11"], rows, words=5)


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
    say(report.conclusion)
    say(report.footing)
