"""The field's table of unlearning methods, as JSON, CSV, LaTeX and a page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from splitaudit.judging.verdicts import PASS, Verdict
from splitaudit.reports.plain_text import latex_text
from splitaudit.reports.spreadsheets import write_rows
from splitaudit_common.documents import Document
from splitaudit_common.files import write_atomically

SHARES = ("ua", "ra", "ta", "mia")
HEADINGS = {"ua": "UA", "ra": "RA", "ta": "TA", "mia": "MIA", "gap": "gap", "seconds": "seconds"}


class Run(Document):
    """One method, on one seed's model. The measures are shares from 0 to 1."""

    method: str
    seed: int
    version: str
    ua: float
    ra: float
    ta: float
    mia: float
    seconds: float
    verdict: Verdict | None = None  # until it has been judged
    basis: str | None = None


class MethodRow(Document):
    method: str
    ua: float
    ra: float
    ta: float
    mia: float
    gap: float  # the mean distance of those four from the same seed's retrain
    seconds: float
    spreads: dict[str, float | None]  # each one's standard deviation over the seeds; one seed has none
    verdicts: dict[str, int]

    def cells(self, plus_minus: str = " ± ") -> list[str]:
        """In points, as papers give them."""
        found = []
        for name in HEADINGS:
            numbers = [each for each in (getattr(self, name), self.spreads[name]) if each is not None]
            found.append(
                plus_minus.join(f"{each * (1 if name == 'seconds' else 100):.1f}" for each in numbers)
            )
        return [*found, ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())]


class Benchmark(Document):
    forget: str
    seeds: int
    rules: int
    rows: tuple[MethodRow, ...]
    runs: tuple[Run, ...]


def rows_of(methods: Sequence[str], runs: Sequence[Run]) -> tuple[MethodRow, ...]:
    retrains, rows = {run.seed: run for run in runs if run.method == "retrain"}, []
    for method in methods:
        own = [run for run in runs if run.method == method]
        columns = {name: [getattr(run, name) for run in own] for name in (*SHARES, "seconds")}
        columns["gap"] = [
            fmean(abs(getattr(r, n) - getattr(retrains[r.seed], n)) for n in SHARES) for r in own
        ]
        spreads = {name: stdev(values) if len(own) > 1 else None for name, values in columns.items()}
        means, verdicts = (
            {name: fmean(values) for name, values in columns.items()},
            Counter(r.verdict for r in own),
        )
        rows.append(
            MethodRow.model_validate({"method": method, **means, "spreads": spreads, "verdicts": verdicts})
        )
    return tuple(rows)


def _latex(table: Benchmark) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [
        r"\begin{tabular}{lrrrrrrl}",
        r"\hline",
        line(["Method", *HEADINGS.values(), "Verdicts"]),
        r"\hline",
    ]
    lines += [line([latex_text(row.method), *row.cells(r" $\pm$ ")]) for row in table.rows]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def write_benchmark(out: Path, table: Benchmark) -> None:
    from splitaudit.reports import charts
    from splitaudit.reports.rendering import render  # which load matplotlib

    write_atomically(out / "benchmark.json", table.model_dump_json(indent=1))
    write_atomically(out / "benchmark.tex", _latex(table))
    flat = [
        row.model_dump(exclude={"spreads", "verdicts"})
        | {f"{name}_sd": row.spreads[name] for name in HEADINGS}
        | {"verdicts": row.cells()[-1]}
        for row in table.rows
    ]
    write_rows(out / "benchmark.csv", flat)
    plot = charts.methods_chart(
        [(r.method, r.gap, r.spreads["gap"] or 0, set(r.verdicts) == {PASS}) for r in table.rows]
    )
    write_atomically(out / "benchmark.svg", plot)
    write_atomically(
        out / "benchmark.html", render("benchmark.html", {"gaps": plot}, table=table, headings=HEADINGS)
    )
