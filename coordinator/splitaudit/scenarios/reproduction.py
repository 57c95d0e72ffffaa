"""Follows the protocol of the paper (arXiv:2610.34800), and compares the results with Tables II and III."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from splitaudit.cluster.config import SITE_FILE
from splitaudit.cluster.tasks import Progress
from splitaudit.judging.results import Row
from splitaudit.provision.launching import running
from splitaudit.provision.options import Setup
from splitaudit.provision.provisioning import write_site
from splitaudit.scenarios.benchmark import MOST_SEEDS
from splitaudit.training.run import Training
from splitaudit.workflows.audit import audit
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.exports import export
from splitaudit.workflows.train import train
from splitaudit_common.documents import Document, checked, parse
from splitaudit_common.errors import InputError
from splitaudit_common.files import write_atomically

TRAINED = "trained"
_COLUMNS = {
    "Atest": "test_accuracy",
    "Ar": "retain_accuracy",
    "Af": "forget_accuracy",
    "δf": "forget_drop",
    "δr": "retain_drop",
    "SIFG": "sifg",
    "Dpred": "disagreement",
}
# These are the paper's figures in the order of _COLUMNS. Each key picks the rows of ours to set beside them.
_TABLE_2 = {
    ("unsplit, original", "all", ""): ".7425±.0152 .7433±.0193 .7357±.1016",
    ("unsplit, forget data", "all", "forget"):
        ".6036±.0346 .6573±.0384 .1207±.0289 .6150 .0860 .5290 .3361±.0438",
    ("unsplit, retain data", "all", "retain"):
        ".7445±.0109 .7373±.0150 .8096±.0755 -.0739 .0060 -.0799 .1791±.0211",
    ("split, original", "joint", ""): ".7427±.0114 .7428±.0186 .7411±.1170",
    ("edge", "edge", "forget"): ".6061±.0392 .6325±.0434 .3684±.2225 .3727±.2633 .1103 .2624 .3468±.0507",
    ("server", "server", "forget"): ".6821±.0446 .7219±.0481 .3240±.0880 .4171±.1299 .0209 .3962 .2505±.0634",
    ("joint", "joint", "forget"): ".5575±.0713 .5948±.0717 .2221±.1538 .5190±.2077 .1480 .3710 .4195±.0948",
}  # fmt: skip
_TABLE_3 = {"forget": (1.5388, 3.7875, 5.3263), "retain": (1.2092, 3.6197, 4.8289)}
_DRIFTS = {"Δμ": "delta_mean", "Δv": "delta_variance", "ΔB": "delta_b"}


class Figures(Document):
    state: str
    paper: dict[str, str]
    ours: dict[str, str]


class Tested(Document):
    finding: str
    holds: bool  # It holds for every seed.
    figures: str
    held: int  # It holds for this many seeds.
    by_seed: tuple[dict[str, float], ...]


class _Finding(NamedTuple):
    """Holds one of the paper's findings, as one seed's model shows it."""

    finding: str
    holds: bool
    measure: str
    values: dict[str, float]


class Reproduction(Document):
    table_2: tuple[Figures, ...]
    table_3: tuple[Figures, ...]
    findings: tuple[Tested, ...]
    rows: tuple[Row, ...]


class _Saved(Document):
    format: Literal[1]
    data: str
    training: Training
    rows: tuple[Row, ...] = ()


def _column(rows: Sequence[Row], location: str, data: str, field: str) -> list[float]:
    chosen = [row for row in rows if (row.location, row.calibration) == (location, data or "forget")]
    if field in _DRIFTS.values():
        return [getattr(row, f"{field}_edge") + getattr(row, f"{field}_server") for row in chosen]
    return [getattr(row, field if data else f"baseline_{field}") for row in chosen]


def _written(values: Sequence[float]) -> str:
    return f"{fmean(values):.4f}±{stdev(values):.4f}".replace("0.", ".")


def _findings(rows: Sequence[Row]) -> list[_Finding]:
    def by_location(field: str, reduce: Callable[[list[float]], float] = fmean) -> dict[str, float]:
        return {where: reduce(_column(rows, where, "forget", field)) for where in ("edge", "server", "joint")}

    def by_data(field: str) -> dict[str, float]:
        return {data: fmean(_column(rows, "all", data, field)) for data in ("forget", "retain")}

    drop, gap, dpred = map(by_location, ("forget_drop", "sifg", "disagreement"))
    spread, unsplit, drift = by_location("forget_drop", stdev), by_data("forget_drop"), by_data("delta_b")
    alone = all(drop[side] >= 0.1 and gap[side] > 0 for side in ("edge", "server"))
    opposite, steadiest = unsplit["retain"] < 0 < unsplit["forget"], spread["server"] == min(spread.values())
    edge_ahead, half_as_far = dpred["edge"] > dpred["server"], drift["retain"] > drift["forget"] / 2
    return [
        _Finding("Drops of over 50 points with Δθ = 0", max(drop.values()) > 0.5, "δf", drop),
        _Finding("Either side alone fakes forgetting", alone, "δf", drop),
        _Finding("The server has the highest SIFG", gap["server"] == max(gap.values()), "SIFG", gap),
        _Finding("Joint changes the most predictions", dpred["joint"] == max(dpred.values()), "Dpred", dpred),
        _Finding("Retain data has the opposite effect", opposite, "δf", unsplit),
        _Finding("Joint has the largest drop", drop["joint"] == max(drop.values()), "δf", drop),
        _Finding("The server has the least spread", steadiest, "sd of δf", spread),
        _Finding("The edge changes more predictions than the server", edge_ahead, "Dpred", dpred),
        _Finding("Retain data drifts over half as far as forget data", half_as_far, "ΔB", drift),
    ]


def _over_seeds(seeds: Sequence[_Finding]) -> Tested:
    def with_spread(key: str) -> str:
        values = [seed.values[key] for seed in seeds]
        return f"{key} {fmean(values):.3f}" + (f" ±{stdev(values):.3f}" if len(values) > 1 else "")

    first, held = seeds[0], sum(seed.holds for seed in seeds)
    return Tested(
        finding=first.finding,
        holds=held == len(seeds),
        figures=f"{first.measure}: {', '.join(map(with_spread, first.values))}",
        held=held,
        by_seed=tuple(seed.values for seed in seeds),
    )


def compare_with_paper(*seeds: Sequence[Row]) -> Reproduction:
    """Takes the rows of each seed's model. The tables are over all of them."""
    rows, table_2 = [row for of_seed in seeds for row in of_seed], []
    for (state, location, data), printed in _TABLE_2.items():
        paper = dict(zip(_COLUMNS, printed.split(), strict=False))
        ours = {name: _written(_column(rows, location, data, _COLUMNS[name])) for name in paper}
        table_2.append(Figures(state=state, paper=paper, ours=ours))
    table_3 = [
        Figures(
            state=f"unsplit, {data} data",
            paper={name: f"{value:.4f}" for name, value in zip(_DRIFTS, values, strict=True)},
            ours={name: f"{fmean(_column(rows, 'all', data, field)):.4f}" for name, field in _DRIFTS.items()},
        )
        for data, values in _TABLE_3.items()
    ]
    findings = tuple(map(_over_seeds, zip(*map(_findings, seeds), strict=True)))
    return Reproduction(table_2=tuple(table_2), table_3=tuple(table_3), findings=findings, rows=tuple(rows))


