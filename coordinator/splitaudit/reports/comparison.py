"""Writes the table by which papers compare unlearning methods, as JSON, CSV, LaTeX and a page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from splitaudit.judging import merging
from splitaudit.judging.intervals import Estimate
from splitaudit.judging.verdicts import PASS, Verdict, rejects
from splitaudit.reports.plain_text import latex_text
from splitaudit.reports.sentences import MEANINGS
from splitaudit.reports.spreadsheets import write_rows
from splitaudit_common.documents import Document, computed
from splitaudit_common.files import write_atomically

SHARES = ("ua", "ra", "ta", "mia")
HEADINGS = {"ua": "UA", "ra": "RA", "ta": "TA", "mia": "MIA", "gap": "gap", "seconds": "seconds"}


class Run(Document):
    """Holds the result of one method on one seed's model. The measures are shares from 0 to 1."""

    method: str
    seed: int
    version: str
    ua: float
    ra: float
    ta: float
    mia: float
    seconds: float
    verdict: Verdict | None = None  # This is None until the run has been judged.
    basis: str | None = None
    reason: str = ""
    mark_left: Estimate | None = None  # This share of the mark is left, if the original shows one.


class MethodRow(Document):
    """Holds the means of one method over all the seeds."""

    method: str
    ua: float
    ra: float
    ta: float
    mia: float
    gap: float  # This is the mean distance of those four measures from the same seed's retrain.
    seconds: float
    # This gives each measure's standard deviation over the seeds, or None if there is one seed.
    spreads: dict[str, float | None]
    verdicts: dict[Verdict, int]
    mark_left: float | None = None
    mark_left_high: float | None = None  # This is the largest of the seeds' upper bounds.

    @property
    def gravest(self) -> Verdict:
        return merging.gravest(self.verdicts)

    def cells(self, marks: bool, plus_minus: str = " ± ") -> list[str]:
        """Returns the row's cells, with the shares in percentage points as papers give them."""
        cells = []
        for name in HEADINGS:
            numbers = [value for value in (getattr(self, name), self.spreads[name]) if value is not None]
            scale = 1 if name == "seconds" else 100
            cells.append(plus_minus.join(f"{number * scale:.1f}" for number in numbers))
        if marks and self.mark_left is not None and self.mark_left_high is not None:
            cells.append(f"{self.mark_left * 100:.0f} (at most {self.mark_left_high * 100:.0f})")
        elif marks:
            cells.append("none to lose")
        return [*cells, ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())]


class Benchmark(Document):
    forget: str
    model: str
    data: str
    marks: bool
    seeds: int
    rules: int
    rows: tuple[MethodRow, ...]
    runs: tuple[Run, ...]

    @property
    def headings(self) -> list[str]:
        return [*HEADINGS.values(), *(["mark left"] if self.marks else []), "verdicts"]

    @computed
    def best(self) -> str | None:
        """Returns the method, other than a retrain, with the mildest verdict and then the smallest gap."""

        def rank(row: MethodRow) -> tuple[bool, bool, float]:
            return rejects(row.gravest), row.gravest != PASS, row.gap

        others = [row for row in self.rows if row.method != "retrain"]
        return min(others, key=rank).method if others else None

    @property
    def conclusion(self) -> str:
        if (best := next((row for row in self.rows if row.method == self.best), None)) is None:
            return "Only a retrain was run."
        standing = (
            "It passed in every run."
            if best.gravest == PASS
            else "Even so, it was rejected, as all were but the retrain."
            if rejects(best.gravest)
            else "No test found a fault in it, but nothing proves that it left the data out."
        )
        return f"The best method is {best.method}, at {best.gap * 100:.1f} points from a retrain. {standing}"


def rows_of(methods: Sequence[str], runs: Sequence[Run]) -> tuple[MethodRow, ...]:
    retrains = {run.seed: run for run in runs if run.method == "retrain"}
    rows = []
    for method in methods:
        method_runs = [run for run in runs if run.method == method]
        columns = {name: [getattr(run, name) for run in method_runs] for name in (*SHARES, "seconds")}
        columns["gap"] = [
            fmean(abs(getattr(run, name) - getattr(retrains[run.seed], name)) for name in SHARES)
            for run in method_runs
        ]
        spreads = {name: stdev(values) if len(method_runs) > 1 else None for name, values in columns.items()}
        means = {name: fmean(values) for name, values in columns.items()}
        verdicts = Counter(run.verdict for run in method_runs)
        if shares := [run.mark_left for run in method_runs if run.mark_left]:
            means["mark_left"] = fmean(share.value for share in shares)
            means["mark_left_high"] = max(share.high for share in shares)
        rows.append(
            MethodRow.model_validate({"method": method, **means, "spreads": spreads, "verdicts": verdicts})
        )
    return tuple(rows)


def _latex(table: Benchmark) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [
        r"\begin{tabular}{l" + "r" * (len(table.headings) - 1) + "l}",
        r"\hline",
        line(["Method", *table.headings[:-1], "Verdicts"]),
        r"\hline",
    ]
    lines += [line([latex_text(row.method), *row.cells(table.marks, r" $\pm$ ")]) for row in table.rows]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def write_benchmark(out: Path, table: Benchmark) -> None:
    # These imports wait until they are needed, because the charts load matplotlib.
    from splitaudit.reports import charts
    from splitaudit.reports.rendering import render, tone_of

    write_atomically(out / "benchmark.json", table.model_dump_json(indent=1))
    write_atomically(out / "benchmark.tex", _latex(table))
    flat = [
        row.model_dump(exclude={"spreads", "verdicts"})
        | {f"{name}_sd": row.spreads[name] for name in HEADINGS}
        | {"verdicts": row.cells(table.marks)[-1]}
        for row in table.rows
    ]
    write_rows(out / "benchmark.csv", flat)
    plot = charts.methods_chart(
        [(row.method, row.gap, row.spreads["gap"] or 0, tone_of(row.gravest)) for row in table.rows]
    )
    write_atomically(out / "benchmark.svg", plot)
    write_atomically(
        out / "benchmark.html", render("benchmark.html", {"gaps": plot}, table=table, meanings=MEANINGS)
    )
