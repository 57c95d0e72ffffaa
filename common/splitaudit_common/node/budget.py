"""Limits the memory of jobs that run many states. A job that is too large is split, and others wait."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from splitaudit_common.errors import OutageError, OverBudgetError
from splitaudit_common.evidence.questions import Count, Recalibration
from splitaudit_common.node.lease import Lease
from splitaudit_common.runtimes.runtime import Runtime
from splitaudit_common.states.tensors import bytes_of

LIVE_ACTIVATIONS = 6  # This many are in memory at once, counting those on the wire.
MODULE_BYTES = 8 << 10  # Python's own objects take about this much for each tensor of a state.


def estimate(
    runtime: Runtime, lease: Lease, questions: Sequence[Count | Recalibration], may_fold: bool
) -> int:
    """Returns about how many bytes this side needs in order to answer these questions in one job."""
    names = {getattr(pair, runtime.side) for question in questions for pair in question.pairs}
    scratch = [held.state for name in names if (held := lease.states.get(name))]
    layout = runtime.layout.tensors.values()
    shared = bytes_of(entry for _, entry in {item for s in scratch for item in s.manifest.tensors.items()})
    stored = 2 * bytes_of(layout) * (len(names) - len(scratch))  # One copy is read, and one is run.
    own = MODULE_BYTES * len(layout) + bytes_of(entry for entry in layout if entry.kind != "parameter")
    first = questions[0]
    samples = first.calibration.batch_size if isinstance(first, Recalibration) else runtime.evaluation_batch
    if isinstance(first, Count) and not may_fold:
        own += runtime.copies_to_serve * bytes_of(layout)
    return shared + stored + own * len(names) + LIVE_ACTIVATIONS * samples * runtime.sample_bytes


class Budget:
    """Shares out the memory that a node's open jobs may take between them."""

    def __init__(self, mib: int) -> None:
        self._most, self._taken, self._freed = mib << 20, 0, threading.Condition()

    def refuse_if_fewer_fit(self, needed: int, for_one: int) -> None:
        """Refuses a job that is over the budget, so that the coordinator splits it.

        Splitting repeats the work that the questions share, so a job is not refused for a small saving.
        """
        if needed > self._most and needed - for_one > self._most / 10:
            raise OverBudgetError(f"the job needs about {needed >> 20} MiB, which is over its limits.job_mib")

    @contextmanager
    def taking(self, needed: int, wanted: Callable[[], bool]) -> Iterator[None]:
        """Waits until there is room, and takes it for the block. A job that can never fit runs alone."""
        with self._freed:
            while self._taken and self._taken + needed > self._most:
                self._freed.wait(1)
                if not wanted():
                    raise OutageError("the coordinator has closed the job")
            self._taken += needed
        try:
            yield
        finally:
            with self._freed:
                self._taken -= needed
                self._freed.notify_all()
