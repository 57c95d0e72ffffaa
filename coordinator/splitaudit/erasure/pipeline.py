"""The seven stages of an erasure: exclude, retrain, verify, roll out, retire, purge and sign.

Nothing is deleted until the nodes' signed logs have shown that the new version never read the data, and
edges that have marks have found none in what is served. No receipt is written until it has passed the same
check that an auditor will run.

Each stage notes that it is done, but none relies on such a note: each looks at the site afresh. So after a
crash or an outage, `carry_out` is simply called again, and goes on from wherever the site is.

`carry_out` takes all seven on the evidence of the logs. The commands of `step_by_step.py` take one at a time,
on the evidence of tests, and there the operator does the training, the rollout and the retiring.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure import deletion, marks, retraining
from splitaudit.erasure.basis import LOGS, ClosingBasis, Progress
from splitaudit.erasure.holding_back import reason_to_hold_back, ways_forward
from splitaudit.erasure.look_alikes import decide_on
from splitaudit.erasure.options import ErasureOptions
from splitaudit.judging.results import PendingStep
from splitaudit.reports.outcomes import Erased
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.requests.approvals import ask_for_deletion
from splitaudit.requests.closing import (
    deliver_receipts,
    discard_draft,
    draft_receipt,
    summary_of,
    tell_nodes_of_closing,
)
from splitaudit.requests.confirmation import ErasureProgress, needs_no_repeat, visit
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.pending_steps import obstacles_to_excluding
from splitaudit.requests.request import Request, read_open_requests
from splitaudit.requests.restore_sync import require_no_hold
from splitaudit.store.requests import Stage
from splitaudit.training.accuracy import compared
from splitaudit.training.lineage import UnrepeatableError
from splitaudit.versions.activation import Serving, changing_alone, last_live
from splitaudit.versions.finder import Finder
from splitaudit.workflows import rollout
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, NodeError, OutageError, short
from splitaudit_common.evidence.questions import Source
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.evidence.version import Version
from splitaudit_common.registry import transitions


@dataclass(frozen=True)
class Run:
    """What the stages have settled so far. It never changes, so that a stage can be tried again."""

    options: ErasureOptions
    requests: tuple[str, ...]  # The requests that go on to the next stage.
    version: str  # The version that is to be live.
    result: Erased
    retrained: bool = False
    basis: ClosingBasis = LOGS

    def record_stage(self, stage: Stage, cluster: Cluster) -> None:
        cluster.fleet.database.requests.advance(self.requests, stage)

    def leaving_open(self, names: Sequence[str], reason: PendingStep) -> "Run":
        """Returns the run without these requests. The others go on."""
        result = self.result.replacing(open=self.result.open | dict.fromkeys(names, (reason,)))
        return replace(
            self, requests=tuple(name for name in self.requests if name not in names), result=result
        )


def carry_out(site: Coordinator, options: ErasureOptions) -> Erased:
    """Takes the open requests through every stage.

    The nodes are attested anew after the retrain, which may have taken hours, and again before they sign.
    """
    with holding_site_lock(site.fleet.folder):
        run = work_on(site, lambda cluster, find: retrain(find, exclude(cluster, options)))
        if not (run.requests or run.retrained):
            return _with_receipts(site.fleet, run.result, options) if options.may_train else run.result
        site.fleet.database.requests.advance(run.requests, "retrained")
        site.fleet.progress("Rolling out, and deleting old models", 0)
        run = work_on(site, partial(_replace_the_model, run))
        site.fleet.progress("Signing the receipts", 0)
        return work_on(site, partial(sign, run)) if run.requests else run.result


def _replace_the_model(run: Run, cluster: Cluster, find: Finder) -> Run:
    """Takes stages 3 to 6, while no other coordinator can change what is served."""
    with changing_alone(cluster) as serving:
        if serving.found.version not in (None, run.result.before, run.version):
            raise NodeError("another version went live during the retrain; run the command again")
        version = find.registered(run.version)
        progresses = visit(cluster, read_open_requests(cluster.fleet, run.requests), version)
        verify(cluster, run, progresses)
        run = _commit(cluster, run, progresses)
        roll_out(cluster, run, serving, version)
        tested = marks.require_gone(cluster, run.requests, run.version)
        retired = retire(cluster, run, progresses)
        purge(cluster, run)
    return replace(run, result=run.result.replacing(retired=retired, marks=tested))


def exclude(cluster: Cluster, options: ErasureOptions) -> Run:
    """Stage 1: chooses the requests whose data every edge keeps out.

    The edges were told of them by `work_on`, as they are before any other work.
    """
    requests, live = read_open_requests(cluster.fleet, options.only), last_live(cluster)
    for request in requests:
        if decision := options.decision_on(request):
            decide_on(cluster, request.name, decision)
    # What would stop a later stage is looked for now, so that no retrain is wasted.
    deletion.require_room_for_receipts(cluster, requests, options.out)
    deleting = [request for request in requests if options.deletes_originals_of(request)]
    for request in deleting:
        if not request.filed.deletion_asked:
            deletion.require_deletable(cluster, request)
    if deleting:
        ask_for_deletion(cluster.fleet, [request.name for request in deleting])
    filed = cluster.fleet.database.registry.erasures  # Some may now await an approval.
    requests = [replace(request, filed=filed[request.name]) for request in requests]
    pending = obstacles_to_excluding(cluster, requests)
    ready = tuple(request.name for request in requests if request.name not in pending)
    run = Run(options, ready, live, Erased(open=pending, before=live, version=live, away=cluster.away))
    run.record_stage("excluded", cluster)
    return run


def retrain(find: Finder, run: Run) -> Run:
    """Stage 2: makes a version that never read the data, unless the live one never did."""
    cluster, options, live = find.cluster, run.options, run.version
    if not run.requests and cluster.attestation.version:
        return run
    old = cluster.fleet.registry().versions[live]
    retraining.restore_base(find, live, options.fallback)
    progresses = visit(cluster, read_open_requests(cluster.fleet, run.requests), old.version)
    in_live_model = [progress.request.name for progress in progresses if not needs_no_repeat(old, [progress])]
    others = tuple(name for name in run.requests if name not in in_live_model)
    # A restored site may have lost the version that it last served, and then makes that one again.
    if not options.may_train or not (in_live_model or old.retired):
        return replace(run, requests=others)
    try:
        plan = retraining.plan_retrain(cluster, live, progresses, options.fallback, options.skip_away)
    except (UnrepeatableError, retraining.EdgeNeededError) as error:
        if not others:
            raise
        is_away = isinstance(error, retraining.EdgeNeededError)
        reason = PendingStep(
            step="away" if is_away else "unlearn", what=str(error), fix="splitaudit erasure run"
        )
        return run.leaving_open(in_live_model, reason)
    return _train_or_hold_back(find, run, plan, in_live_model)


def _train_or_hold_back(
    find: Finder, run: Run, plan: retraining.RetrainPlan, in_live_model: Sequence[str]
) -> Run:
    """Carries out the plan. `in_live_model` names the requests whose data the live version may know."""
    version, passes = retraining.retrain(find, plan, run.options.fallback)
    name, max_drop = version.digest(), run.options.max_accuracy_drop
    accuracy = None if plan.is_slight and max_drop is None else compared(find.cluster, version, max_drop)
    result = plan.noted_in(run.result).replacing(passes=passes, accuracy=accuracy)
    if cause := reason_to_hold_back(find.cluster, plan, accuracy, max_drop):
        what = f"version {short(name)} is ready, but {cause}. Nothing was deleted"
        held = replace(run, result=result.replacing(held_back=True))
        return held.leaving_open(
            in_live_model, PendingStep(step="rollout", what=what, fix=ways_forward(plan))
        )
    return replace(run, version=name, result=result.replacing(version=name), retrained=True)


def verify(cluster: Cluster, run: Run, progresses: Sequence[Progress]) -> None:
    """Stage 3: raises unless the signed evidence shows the new version to be free of the requests' data."""
    for progress in progresses:
        progress.require_proof()
    run.record_stage("verified", cluster)