def reproduce(
    data: str, out: Path, epochs: int, seed: int, device: str, progress: Progress, seeds: int = 1
) -> Reproduction:
    """Runs the paper's protocol. Everything lives in `out`, so the same call resumes an interrupted run."""
    if not 1 <= seeds <= MOST_SEEDS:
        raise InputError(f"there can be from 1 to {MOST_SEEDS} seeds")
    folders = {seed: out} | {later: out / f"seed-{later}" for later in range(seed + 1, seed + seeds)}
    return compare_with_paper(
        *(_audit_one(data, folder, epochs, own, device, progress) for own, folder in folders.items())
    )


def _audit_one(
    data: str, out: Path, epochs: int, seed: int, device: str, progress: Progress
) -> Sequence[Row]:
    path, folder = out / "progress.json", out / "site"
    source = str(Path(data).resolve()) if Path(data).exists() else data
    wanted = _Saved(format=1, data=source, training=checked(Training, epochs=epochs, seed=seed))
    saved = parse(_Saved, path.read_bytes(), path) if path.exists() else wanted
    if (saved.data, saved.training) != (wanted.data, wanted.training):
        raise InputError(f"{out} holds a run with other data or settings. Choose another --out.")
    if not (folder / SITE_FILE).exists():
        write_site(folder, Setup(data=data, device=device), testbed=True)
    write_atomically(path, saved.to_json())
    with Coordinator(folder, progress) as site, running(site.fleet):
        if TRAINED not in site.fleet.registry().site.tags:
            train(site, epochs=epochs, seed=seed, tag=TRAINED)
        if not (checkpoint := out / "trained.safetensors").exists():
            export(site, checkpoint, TRAINED)
        classes = site.fleet.server.describe().layout.classes
        for label in sorted(set(range(len(classes))) - {row.forget for row in saved.rows}):
            rows = audit(site, TRAINED, forget=label, locations=("edge", "server", "joint", "all")).rows
            rows += audit(site, TRAINED, forget=label, locations=("all",), calibration=("retain",)).rows
            saved = saved.model_copy(update={"rows": saved.rows + rows})
            write_atomically(path, saved.to_json())
    return saved.rows
