"""Work on several nodes at once, shown as one progress bar."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")
Progress = Callable[[str, float], None]  # It is told what is being done, and what share of that is done.


class Tasks:
    """Runs work on several threads, adds up their progress, and stops them all if one fails."""

    def __init__(self, progress: Progress, abort: Callable[[BaseException], object]) -> None:
        self._whole, self._abort, self._thread = progress, abort, threading.local()

    @property
    def progress(self) -> Progress:
        return getattr(self._thread, "progress", None) or self._whole

    @contextmanager
    def part_of(self, label: str, done: float, total: float, size: float = 1) -> Iterator[None]:
        """Shows the work in this block as one step of a longer bar."""
        outer, before = self.progress, getattr(self._thread, "progress", None)
        self._thread.progress = lambda own, share: outer(label or own, (done + size * share) / total)
        try:
            yield
        finally:
            self._thread.progress = before

    def each(self, work: Callable[[T], A], items: Sequence[T]) -> list[A]:
        """Calls `work` with every item at once, and returns the results in the items' order."""
        if len(items) < 2:
            return [work(item) for item in items]
        outer, shares = self.progress, [0.0] * len(items)

        def run(number: int) -> A:
            def report(label: str, share: float) -> None:
                shares[number] = share
                outer(label, sum(shares) / len(shares))

            self._thread.progress = report
            return work(items[number])

        with ThreadPoolExecutor(len(items)) as pool:
            try:
                futures = [pool.submit(run, number) for number in range(len(items))]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException as error:
                self._abort(error)
                raise
        return [future.result() for future in futures]