def _commit(cluster: Cluster, run: Run, progresses: Sequence[ErasureProgress]) -> Run:
    """Records that the erasure goes ahead. If the originals go too, it can no longer be cancelled."""
    fleet = cluster.fleet
    deletion.require_receipts_to_fit(cluster, progresses, run.options.out)
    # Until every edge has been asked, an id may turn out to be ambiguous, so its file waits.
    obstacles = {
        request.name: deletion.obstacle_to_deleting(cluster, request)
        for request in (progress.request for progress in progresses)
        if run.options.deletes_originals_of(request) and deletion.every_edge_has_answered(cluster, request)
    }
    # A file that an edge may not delete must not keep the data in the model. The receipt names it.
    deleting = tuple(name for name, obstacle in obstacles.items() if not obstacle)
    warnings = tuple(f"The originals of {name} stay: {why}." for name, why in obstacles.items() if why)
    require_no_hold(fleet, fleet.registry(), run.requests)
    fleet.change(transitions.Commit(names=run.requests, version=run.version, deleting=deleting))
    leave_notes(fleet, (*cluster.edges, *cluster.replicas))
    return replace(run, result=run.result.replacing(deleting=deleting, warnings=warnings))


def roll_out(cluster: Cluster, run: Run, serving: Serving, version: Version) -> None:
    """Stage 4: has every node that is present serve `version`, and nothing else."""
    stranded = [edge for edge in cluster.edges if not cluster.states.holder_of(version.state_of(edge))]
    if stranded and serving.on[SERVER] == [version]:
        # No edge that is present has the new half to give them, and the server refuses their old one.
        for edge in stranded:
            serving.switch(edge, [], "its version was retired")
    elif serving.found.problems or any(versions != [version] for versions in serving.on.values()):
        rollout.move_nodes(cluster, serving, version, unverified=True, past_erasure=True)
    run.record_stage("rolled-out", cluster)


