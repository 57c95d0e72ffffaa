"""Defines what `doctor` reports."""

from typing import Literal

from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError, NodeError

Subject = Literal[
    "config", "torch", "onnxruntime", "memory", "disk", "clock", "folder", "key", "certificate", "route"
]
Status = Literal["ok", "warning", "failed"]


class Check(Document):
    name: Subject
    status: Status
    found: str
    fix: str | None = None


class Diagnosis(Document):
    checks: tuple[Check, ...]

    @property
    def exit_code(self) -> int:
        failures = {check.name for check in self.checks if check.status == "failed"}
        if not failures:
            return 0
        return NodeError.exit_code if failures == {"route"} else InputError.exit_code


def ok(name: Subject, found: str) -> Check:
    return Check(name=name, status="ok", found=found)


def warning(name: Subject, found: str, fix: str) -> Check:
    return Check(name=name, status="warning", found=found, fix=fix)


def failed(name: Subject, found: str, fix: str) -> Check:
    return Check(name=name, status="failed", found=found, fix=fix)
