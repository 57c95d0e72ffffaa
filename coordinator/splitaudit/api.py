"""The Python API: one method for each command that works on a site."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from splitaudit.judging import audit as auditing
from splitaudit.judging.coherence import Attestation
from splitaudit.judging.intervals import BEFORE, THIS, Paired
from splitaudit.judging.judgement import VerifyReport
from splitaudit.judging.measures import case_of
from splitaudit.judging.setting import survey
from splitaudit.judging.verdicts import PASS
from splitaudit.judging.verification import Claimed
from splitaudit.site import attesting, examining, forgetting, versions
from splitaudit.site.fleet import Fleet, Progress
from splitaudit.site.forgetting import Classes, Erasure
from splitaudit.site.naming import Finder, Model
from splitaudit.site.results import Difference, Logs, NewVersion, Status, Unlearned
from splitaudit.site.rollout import roll_out
from splitaudit.site.succession import check_succession, training_digest
from splitaudit.site.training import Training, TrainingRun
from splitaudit.site.versions import LIVE
from splitaudit.site.workbench import Workbench
from splitaudit_common.config import SERVER
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Tally
from splitaudit_common.evidence.questions import Calibration, Count, Forget, Recalibration
from splitaudit_common.files import printable_name
from splitaudit_common.states.version import Claim, Version


class Site:
    """Running nodes, reached through their site.toml. Use it in a `with` block.

    Wherever a method takes a model, give a tag, a version's id, "live" or a checkpoint's path.
    Errors are InputError, NodeError and IntegrityError.
    """

    def __init__(
        self, path: Path | str, progress: Progress | None = None, checkpoint_key: str | None = None
    ) -> None:
        self.fleet = Fleet(Path(path), progress)
        self._checkpoint_key = checkpoint_key

    def __enter__(self) -> "Site":
        return self

    def __exit__(self, *_: object) -> None:
        self.fleet.close()

    @contextmanager
    def _working(
        self, edges: Sequence[str] = (), tag: str | None = None
    ) -> Iterator[tuple[Workbench, Finder]]:
        versions.check_tag(tag)
        edges = self.fleet.edges(edges)
        attestation = attesting.require_present(self.fleet, [SERVER, *edges])
        with ExitStack() as leases:
            bench = Workbench(self.fleet, edges, leases)
            yield bench, Finder(bench, attestation, self._checkpoint_key)

    def _publish(
        self,
        bench: Workbench,
        version: Version,
        origin: str,
        tag: str | None,
        activate: bool,
        claim: Claim | None = None,
    ) -> NewVersion:
        versions.register(bench, version, origin, tag, claim)
        if activate:
            roll_out(bench, version)
        attesting.attest(self.fleet, list(bench.nodes))  # so that the new log entries are remembered
        return NewVersion(version=version.digest(), tag=tag, active=activate)

    def attest(self, accept_logs: Sequence[str] = ()) -> Attestation:
        """What every node serves, measured in its memory and signed over a fresh nonce."""
        self.fleet.edges([name for name in accept_logs if name != SERVER])
        return attesting.attest(self.fleet, list(self.fleet.nodes), accept_logs)

    def status(self) -> Status:
        attestation = self.attest()
        registry = self.fleet.server.read_registry() if SERVER in attestation.nodes else None
        return Status(**dict(attestation), registry=registry)

    def log(self, nodes: Sequence[str] = ()) -> Logs:
        """The nodes' provenance logs, checked against their signed heads."""
        self.fleet.edges([name for name in nodes if name != SERVER])
        return examining.read_logs(self.fleet, nodes or list(self.fleet.nodes))

    def snapshot(self, *, tag: str | None = None, activate: bool = False) -> NewVersion:
        """Keeps what the nodes have in memory, drifted or not, as a version."""
        with self._working(tag=tag) as (bench, find):
            return self._publish(bench, find(LIVE), "snapshot", tag, activate, find.claim_of(LIVE))

    def import_checkpoint(
        self, path: Path | str, *, tag: str | None = None, activate: bool = False
    ) -> NewVersion:
        with self._working(tag=tag) as (bench, find):
            return self._publish(
                bench, find(Path(path)), f"import {printable_name(Path(path))}", tag, activate
            )

    def export(self, path: Path | str, model: Model = LIVE, *, edge: str | None = None) -> str:
        """Writes safetensors, or a plain state dict for any other suffix. Returns the version's id."""
        from splitaudit.site.transfer import download

        with self._working([edge] if edge else ()) as (bench, find):
            version = find(model)
            if len({version.state_of(name) for name in bench.edges}) > 1:
                raise InputError(
                    "the edges have buffers of their own in this version. Choose one with --edge."
                )
            download(bench, version, bench.edges[0], Path(path))
            return version.digest()

    def tag(self, model: str, tag: str) -> str:
        with self._working(tag=tag) as (bench, find):
            version, registry = find.registered(model), self.fleet.server.read_registry()
            versions.update(bench.fleet, registry, registry.versions[version.digest()], tag)
            return version.digest()

    def rollout(self, model: str = LIVE, *, unverified: bool = False) -> Attestation:
        """Makes every node serve a registered version. Rolling out "live" repairs drift."""
        with self._working() as (bench, find):
            return roll_out(bench, find.registered(model), unverified)

    def diff(self, before: Model, after: Model, *, edge: str | None = None) -> Difference:
        with self._working([edge] if edge else ()) as (bench, find):
            old, new = find(before), find(after)
            by_edge = {name: bench.compare(name, old.pair(name), new.pair(name)) for name in bench.edges}
        on_server = next(iter(by_edge.values()))[1]
        on_edges = {name: drifts[0] for name, drifts in by_edge.items()}
        distinct = set(on_edges.values())
        sides = ({"edge": distinct.pop()} if len(distinct) == 1 else on_edges) | {"server": on_server}
        theta = math.hypot(*(drift.theta for drift in sides.values()))
        return Difference(case=case_of(list(sides.values())), delta_theta=theta, sides=sides)

    def recalibrate(
        self,
        model: Model = LIVE,
        *,
        location: str = "joint",
        calibration: str = "all",
        forget: Erasure | None = None,
        edge: str | None = None,
        tag: str | None = None,
        activate: bool = False,
        **settings: Any,
    ) -> NewVersion:
        """Re-estimates running statistics on one edge's data. `settings`: estimator, batch_size, seed."""
        if (calibration == "all") != (forget is None):
            raise InputError("--calibration forget or retain and a forget set go together")
        with self._working(tag=tag) as (bench, find):
            if edge is None and len(bench.edges) > 1:
                raise InputError("say with --edge whose data calibrates")
            [edge], parent = self.fleet.edges([edge] if edge else ()), find(model)
            erased = Forget() if forget is None else forgetting.resolve(bench, forget)
            defaults = self.fleet.config.audit.model_dump(include={"estimator", "batch_size", "seed"})
            data = checked(Calibration, forget=erased, part=calibration, **defaults | settings)
            where = "joint" if location == "all" else location
            [pair] = bench.recalibrate(
                [checked(Recalibration, edge=edge, pair=parent.pair(edge), location=where, calibration=data)]
            )
            states = {name: parent.state_of(name) for name in bench.edges} | {edge: pair.edge}
            origin = f"recalibrate {where} on {calibration} data"
            return self._publish(
                bench, Version.binding(pair.server, states), origin, tag, activate, find.claim_of(model)
            )

    def train(
        self, start: Model | None = None, *, tag: str | None = None, activate: bool = False, **settings: Any
    ) -> NewVersion:
        """Split training, from a seed unless `start` is given. `settings` are the fields of Training."""
        training = checked(Training, **settings)
        with self._working(tag=tag) as (bench, find):
            parent = None if start is None else find(start)
            run = TrainingRun(bench, parent, training, Forget())
            version = run.train()
            pair = version.pair(bench.edges[0])
            [tally] = bench.ask(
                [(bench.edges[0], Count(measure="accuracy", pair=pair, before=pair, after=pair))], Tally
            )
            accuracy = Paired.of(tally, range(len(tally.cells)), BEFORE, THIS).first.value
            made = self._publish(
                bench, version, "train", tag, activate, find.claim_of(start) if start else None
            )
            run.finish()
            return made.model_copy(update={"loss": run.loss, "test_accuracy": accuracy})

    def audit(
        self,
        model: Model = LIVE,
        *,
        forget: Classes | None = None,
        edges: Sequence[str] = (),
        out: Path | str | None = None,
        **settings: Any,
    ) -> auditing.AuditReport:
        """Algorithm 1 for each class. `settings` are the fields of AuditSettings, over site.toml's."""
        chosen = checked(auditing.AuditSettings, **dict(self.fleet.config.audit) | settings)
        examining.check_out(out)
        with self._working(edges) as (bench, find):
            classes = () if forget is None else forgetting.class_indices(forget, bench.classes)
            question = auditing.AuditQuestion(
                version=find(model), edges=bench.edges, classes=classes, settings=chosen
            )
            bench.question = question.digest()
            survey(bench, bench.edges, Forget())
            started = time.perf_counter()
            report = auditing.audit(bench, question).model_copy(
                update={"seconds": time.perf_counter() - started}
            )
            examining.conclude(bench, question, report, out)
            return report

    def verify(
        self,
        *,
        after: Model | Sequence[Model],
        forget: Erasure,
        before: Model | None = None,
        reference: Model | None = None,
        after_classes: Sequence[str] = (),
        edges: Sequence[str] = (),
        out: Path | str | None = None,
    ) -> VerifyReport:
        """Judges the claim that each `after` has forgotten what `before` knew."""
        examining.check_out(out)
        with self._working(edges) as (bench, find):
            erased = forgetting.resolve(bench, forget)
            afters = [after] if isinstance(after, str | Path) else list(after)
            question = examining.question_of(find, before, afters, reference, erased, after_classes)
            return examining.verify(bench, question, out)

    def unlearn(
        self,
        model: Model = LIVE,
        *,
        forget: Erasure,
        reference: Model | None = None,
        tag: str | None = None,
        activate: bool = False,
        unverified: bool = False,
        export: Path | str | None = None,
        out: Path | str | None = None,
        **settings: Any,
    ) -> Unlearned:
        """Derives a version without the data, and verifies it. Activating needs a pass, or `unverified`."""
        training = checked(Training, **{"method": "retrain", "bn": "recalibrate"} | settings)
        examining.check_out(out)
        with self._working(tag=tag) as (bench, find):
            erased = forgetting.resolve(bench, forget)
            data, inherited = survey(bench, bench.edges, erased), find.claim_of(model)
            if not any(each.forget for each in data.values()):
                raise InputError("the forget set is empty: no edge has training samples of it")
            check_succession(self.fleet.server.read_registry(), inherited, erased, data)
            # A second go at the same deletion is judged against the version that still knew the data.
            again = inherited.before if inherited and inherited.forget == erased else None
            question = examining.question_of(find, again or model, [model], reference, erased)
            before, start = question.before, question.after[0].version
            assert before is not None
            versions.register(bench, start, f"before {training.method}", None, inherited)
            run = TrainingRun(bench, start, training, erased)
            version = run.train()
            if version == start:
                raise InputError("training changed nothing. Use a higher --learning-rate.")
            claim = Claim(before=before.digest(), forget=erased, data=training_digest(data))
            made = self._publish(bench, version, f"unlearn by {training.method}", tag, False, claim)
            run.finish()
            if export:  # now, so that an error in verifying does not cost a testbed its training
                self.export(export, made.version)
            claimed = Claimed(name=tag or training.method, version=version)
            report = examining.verify(bench, question.model_copy(update={"after": (claimed,)}), out)
            active = activate and (unverified or report.verdict == PASS)
            if active:
                roll_out(bench, version, unverified)
            return Unlearned(**dict(made) | {"active": active, "loss": run.loss}, verification=report)
