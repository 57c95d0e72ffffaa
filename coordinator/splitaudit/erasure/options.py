"""The options of `erase` and `erasure run`, checked before any node is asked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitaudit.erasure.retraining import Fallback
from splitaudit.reports.writing import check_out
from splitaudit.requests.request import Request
from splitaudit.training.accuracy import check_limit
from splitaudit.training.run import Training
from splitaudit_common.documents import checked


@dataclass(frozen=True)
class ErasureOptions:
    out: Path | None
    fallback: Fallback
    dry_run: bool
    skip_away: bool
    max_accuracy_drop: float | None
    delete_originals: bool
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
        base: Path | str | None = None,
        **training: Any,
    ) -> "ErasureOptions":
        """Raises InputError for an option that is not valid. `training` has fields of Training."""
        checked(Training, **training)
        check_limit(max_accuracy_drop)
        check_out(out)
        return cls(
            out=None if out is None else Path(out),
            fallback=Fallback(training, None if base is None else Path(base)),
            dry_run=dry_run,
            skip_away=skip_away,
            max_accuracy_drop=max_accuracy_drop,
            delete_originals=delete_originals,
        )

    def deletes_originals_of(self, request: Request) -> bool:
        asked_now = self.delete_originals and self.named in (None, request.name)
        return request.filed.deletion_asked or asked_now
