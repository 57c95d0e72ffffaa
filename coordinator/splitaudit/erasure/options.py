"""The options of `erase` and `erasure run`, checked before any node is asked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from splitaudit.erasure.retraining import Fallback
from splitaudit.requests.request import Request
from splitaudit.training.accuracy import check_limit
from splitaudit.training.run import Training
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.files import check_out


def check_decision(decision: object) -> None:
    if decision not in (None, *get_args(Decision)):
        raise InputError(f"--look-alikes takes erase or keep, and not {decision!r:.40}")


@dataclass(frozen=True)
class ErasureOptions:
    out: Path | None
    fallback: Fallback
    dry_run: bool
    skip_away: bool
    max_accuracy_drop: float | None
    delete_originals: bool
    look_alikes: Decision | None = None
    named: str | None = None  # The request that `erase` was given. No other's originals may be deleted.
    only: tuple[str, ...] | None = None  # If this is set, the run takes only these requests.
    may_train: bool = True  # Without this, the run only collects confirmations.

    @classmethod
    def of(
        cls,
        out: Path | str | None = None,
        dry_run: bool = False,
        skip_away: bool = False,
        delete_originals: bool = False,
        max_accuracy_drop: float | None = None,
        look_alikes: Decision | None = None,
        base: Path | str | None = None,
        **training: Any,
    ) -> "ErasureOptions":
        """Raises InputError for an option that is not valid. `training` has fields of Training."""
        checked(Training, **training)
        check_limit(max_accuracy_drop)
        check_out(out)
        check_decision(look_alikes)
        return cls(
            out=None if out is None else Path(out),
            fallback=Fallback(training, None if base is None else Path(base)),
            dry_run=dry_run,
            skip_away=skip_away,
            max_accuracy_drop=max_accuracy_drop,
            delete_originals=delete_originals,
            look_alikes=look_alikes,
        )

    def decision_on(self, request: Request) -> Decision | None:
        return (
            self.look_alikes if self.named in (None, request.name) and request.filed.forget.records else None
        )

    def deletes_originals_of(self, request: Request) -> bool:
        asked_now = self.delete_originals and self.named in (None, request.name)
        return request.filed.deletion_asked or asked_now
