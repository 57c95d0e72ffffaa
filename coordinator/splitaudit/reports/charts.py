"""Draws the report's figures, as SVG that also suits a paper."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from splitaudit.judging.measures import Measures
from splitaudit.judging.results import EdgeResult, Knowledge, Tails
from splitaudit.reports.findings import AuditReport, ClaimReport
from splitaudit.reports.plain_text import visible
from splitaudit_common.evidence.answers import SCORES

# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {"edge": "#0072b2", "server": "#d55e00", "joint": "#009e73", "all": "#cc79a7"}
GREY, INK = "#9aa3ad", "#1b2430"
MOST_BARS, LABEL_WIDTH = 30, 28
TONES = {"pass": COLOURS["joint"], "open": "#e69f00", "finding": "#b3261e"}


def _axes(labels: Sequence[str], along: str, row_height: float = 0.28) -> Axes:
    shown = [textwrap.fill(visible(label), LABEL_WIDTH, max_lines=3, placeholder=" …") for label in labels]
    row_height = max(row_height, *(0.1 + 0.17 * len(label.splitlines()) for label in shown))
    axes = Figure(figsize=(6, 1 + row_height * len(labels)), layout="constrained").subplots()
    # A name with dollar signs must not be read as a formula.
    axes.set_yticks(range(len(labels)), shown, parse_math=False)
    axes.set(ylim=(len(labels) - 0.4, -0.6), xlabel=textwrap.fill(along, 40), axisbelow=True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.grid(axis="x", color="#e3e6ea")
    return axes


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    # Text stays text, and the same figure gives the same file.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "splitaudit"}),
        warnings.catch_warnings(),
    ):
        # A glyph that this font lacks does no harm, since the reader's browser draws the text.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def repairs_chart(result: EdgeResult) -> str:
    bars = [("before", result.before, INK)] if result.before else []
    bars.append(("after", result.after, INK))
    bars += [
        (
            f"{trial.label} (void)" if trial.void else trial.label,
            trial.signal,
            GREY if trial.void else COLOURS[trial.location],
        )
        for trial in result.trials
    ]
    axes = _axes([label for label, _, _ in bars], f"{result.signal}, with its 95% interval")
    for row, (_, estimate, colour) in enumerate(bars):
        axes.hlines(row, estimate.low, estimate.high, colour, linewidth=2)
        axes.plot(estimate.value, row, "o", color=colour)
    for estimate in filter(None, (result.before, result.after)):
        axes.axvline(estimate.value, color=GREY, linestyle=":", linewidth=1)
    if result.signal == "forget accuracy":
        axes.set_xlim(-0.03, 1.03)
    return _svg(axes)


def footprint_chart(result: EdgeResult, known: Knowledge, classes: Sequence[str]) -> str:
    """Draws the footprint of the erased class, and of the classes that stay and have lost most."""
    staying = sorted(sorted(known.staying, key=known.staying.__getitem__)[: MOST_BARS - 1])
    axes = _axes(
        [result.subject, *(f"class {classes[label]}" for label in staying)],
        "footprint that is left, after over before",
    )
    if references := known.footprint.references:
        axes.axvspan(min(references), max(references), color=COLOURS["joint"], alpha=0.2, label="references")
        axes.plot(references, [0] * len(references), "|", color=COLOURS["joint"], markersize=14)
    axes.plot(
        [known.staying[label] for label in staying],
        range(1, len(staying) + 1),
        "o",
        color=GREY,
        label="stays",
    )
    if erased := known.footprint.claim:
        axes.hlines(0, erased.low, erased.high, COLOURS["server"], linewidth=2)
        axes.plot(erased.value, 0, "o", color=COLOURS["server"], label="erased")
    axes.axvline(1, color=GREY, linestyle=":", linewidth=1)
    axes.set_xlim(left=0)
    return _svg(axes)


def scores_chart(tails: Tails) -> str:
    states = {name: scores for name, scores in (("before", tails.before), ("after", tails.after)) if scores}
    figure = Figure(figsize=(6, 0.8 + 1.4 * len(states)), layout="constrained")
    panels = figure.subplots(len(states), sharex=True, squeeze=False)
    for (name, scores), [axes] in zip(states.items(), panels, strict=True):
        for label, counts, colour in (
            ("test samples", scores.outsiders, GREY),
            ("erased records", scores.members, COLOURS["server"]),
        ):
            shares = [count / max(1, sum(counts)) for count in counts]
            axes.stairs(
                shares,
                SCORES,
                fill=colour == GREY,
                color=colour,
                linewidth=2,
                label=label if name == "after" else None,
            )
        axes.set_ylabel(f"share, {name}")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "log-odds of the true class" + (",\nless what the references explain" if tails.calibrated else "")
    )
    return _svg(axes)


def methods_chart(rows: Sequence[tuple[str, float, float, str]]) -> str:
    """Draws each method's gap to a retrain.

    A row holds the method, its mean gap, that gap's standard deviation, and the tone of its gravest verdict.
    """
    axes = _axes([row[0] for row in rows], "mean gap to a retrain, in points", 0.36)
    for tone, label, marker in (
        ("pass", "passed", "o"),
        ("open", "not settled", "s"),
        ("finding", "rejected", "X"),
    ):
        points = [(place, 100 * gap, 100 * sd) for place, (_, gap, sd, own) in enumerate(rows) if own == tone]
        if points:
            places, gaps, spreads = zip(*points, strict=True)
            axes.errorbar(
                gaps, places, xerr=spreads, fmt=marker, markersize=8, color=TONES[tone], label=label
            )
    return _svg(axes)


def _by_location(values: dict[str, dict[str, float]], along: str) -> Axes:
    """Draws a group of bars for each class. Of many classes, it shows those with the largest values."""
    largest = sorted(values, key=lambda label: -max(values[label].values()))[:MOST_BARS]
    labels = [label for label in values if label in largest]
    locations = [location for location in COLOURS if location in values[labels[0]]]
    axes, height = _axes(labels, along, 0.12 + 0.12 * len(locations)), 0.8 / len(locations)
    for number, location in enumerate(locations):
        places = [place - 0.4 + height * (number + 0.5) for place in range(len(labels))]
        lengths = [values[label][location] for label in labels]
        axes.barh(places, lengths, height, color=COLOURS[location], label=location)
    return axes


def _is_flat(values: dict[str, dict[str, float]]) -> bool:
    """Returns whether no bar would be long enough to see. Such a figure is left out."""
    return all(abs(value) < 0.002 for bars in values.values() for value in bars.values())


def classes_chart(report: AuditReport) -> str:
    drops: dict[str, dict[str, float]] = {}
    for row in report.leading_rows:
        label = f"{row.edge}: {row.forget_name}" if len(report.setting.data) > 1 else row.forget_name
        label += ", retain data" if row.calibration == "retain" else ""
        drops.setdefault(label, {})[row.location] = row.forget_drop
    if _is_flat(drops):
        return ""
    axes = _by_location(drops, "fall in accuracy on the class, δf")
    axes.axvline(report.settings.thresholds.forget_drop, color=INK, linestyle=":", linewidth=1)
    return _svg(axes)


def sides_chart(claim: ClaimReport) -> str:
    """Draws what the simplest repair, of running statistics alone, does for each class and location."""
    several = len({judgement.edge for judgement in claim.judgements}) > 1
    rises: dict[str, dict[str, float]] = {
        f"{judgement.edge}: {judgement.subject}" if several else judgement.subject: {
            trial.location: trial.signal.value - judgement.after.value
            for trial in judgement.trials
            if trial.repair == judgement.trials[0].repair and not trial.aligned
        }
        for judgement in claim.judgements
    }
    if _is_flat(rises):
        return ""
    axes = _by_location(rises, f"rise in {claim.gravest.signal}")
    axes.set_xlim(min(0, axes.get_xlim()[0]), max(0.1, axes.get_xlim()[1]))
    return _svg(axes)


def drift_chart(measures: Measures) -> str:
    """Draws each layer's drift, in the model's order. Of many layers, it shows those that drifted most."""
    sides = (("edge", measures.edge_layers), ("server", measures.server_layers))
    layers = [(side, layer.layer, layer.mean + layer.variance) for side, drifts in sides for layer in drifts]
    layers = [layer for layer in layers if layer[2]]
    if not layers:
        return ""
    largest = sorted(layers, key=lambda layer: -layer[2])[:MOST_BARS]
    layers = [layer for layer in layers if layer in largest]
    axes = _axes([name for _, name, _ in layers], "drift of running statistics, Δμ + Δv")
    for side, _ in sides:
        if rows := [row for row, (layer_side, _, _) in enumerate(layers) if layer_side == side]:
            axes.barh(rows, [layers[row][2] for row in rows], 0.6, color=COLOURS[side], label=side)
    axes.set_xlim(left=0)
    return _svg(axes)
