"""One command's leases on the nodes, and the calls that end when one of those is lost."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit_common.config import SERVER
from splitaudit_common.errors import OutageError
from splitaudit_common.rpc.channels import CALL_SECONDS, JOB_SECONDS, outage
from splitaudit_common.rpc.v1 import node_pb2 as pb


class Leases:
    """Holds a command's lease on each node, and cancels the command's calls if a lease is lost."""

    def __init__(self, nodes: Mapping[str, NodeClient], nonce: str, site: Path | None = None) -> None:
        self.nodes, self.nonce, self._site = nodes, nonce, site
        self._calls: set[Any] = set()
        self._failure: BaseException | None = None
        self._lock, self._alone = threading.Lock(), False

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            for replies in [stack.enter_context(self._hold(n, pb.Lease(id=self.nonce))) for n in self.nodes]:
                next(replies)
            yield

    @contextmanager
    def _hold(self, name: str, lease: pb.Lease) -> Iterator[Iterator[Any]]:
        """Holds one lease. If its call ends early, the node is lost, and every other call is cancelled."""
        node, released = self.nodes[name], threading.Event()

        def ended(call: Any) -> None:
            if not released.is_set():
                kind = type(outage(name, node.address, call.code(), call.details() or ""))
                self.abort(kind(f"the connection to {name} at {node.address} was lost ({call.details()})"))

        with node.stream(node.stub.Hold, lease, opened=lambda call: call.add_done_callback(ended)) as replies:
            try:
                yield replies
            finally:
                released.set()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """No other coordinator changes what is served, or deletes states, during this block."""
        with ExitStack() as stack:
            if not self._alone:
                stack.enter_context(holding_site_lock(self._site) if self._site else nullcontext())
                next(stack.enter_context(self._hold(SERVER, pb.Lease(id=self.nonce, exclusive=True))))
                stack.callback(partial(setattr, self, "_alone", False))
                self._alone = True
            yield

    def abort(self, failure: BaseException) -> BaseException:
        """Ends every job. Returns the first failure, which is the cause of the others."""
        with self._lock:
            self._failure, calls = self._failure or failure, list(self._calls)
        for call in calls:
            call.cancel()
        return self._failure

    @contextmanager
    def _abortable(self) -> Iterator[Callable[[Any], None]]:
        mine = set()

        def opened(call: Any) -> None:
            with self._lock:
                if self._failure:
                    raise self._failure
                mine.add(call)
                self._calls.add(call)

        try:
            yield opened
        except OutageError as error:
            raise self._failure or error from None
        finally:
            with self._lock:
                self._calls -= mine

    def call(self, name: str, method: str, request: Any) -> Any:
        node = self.nodes[name]
        with self._abortable() as opened:
            return node.call(getattr(node.stub, method), request, CALL_SECONDS, opened)

    @contextmanager
    def stream(self, name: str, method: str, request: Any, seconds: float = JOB_SECONDS) -> Iterator[Any]:
        node, call = self.nodes[name], getattr(self.nodes[name].stub, method)
        with self._abortable() as opened, node.stream(call, request, seconds, opened) as replies:
            yield replies
