"""Tell a real deletion from a phantom in split learning. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splitaudit.api import Site as Site, testbed as testbed, testbed_for as testbed_for
    from splitaudit.cluster.local import Classifier as Classifier
    from splitaudit.erasure.new_site import init as init
    from splitaudit.inputs.records import Photo as Photo, Records as Records, Subject as Subject
    from splitaudit.provision.marking import mark as mark
    from splitaudit.provision.options import Setup as Setup
    from splitaudit.recovery.restore import restore as restore
    from splitaudit.reports.checking import check as check
    from splitaudit.reports.findings import AuditReport as AuditReport, VerifyReport as VerifyReport
    from splitaudit.requests.forget_sets import EdgeData as EdgeData, Requested as Requested
    from splitaudit_common.errors import (
        InputError as InputError,
        IntegrityError as IntegrityError,
        NodeError as NodeError,
        SplitAuditError as SplitAuditError,
    )

# Imported on first use, so that `splitaudit --help` and `check` never load torch.
_HOMES = {
    "splitaudit.api": ("Site", "testbed", "testbed_for"),
    "splitaudit.cluster.local": ("Classifier",),
    "splitaudit.provision.marking": ("mark",),
    "splitaudit.provision.options": ("Setup",),
    "splitaudit.erasure.new_site": ("init",),
    "splitaudit.reports.checking": ("check",),
    "splitaudit.reports.findings": ("AuditReport", "VerifyReport"),
    "splitaudit.recovery.restore": ("restore",),
    "splitaudit.requests.forget_sets": ("EdgeData", "Requested"),
    "splitaudit.inputs.records": ("Photo", "Records", "Subject"),
    "splitaudit_common.errors": ("InputError", "IntegrityError", "NodeError", "SplitAuditError"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'splitaudit' has no attribute {name!r}")
