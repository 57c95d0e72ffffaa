"""The Python API: each command that works on a site is a method, and each method is a workflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from splitaudit.cluster.tasks import Progress
from splitaudit.erasure import casework, commands, look_alikes, site_check, step_by_step
from splitaudit.provision.options import Setup
from splitaudit.recovery import backup, restore
from splitaudit.workflows import audit, recalibrate, replay, retire, rollout, status, train, unlearn, verify
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.exports import export, exports, identify
from splitaudit.workflows.versions import (
    diff,
    import_checkpoint,
    list_versions,
    snapshot,
    tag,
)

if TYPE_CHECKING:
    from torch import nn


class Erasures:
    """`site.erasure`: the steps of a request."""

    def __init__(self, site: Coordinator) -> None:
        self.open, self.status = partial(step_by_step.begin, site), partial(step_by_step.status, site)
        self.run, self.list = partial(commands.run, site), partial(step_by_step.list_requests, site)
        self.accept, self.purge = partial(step_by_step.accept, site), partial(step_by_step.purge, site)
        self.close, self.cancel = partial(step_by_step.close, site), partial(step_by_step.cancel, site)
        self.relocate = partial(step_by_step.relocate, site)
        self.decide, self.lift = partial(step_by_step.decide, site), partial(step_by_step.lift, site)
        self.approve, self.extend = partial(casework.approve, site), partial(casework.extend, site)
        self.hold, self.release = partial(casework.hold, site), partial(casework.release, site)
        self.amend = partial(casework.amend, site)


class Site(Coordinator):
    """Running nodes, reached through their site.toml. Use it in a `with` block.

    Wherever a method takes a model, give a tag, a version's id, "live" or a checkpoint's path.
    Errors are InputError, NodeError and IntegrityError. A result's `away` names edges that took no part.
    """

    attest = status.attest
    log = status.log
    status = status.status
    snapshot = snapshot
    import_checkpoint = import_checkpoint
    export = export
    exports = exports
    identify = identify
    check_site = site_check.check_site
    tag = tag
    diff = diff
    versions = list_versions
    rollback = rollout.rollback
    catch_up = rollout.catch_up
    rollout = rollout.rollout
    retire = retire.retire
    recalibrate = recalibrate.recalibrate
    train = train.train
    audit = audit.audit
    verify = verify.verify
    unlearn = unlearn.unlearn
    erase = commands.erase
    find = look_alikes.find
    replay = replay.replay
    backups = backup.backups
    backup = backup.backup
    recover = restore.recover

    @property
    def erasure(self) -> Erasures:
        return Erasures(self)


@contextmanager
def testbed(setup: Setup, progress: Progress | None = None) -> Iterator[Site]:
    """Starts real processes on loopback that serve `setup.checkpoint`. Their files are deleted afterwards."""
    from splitaudit.provision.launching import running, throwaway_site

    key = setup.checkpoint_key
    with throwaway_site(setup) as file, Site(file, progress, key) as site, running(site.fleet):
        yield site


@contextmanager
def testbed_for(model: "nn.Module", data: Any, **options: Any) -> Iterator[Site]:
    """Starts a site that serves `model` as it is now, and leaves it untouched.

    `data` is whatever --data takes, or a (train, test) pair of data sets. `options` are fields of Setup.
    """
    from splitaudit.provision.in_memory import setup_for

    with setup_for(model, data, options) as setup, testbed(setup) as site:
        yield site
