"""An edge with no address keeps a line open to the server, and takes the coordinator's calls through it."""

import logging
import random
import socket
import threading
import time
from contextlib import suppress

from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.errors import SplitAuditError
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc.channels import MOSTLY_IDLE, Connection
from splitaudit_common.rpc.tunnels import carry
from splitaudit_common.rpc.v1.node_pb2 import Empty
from splitaudit_common.rpc.v1.relay_pb2 import Chunk
from splitaudit_common.rpc.v1.relay_pb2_grpc import DialInStub

logger = logging.getLogger("splitaudit")
SHORTEST_PAUSE, LONGEST_PAUSE = 0.25, 4.0
MOST_TUNNELS = 32  # The edge opens no more than this, whatever the server asks for.


class Dialler:
    """Keeps the line to the server open, and opens a tunnel for each call that comes down it."""

    def __init__(self, config: NodeConfig, keyring: Keyring) -> None:
        assert config.server is not None
        self._server = Connection(SERVER, config.server, keyring, DialInStub, config.proxy, MOSTLY_IDLE)
        self._socket = config.socket.replace("unix-abstract:", "\0")
        self._tunnels = threading.Semaphore(MOST_TUNNELS)

    def start(self) -> None:
        threading.Thread(target=self._dial, daemon=True).start()

    def _dial(self) -> None:
        pause, fault = SHORTEST_PAUSE, ""
        while True:
            try:
                with self._server.calling() as server:
                    for asked in server.Wait(Empty()):
                        if not asked.tunnel:
                            logger.info("dialled in")
                            pause, fault = SHORTEST_PAUSE, ""
                        elif self._tunnels.acquire(blocking=False):
                            threading.Thread(target=self._answer, args=(asked.tunnel,), daemon=True).start()
            except SplitAuditError as error:
                if str(error) != fault:
                    fault = str(error)
                    logger.warning("cannot dial in", extra={"fields": {"error": fault}})
            # The pause is random, so that a fleet does not come back all at once.
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _answer(self, tunnel: str) -> None:
        """Joins a tunnel to this node's own gRPC server, with which the caller must still shake hands."""
        try:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as local:
                local.connect(self._socket)
                server = self._server.stub
                carry(local, tunnel, server.Accept(Chunk(tunnel=tunnel)), server.Send)
        finally:
            self._tunnels.release()
