"""Takes in new, changed and deleted files, at the start of a command."""

import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from splitaudit_common.config import BUILT_IN_DATA, NodeConfig
from splitaudit_common.errors import InputError, SplitAuditError
from splitaudit_common.node.lease import Leases
from splitaudit_edge import scans
from splitaudit_edge.data.opening import is_factory, open_source
from splitaudit_edge.data.source import Source
from splitaudit_edge.data.walking import stamp_of_tree
from splitaudit_edge.dataset import EdgeDataset

logger = logging.getLogger("splitaudit")
PATIENCE_SECONDS = 2  # The last command's lease may be ending just now.
Progress = Iterator[tuple[int, int]]  # It yields how many samples are decoded, and how many there are.


class LiveData:
    """Keeps the edge's data up to date with its files.

    While one command is using the data it stays as it is, for that command and for any that begins.
    """

    def __init__(self, config: NodeConfig, folder: Path) -> None:
        assert config.data is not None
        # Another edge, or a later export, may have the same columns in another order.
        columns = config.data.input_columns or config.model.preprocessing.columns
        self._config, self._data, self._folder = config, config.data.replacing(input_columns=columns), folder
        if config.runtime == "onnx" and is_factory(self._data, folder):
            raise InputError("its data comes from a function, and an edge on ONNX Runtime runs no such code")
        self._lock = threading.Lock()
        self._path = (
            None if self._data.source in BUILT_IN_DATA else folder / Path(self._data.source).expanduser()
        )
        self._stamp: int | None = self._stamp_of_path()
        self.stale = False  # Files have changed, and had to wait for another command.
        self._background = threading.Thread()
        # A fault at the very first start is one of configuration, and is best reported at once.
        in_use = not self._data.strict and any(
            (config.store / name).exists() for name in (scans.FILE, "rosters")
        )
        try:
            self.current = self._open(may_be_empty=in_use)
        except InputError as error:
            if not in_use:
                raise
            self.current = self._stand_in(error)
        self.current.index.tidy()

    def _open(self, may_be_empty: bool) -> EdgeDataset:
        strict = self._data.strict
        source = open_source(self._data, self._folder, lenient=not strict, may_be_empty=may_be_empty)
        dataset = EdgeDataset(self._config, source)
        if strict or not may_be_empty:
            dataset.require_known_classes(every=strict)
        return dataset

    def _stand_in(self, error: InputError) -> EdgeDataset:
        """Returns an empty data set, since data that cannot be read is no reason to stop serving."""
        if self._data.strict:
            raise error
        self._stamp = None  # The fault may pass without any change to the files.
        return EdgeDataset(self._config, Source.empty(), str(error).encode(errors="replace").decode())

    def _stamp_of_path(self) -> int:
        """Returns a number that tells of any change, and is far cheaper than reading the source again."""
        return stamp_of_tree(str(self._path)) if self._path else 0

    def _listed_files_have_changed(self) -> bool:
        """Looks at the files that a table lists, since those may lie outside the data's folder."""
        splits = (
            [decoded.split for decoded in self.current.splits] if self.current.source.is_a_listing else []
        )
        return not all(split.is_as_stamped(split.rows) for split in splits)

    def _is_unused(self, leases: Leases, but: str) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while any(lease.saw_data and lease.nonce != but for lease in leases):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _switch_to(self, dataset: EdgeDataset) -> Progress:
        """Decodes `dataset` if that has not been done, and makes it the current one."""
        try:
            yield from dataset.decode()
        except InputError as error:
            dataset = self._stand_in(error)
            yield from dataset.decode()
        self.current = dataset

    def _rescan(self, leases: Leases, thorough_for: str = "") -> Progress:
        stamp = self._stamp_of_path()
        files_changed = stamp != self._stamp or self._listed_files_have_changed()
        self.stale = False
        if not (files_changed or thorough_for):
            return
        self._stamp = stamp
        try:
            scanned = self._open(may_be_empty=True)
        except InputError as error:
            scanned = self._stand_in(error)
        new, old = scanned.source, self.current.source
        if (new.fingerprint, new.set_aside) == (old.fingerprint, old.set_aside):
            return
        if not self._is_unused(leases, but=thorough_for):
            self.stale, self._stamp = True, None
            return
        try:
            yield from self._switch_to(scanned)
        finally:
            if self.current is not scanned:
                self._stamp = None

    def decode(self, leases: Leases, thorough_for: str = "") -> Progress:
        """Brings the data up to date for the commands that have not used it yet.

        Only running a factory again shows whether its data has changed. That is slow, so it is done only for
        the lease `thorough_for`, which is about to look ids up or to train.
        """
        with self._lock:
            thorough_for = thorough_for if is_factory(self._data, self._folder) else ""
            if thorough_for or not all(lease.saw_data for lease in leases):
                yield from self._rescan(leases, thorough_for)
            yield from self._switch_to(self.current)
            for lease in leases:
                lease.saw_data = True

    def refresh(self, leases: Leases, seconds: float) -> bool:
        """Rescans in the background, unless a command is at work. Returns whether that ended in time."""

        def work() -> None:
            try:
                with self._lock:
                    if not any(lease.saw_data for lease in leases):
                        list(self._rescan(leases))
                    list(self._switch_to(self.current))
            except (SplitAuditError, OSError) as error:  # The next command meets it too, and reports it.
                logger.warning("scan failed", extra={"fields": {"error": str(error)}})

        if not self._background.is_alive():
            self._background = threading.Thread(target=work, daemon=True)
            self._background.start()
        self._background.join(seconds)
        return not self._background.is_alive()
