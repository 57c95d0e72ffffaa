"""The ways into the erasure pipeline: `erase`, `erasure run`, and the runs of `watch`."""

from collections.abc import Collection
from dataclasses import replace
from datetime import date
from typing import Any

from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure.dry_run import preview_erase, preview_with_queue
from splitaudit.erasure.filing import cannot_be_filed, file_queued, new_casework, record_request
from splitaudit.erasure.follow_up import finish
from splitaudit.erasure.options import ErasureOptions
from splitaudit.erasure.pipeline import carry_out
from splitaudit.judging.results import PendingStep
from splitaudit.reports.outcomes import Erased
from splitaudit.requests.confirmation import unconfirmed_by
from splitaudit.requests.drafting import check_name
from splitaudit.requests.forget_sets import Erasure, Requested
from splitaudit.requests.queue import RequestQueue
from splitaudit.workflows.coordinator import Coordinator, look_at
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.version import DUE_DAYS


def erase(
    site: Coordinator,
    name: str,
    forget: Erasure | None = None,
    *,
    due_days: int = DUE_DAYS,
    received: date | str | None = None,
    reference: str = "",
    **options: Any,
) -> Erased:
    """Opens a request, and takes it to its end with every other that is open. `options` are as in `run`.

    A request that is closed already is finished, if anything remained of it. `forget` may then be left out.
    """
    check_name(name)
    chosen = replace(ErasureOptions.of(**options), named=name)
    data = Requested(name) if forget is None else forget
    casework = new_casework(site.fleet, received, reference)
    if chosen.dry_run:
        return look_at(site, lambda cluster, _: preview_erase(cluster, chosen, name, data, due_days))
    with holding_site_lock(site.fleet.folder):
        record_request(site, name, data, due_days, casework, ("open", "closed"), chosen.delete_originals)
        state = site.fleet.registry().erasures[name].state
        if state == "cancelled":
            raise InputError(f"erasure request {name} was cancelled")
        if state == "closed":
            return finish(site, name, chosen.out, chosen.delete_originals, chosen.look_alikes)
        return carry_out(site, chosen)


def run(site: Coordinator, **options: Any) -> Erased:
    """Takes every open request to its end, with one retrain. Writes each receipt to `out`/NAME.

    The options are out, dry_run, skip_away, delete_originals, look_alikes and max_accuracy_drop.
    Where the live version's lineage cannot be repeated, `base` and the fields of Training say
    how to train a new one.
    """
    chosen = ErasureOptions.of(**options)
    if chosen.dry_run:
        return look_at(site, lambda cluster, _: preview_with_queue(cluster, chosen))
    with holding_site_lock(site.fleet.folder):
        unfiled = _file_the_queue(site)
        result = carry_out(site, chosen)
    return result.replacing(open=result.open | unfiled, complete=result.complete and not unfiled)


def _file_the_queue(site: Coordinator) -> dict[str, tuple[PendingStep, ...]]:
    """Files the queued requests, and returns what stands in the way of each that cannot be filed."""
    unfiled: dict[str, tuple[PendingStep, ...]] = {}
    for queued in RequestQueue(site.fleet).all():
        try:
            file_queued(site, queued)
        except InputError as error:
            unfiled[queued.request.name] = cannot_be_filed(queued, error)
    return unfiled


def collect_confirmations(site: Coordinator, present: Collection[str]) -> Erased:
    """Has these nodes confirm the requests that were left open only because nodes were away."""
    confirming = site.fleet.database.requests.at_stage("confirming")
    waiting = tuple(
        name
        for name in confirming
        if set(unconfirmed_by(site.fleet, name)).intersection(present)
        and not site.fleet.database.registry.erasures[name].casework.is_paused
    )
    return (
        carry_out(site, replace(ErasureOptions.of(), only=waiting, may_train=False)) if waiting else Erased()
    )
