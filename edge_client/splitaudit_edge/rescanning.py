"""Takes in new, changed and deleted files, at the start of a command."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from splitaudit_common.config import BUILT_IN_DATA, NodeConfig
from splitaudit_common.node.lease import Leases
from splitaudit_edge.data.source import stamp_of
from splitaudit_edge.data.walking import files_below
from splitaudit_edge.dataset import EdgeDataset

PATIENCE_SECONDS = 2  # the last command's lease may be ending just now


class LiveData:
    """While one command is using the data, it stays as it is, for that one and for any that begins."""

    def __init__(self, config: NodeConfig, folder: Path) -> None:
        assert config.data is not None
        self._config, self._folder, self._lock = config, folder, threading.Lock()
        source = config.data.source
        self._path = None if source in BUILT_IN_DATA else folder / Path(source).expanduser()
        self._stamp = self._stamp_of_path()
        self.stale = False  # files have changed, and had to wait
        self.current = EdgeDataset(config, folder)
        self.current.delete_stale_caches()

    def _stamp_of_path(self) -> int:
        """Far cheaper than reading the source again."""
        if self._path is None:
            return 0
        below = files_below(str(self._path), [], fault=lambda _: None)  # reading the source reports those
        return hash(frozenset((file, stamp_of(file)) for file in (str(self._path), *below)))

    def _is_unused(self, leases: Leases) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (used := any(lease.saw_data for lease in leases)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return not used

    def _rescan(self, leases: Leases) -> Iterator[tuple[int, int]]:
        stamp = self._stamp_of_path()
        unchanged = stamp == self._stamp and not any(each.has_changed() for each in self.current.splits)
        self.stale = not (unchanged or self._is_unused(leases))
        if unchanged or self.stale:
            return
        found = EdgeDataset(self._config, self._folder, may_be_empty=True)
        if found.cache != self.current.cache:
            try:
                yield from found.decode(self.current)
                self.current = found
            finally:
                self.current.delete_stale_caches()
        self._stamp = stamp

    def decode(self, leases: Leases) -> Iterator[tuple[int, int]]:
        """(done, total), until every sample is in the cache."""
        with self._lock:
            if not all(lease.saw_data for lease in leases):
                yield from self._rescan(leases)
            yield from self.current.decode()
            for lease in leases:
                lease.saw_data = True
