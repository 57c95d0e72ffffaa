"""`benchmark` runs each method on each seed's model, measures it as papers do, and verifies it."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from splitaudit.cluster.session import Cluster
from splitaudit.cluster.tasks import Progress
from splitaudit.inputs.records import Records
from splitaudit.judging.rules import NEWEST
from splitaudit.provision.launching import running
from splitaudit.provision.options import Setup
from splitaudit.provision.provisioning import write_site
from splitaudit.provision.resolving import child_environment
from splitaudit.reports.comparison import Benchmark, Run, rows_of, write_benchmark
from splitaudit.requests.forget_sets import Erasure, resolve
from splitaudit.training.references import FIRST_SEED
from splitaudit.training.run import Training, plan_of
from splitaudit.versions.finder import Finder
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.train import train
from splitaudit.workflows.unlearn import UnchangedError, train_without
from splitaudit.workflows.verify import verify
from splitaudit_common.documents import Document, added, checked, parse
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import FieldCounts
from splitaudit_common.evidence.questions import Count
from splitaudit_common.files import check_out, printable_source, write_atomically
from splitaudit_common.user_code import split_reference

MOST_SEEDS = 32


class _Terms(Document):
    """Holds what a run that resumes must agree on. The run may add seeds and built-in methods."""

    setup: Setup
    forget: str
    training: Training
    constants: dict[str, float] = added({})


class _Saved(Document):
    format: Literal[1, 2]  # The runs of format 1 have another measure of MIA, and are made again.
    terms: _Terms
    originals: dict[int, str]
    runs: tuple[Run, ...]


def _erasure(setup: Setup, forget: str) -> Erasure:
    """Returns the data to forget.

    A share is drawn once, so that every seed's retrain is a reference for all.
    """
    if not forget.endswith("%"):
        return forget
    if not (re.fullmatch(r"\d+(\.\d+)?\s*%", forget) and 0 < (share := float(forget[:-1]) / 100) < 1):
        raise InputError(f"a share is above 0% and below 100%, such as 10%; got {forget!r:.40}")
    data = setup.data_config(setup.data or "digits").model_dump_json()
    command = [sys.executable, "-m", "splitaudit_edge.drawing", data, str(share)]
    return Records(json.loads(subprocess.check_output(command, env=child_environment())))


@dataclass
class _Bench:
    """Runs and judges the methods, and saves each result so that an interrupted benchmark can resume."""

    site: Coordinator
    forget: Erasure
    path: Path
    saved: _Saved

    def _keep(self, **changes: object) -> None:
        self.saved = self.saved.model_copy(update=changes)
        write_atomically(self.path, self.saved.to_json())

    def check(self, methods: Sequence[str]) -> None:
        """Refuses an unknown method or a bad forget set before any training is spent on it."""

        def work(cluster: Cluster, _: Finder) -> None:
            resolve(cluster, self.forget)
            known = {name for method in methods for name in plan_of(cluster, method).constants}
            if unknown := sorted(self.saved.terms.constants.keys() - known):
                raise InputError(f"none of these methods has a constant {unknown[0]!r:.40}")

        work_on(self.site, work, everyone=True)

    def original(self, seed: int) -> str:
        if seed not in self.saved.originals:
            settings: dict[str, Any] = self.saved.terms.training.model_dump() | {"seed": seed}
            self._keep(originals=self.saved.originals | {seed: train(self.site, **settings).version})
        return self.saved.originals[seed]

    def run(self, method: str, seed: int) -> None:
        """Runs one method on one seed's model, unless that has been done.

        A retrain has the original's schedule. Any other method has its own, with the same batch size.
        """
        if any((run.method, run.seed) == (method, seed) for run in self.saved.runs):
            return
        original, training = self.original(seed), self.saved.terms.training
        if method == "retrain":
            training = training.model_copy(update={"method": method, "seed": FIRST_SEED + seed})
        else:
            training = Training(method=method, seed=seed, bn="recalibrate", batch_size=training.batch_size)

        def work(cluster: Cluster, find: Finder) -> Run:
            known, given = plan_of(cluster, method).constants, self.saved.terms.constants
            own = training.replacing(constants={name: given[name] for name in given.keys() & known.keys()})
            erased, started = resolve(cluster, self.forget), time.perf_counter()
            try:
                version = train_without(find, original, erased, own, None).version
            # A method may change nothing, as when SSD selects no weight. That is a result too.
            except UnchangedError:
                version = original
            seconds, pair = time.perf_counter() - started, find(version).pair(cluster.edges[0])
            count = Count(measure="field", pair=pair, before=pair, after=pair, forget=erased, logits=True)
            answers = cluster.evidence.ask([(edge, count) for edge in cluster.edges], FieldCounts)

            def share(part: str) -> float:
                hits, total = (sum(getattr(answer, part)[end] for answer in answers) for end in (0, 1))
                return float(hits / total)

            shares = {
                "ua": 1 - share("forget"),
                "ra": share("retain"),
                "ta": share("test"),
                "mia": share("unseen"),
            }
            return checked(Run, method=method, seed=seed, version=version, seconds=seconds, **shares)

        runs = (*self.saved.runs, work_on(self.site, work, everyone=True))
        # A new retrain is a new reference for every run, so all are judged again.
        self._keep(
            runs=tuple(
                run.model_copy(update={"verdict": None}) if method == "retrain" else run for run in runs
            )
        )

    def judge(self, seed: int) -> None:
        waiting = [run for run in self.saved.runs if run.seed == seed and run.verdict is None]
        if not waiting:
            return
        retrains = [run.version for run in self.saved.runs if run.method == "retrain"]
        after = [run.version for run in waiting]
        claims = verify(
            self.site, before=self.original(seed), after=after, forget=self.forget, reference=retrains
        ).claims
        judged = {
            run: {
                "verdict": claim.verdict,
                "basis": claim.basis,
                "reason": claim.gravest.reason,
                "mark_left": (proof := claim.gravest.proof) and proof.marks and proof.marks.left,
            }
            for run, claim in zip(waiting, claims, strict=True)
        }
        self._keep(runs=tuple(run.model_copy(update=judged.get(run)) for run in self.saved.runs))


def benchmark(
    setup: Setup,
    forget: str,
    methods: Sequence[str],
    seeds: int,
    out: Path,
    settings: Mapping[str, Any],
    progress: Progress | None = None,
    constants: Mapping[str, float] | None = None,
) -> Benchmark:
    """Runs the benchmark in `out`. `settings` are the fields of Training, for the originals and retrains."""
    if not (methods and 1 <= seeds <= MOST_SEEDS):
        raise InputError(f"name at least one method, and from 1 to {MOST_SEEDS} seeds")
    check_out(out)
    own = tuple(method for method in methods if split_reference(method)[1])
    names = [split_reference(method)[1] or method for method in methods]
    terms = _Terms(
        setup=setup.model_copy(update={"methods": own}),
        forget=forget,
        training=checked(Training, **settings),
        constants=dict(constants or {}),
    )
    path, folder = out / "progress.json", out / "site"
    saved = (
        parse(_Saved, path.read_bytes(), path)
        if path.exists()
        else _Saved(format=2, terms=terms, originals={}, runs=())
    )
    if saved.format == 1:
        saved = saved.replacing(format=2, runs=())
    # While nothing has been trained, a mistyped option can still be corrected.
    if not saved.originals and saved.terms.setup == terms.setup:
        saved = saved.model_copy(update={"terms": terms})
    if saved.terms.digest() != terms.digest():
        raise InputError(
            f"{out} holds a benchmark with another model, data or settings. Choose another --out."
        )
    # Writing the site fails if the folder holds some other site.
    if not path.exists():
        write_site(folder, terms.setup, testbed=True)
        write_atomically(path, saved.to_json())
    chosen = range(terms.training.seed, terms.training.seed + seeds)
    with Coordinator(folder, progress) as site, running(site.fleet):
        # A run that was cut off starts anew, so that it is timed whole.
        site.fleet.database.forget_runs()
        bench = _Bench(site, _erasure(setup, forget), path, saved)
        bench.check(names)
        for seed in chosen:
            for method in dict.fromkeys(("retrain", *names)):
                bench.run(method, seed)
        for seed in chosen:
            bench.judge(seed)
    runs = tuple(run for run in bench.saved.runs if run.seed in chosen and run.method in ("retrain", *names))
    table = Benchmark(
        forget=forget,
        model=printable_source(setup.model),
        data=printable_source(str(setup.data)),
        marks=bool(setup.marks),
        seeds=seeds,
        rules=NEWEST,
        rows=rows_of(names, runs),
        runs=runs,
    )
    write_benchmark(out, table)
    return table