def retire(cluster: Cluster, run: Run, progresses: Sequence[ErasureProgress]) -> tuple[str, ...]:
    """Stage 5: marks as retired every version that may know the data, and returns those."""
    retired = deletion.versions_to_retire(cluster, progresses)
    spared = frozenset(deletion.clean_versions(cluster, progresses))
    cluster.fleet.change(transitions.RetireAllBut(names=run.requests, spared=spared))
    run.record_stage("retired", cluster)
    return retired


def purge(cluster: Cluster, run: Run) -> None:
    """Stage 6: has each node delete the data, and every state that no kept version uses."""
    registry = cluster.fleet.registry()
    solve = registry.versions[run.version].solve
    summed = solve.rosters if solve and run.basis.is_exact else {}
    order = Wiping(
        lease=cluster.leases.nonce,
        erasures=run.requests,
        keep=tuple(sorted(registry.states)),
        originals=run.result.deleting,
        on_legal_hold=registry.on_legal_hold,  # One may have come since the commit.
        keep_rosters=not run.basis.is_exact,
        keep_sums=tuple(Source(edge=edge, roster=roster) for edge, roster in summed.items()),
    )
    cluster.catch_up_replicas()
    cluster.tasks.each(
        lambda node: cluster.fleet.nodes[node].wipe(order), [*cluster.nodes, *cluster.replicas]
    )
    run.record_stage("purged", cluster)


def sign(run: Run, cluster: Cluster, find: Finder) -> Erased:
    """Stage 7: has the nodes say what they still hold, and closes each request that all have confirmed."""
    fleet, pending, reports = cluster.fleet, dict(run.result.open), dict[str, ReceiptReport]()
    with cluster.leases.alone():
        requests = read_open_requests(fleet, run.requests)
        for progress in run.basis.gather(cluster, requests, find.registered(run.version, retired=True)):
            name = progress.request.name
            if steps := progress.pending_steps(cluster):
                progress.leave_open(fleet, steps)
                pending[name] = steps
            else:
                reports[name] = draft_receipt(fleet, name, progress.receipt(cluster))
        _close(fleet, run, reports, requests)
        tell_nodes_of_closing(cluster, reports)
    result = run.result.replacing(open=pending, away=run.result.away | cluster.away)
    return _with_receipts(fleet, result, run.options)


def _close(fleet: Fleet, run: Run, reports: Mapping[str, ReceiptReport], requests: Sequence[Request]) -> None:
    closing = transitions.Close(
        receipts={name: summary_of(report) for name, report in reports.items()},
        opened={name: report.opened.isoformat() for name, report in reports.items()},
        casework={request.name: request.filed.casework for request in requests},
        version=run.version,
        unmark_others=not run.basis.is_exact,
    )
    try:
        fleet.change(closing)
    except (InputError, NodeError) as error:
        if not isinstance(error, OutageError):  # After an outage, the server may have closed them.
            for name in reports:
                discard_draft(fleet, name)
        raise


def _with_receipts(fleet: Fleet, result: Erased, options: ErasureOptions) -> Erased:
    """Hands over the new receipts, with any that an interrupted run has left, and adds what they say.

    If the command named a request, `complete` speaks of that one alone.
    """
    delivered, named = deliver_receipts(fleet, options.out), options.named
    reports = {name: report for name, (_, report) in delivered.items()}
    asked_for = [named] if named else [*reports, *result.open]
    warnings = [*result.warnings, *(result.accuracy.warnings if result.accuracy else ())]
    warnings += [warning for report in reports.values() for warning in report.warnings]
    return result.replacing(
        closed=tuple(reports),
        receipts={name: str(path) for name, (path, _) in delivered.items()},
        complete=bool(asked_for) and all(name in reports and reports[name].complete for name in asked_for),
        tallies={name: report.tally for name, report in reports.items()},
        remains={name: tuple(report.remains) for name, report in reports.items()},
        warnings=tuple(dict.fromkeys(warnings)),
    )
