"""Runs a long audit in stages, so that an interruption loses only the stage that it was in."""

import fcntl
import itertools
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from typing import Literal

from pydantic import AwareDatetime

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging.questions import AuditQuestion
from splitaudit.judging.results import Row
from splitaudit.judging.rules.v1.audit import (
    Variant,
    algorithm_1,
    pooled_question,
    recalibrated,
    rows_on,
    variants_on,
)
from splitaudit.judging.site_summary import SiteSummary
from splitaudit.store.database import SiteDatabase
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.answers import DataSummary, Testimony
from splitaudit_common.evidence.questions import Compare, Count, Recalibration
from splitaudit_common.files import locked
from splitaudit_common.identity.signing import Signed

# A stage recalibrates for about this long. Each evaluates the original model again, so there should be few.
STAGE_SECONDS = 30.0
KEPT_FOR = timedelta(days=1)  # A record should not rest on answers much older than its date.


class _Done(Document):
    data: str  # This is the digest of the edge's data. The answers hold only while it is the same.
    testimonies: tuple[Signed, ...]


class _Saved(Document):
    format: Literal[1]
    nonce: str
    started: AwareDatetime
    edges: dict[str, _Done]


def _is_of(edge: str, testimony: Testimony) -> bool:
    question = testimony.facts[0].question if testimony.facts else None
    if isinstance(question, Recalibration):
        return question.edge == edge
    return testimony.node == edge if isinstance(question, Count) else isinstance(question, Compare)


class Stages:
    """Gathers an audit's answers stage by stage, and saves them under `key`, if there is one."""

    def __init__(self, database: SiteDatabase, key: str | None) -> None:
        self._runs, self._key, self._writing = database.runs, key, threading.Lock()
        moment = datetime.now(timezone.utc)
        self._saved = _Saved(format=1, nonce=secrets.token_hex(32), started=moment, edges={})
        with suppress(IntegrityError):  # A damaged entry is ignored, since it only saves time.
            if key and (saved := self._runs.get(_Saved, key)) and moment - saved.started < KEPT_FOR:
                self._saved = saved
        self.nonce = self._saved.nonce

    def _save(self, cluster: Cluster, edge: str, data: str) -> None:
        with self._writing:
            mine = dict.fromkeys(
                signed for signed, testimony in list(cluster.evidence.opened) if _is_of(edge, testimony)
            )
            edges = self._saved.edges | {edge: _Done(data=data, testimonies=tuple(mine))}
            self._saved = self._saved.model_copy(update={"edges": edges})
            if self._key:
                self._runs.put(self._key, self._saved)

    def _resume(self, cluster: Cluster, edge: str, data: DataSummary) -> None:
        saved = self._saved.edges.get(edge)
        for signed in saved.testimonies if saved and saved.data == data.digest() else ():
            with suppress(IntegrityError):
                cluster.evidence.admit(signed, datetime.now(timezone.utc))

    def _run_on(
        self, cluster: Cluster, question: AuditQuestion, edge: str, data: DataSummary, label: str = ""
    ) -> None:
        original, variants = question.version.pair(edge), list(variants_on(data, question).values())
        stage: list[Variant] = []
        finished, started, steps = 0, time.monotonic(), 2 * len(variants)
        for _, sharing in itertools.groupby(variants, lambda variant: variant[0]):
            together = list(sharing)
            with cluster.tasks.part_of(label, 2 * finished + len(stage), steps, len(together)):
                recalibrated(cluster.evidence, edge, original, together)
            stage += together
            if time.monotonic() - started > STAGE_SECONDS or finished + len(stage) == len(variants):
                with cluster.tasks.part_of(label, 2 * finished + len(stage), steps, len(stage)):
                    algorithm_1(cluster.evidence, edge, original, stage, question.focused)
                self._save(cluster, edge, data.digest())
                finished, started, stage = finished + len(stage), time.monotonic(), []

    def run(self, cluster: Cluster, question: AuditQuestion, site: SiteSummary) -> None:
        """Runs the stages on every edge.

        Afterwards `cluster` holds every answer that the audit will ask for.
        """

        def as_asked(edge: str) -> list[Row]:
            self._resume(cluster, edge, site.data[edge])
            self._run_on(cluster, question, edge, site.data[edge])
            return rows_on(cluster.evidence, question, site, edge)[0]

        def with_pooled(edge: str) -> None:
            if again := pooled_question(question, site, rows, edge):
                self._run_on(cluster, again, edge, site.data[edge], "Trying the pooled estimator")

        rows = [row for on_edge in cluster.tasks.each(as_asked, cluster.edges) for row in on_edge]
        cluster.tasks.each(with_pooled, cluster.edges)


@contextmanager
def resumable_stages(fleet: Fleet, key: str) -> Iterator[Stages]:
    """Yields the stages that an interrupted audit with this `key` has left, or else new ones."""
    key = f"audit-{key}"
    with ExitStack() as stack:
        lock = fleet.folder / f".{key}.lock"
        try:
            stack.enter_context(locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:  # The same audit is running, and the entry is that one's.
            is_mine = False
        else:
            stack.callback(lock.unlink, missing_ok=True)
            is_mine = True
        try:
            yield Stages(fleet.database, key if is_mine else None)
        except (InputError, IntegrityError):  # Running it again would end the same way, so nothing is kept.
            if is_mine:
                fleet.database.forget_run(key)
            raise
        if is_mine:
            fleet.database.forget_run(key)
