"""Runs a node's process: starts it, logs in JSON, answers health checks, and stops it cleanly."""

import fcntl
import json
import logging
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from splitaudit_common.config import NodeConfig, Side, fault_in_torch
from splitaudit_common.documents import now, read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.blueprint import BLUEPRINT_FILE
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node import heap
from splitaudit_common.rpc.channels import READY, allow_many_connections
from splitaudit_common.rpc.serving import Context, listen
from splitaudit_common.user_code import anchored

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node
    from splitaudit_common.runtimes.runtime import Runtime

logger = logging.getLogger("splitaudit")
Ready = Callable[[], object]  # It raises a NodeError if the node cannot answer users.
Attach = Callable[[grpc.Server, "Node", Keyring, Path], Ready | None]
STOP_SECONDS = 2
# A testbed sets this. Its nodes read their standard input, which ends when the coordinator does.
TIED_TO_PARENT = "SPLITAUDIT_STOP_WITH_STDIN"


class _JsonLines(logging.Formatter):
    def __init__(self, node: str) -> None:
        super().__init__()
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": now(), "level": record.levelname.lower(), "node": self._node, "event": record.msg}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def read_config(path: Path, role: Side) -> tuple[NodeConfig, Keyring]:
    config, folder = read_toml(NodeConfig, path), path.absolute().parent
    if config.role != role:
        raise InputError(f"{path} configures {config.name}, whose role is {config.role} and not {role}")
    keyring = Keyring.read(config.tls)
    if keyring.holder != Holder(config.name, role):
        raise InputError(
            f"{config.tls.certificate} belongs to {keyring.holder.name} in the role {keyring.holder.role}, "
            f"but this node is {config.name} in the role {role}"
        )
    model = config.model.model_copy(update={"source": anchored(config.model.source, folder)})
    methods = tuple(anchored(method, folder) for method in config.methods)
    return config.model_copy(update={"model": model, "methods": methods}), keyring


def _torch_runtime(config: NodeConfig) -> "Runtime":
    # Idle OpenMP threads spin by default, and starve the other side when both share a machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to be repeatable.
    import torch

    if fault := fault_in_torch(torch.__version__):
        raise InputError(f"{fault}. On a Jetson, install JetPack 6.1 or later, and NVIDIA's torch for it.")

    from splitaudit_common.models.half import Half
    from splitaudit_common.runtimes.platform import make_repeatable
    from splitaudit_common.runtimes.torch_runtime import TorchRuntime

    if config.threads:
        torch.set_num_threads(config.threads)
    try:
        # A Jetson can report CUDA and then fail in its first kernel.
        torch.ones(1, 1, 3, 3, device=config.device).square().sum().item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"torch cannot compute on the device {config.device!r}: {error}") from error
    make_repeatable(torch.device(config.device))
    return TorchRuntime(Half(config.model, config.role, config.device), config.runtime)


def load_node(config: NodeConfig, config_file: Path) -> "Node":
    """Imports the node's runtime and nothing of the other, which may not be installed."""
    from splitaudit_common.node.node import Node

    if config.runtime != "onnx":
        return Node(config, _torch_runtime(config))
    from splitaudit_common.runtimes.onnx_runtime import OnnxRuntime

    return Node(config, OnnxRuntime.read(config.model, config_file.parent / BLUEPRINT_FILE, config.threads))


def _stop_with_stdin(stop: threading.Event) -> None:
    os.read(0, 1)
    stop.set()


class _Health(health.HealthServicer):  # type: ignore[misc]
    """Extends the standard health service to say whether the node is ready to answer users."""

    def __init__(self, ready: Ready | None) -> None:
        super().__init__()
        self._ready = ready

    def Check(self, request: Any, context: Context) -> Any:
        if request.service == READY and self._ready:
            self._ready()
            request = health_pb2.HealthCheckRequest()
        return super().Check(request, context)


def start_serving(server: grpc.Server, ready: Ready | None = None) -> health.HealthServicer:
    """Starts to take calls. Call it last, since the stock health service says SERVING from the start."""
    checks = _Health(ready)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    server.start()
    return checks


def run_node(path: Path, role: Side, device: str | None, attach: Attach) -> None:
    """Serves until SIGTERM or SIGINT. `attach` adds the services of the node's role."""
    allow_many_connections()
    # NumPy's products here are small, and its idle threads would spin on cores that the model needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    heap.keep_large_blocks()  # This must come before gRPC's threads make arenas of their own.
    config, keyring = read_config(path, role)
    config = config.model_copy(update={"device": device or config.device})
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(config.name))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    if os.environ.get(TIED_TO_PARENT):
        threading.Thread(target=_stop_with_stdin, args=(stop,), daemon=True).start()

    server = listen(config.socket, keyring)
    config.store.mkdir(parents=True, exist_ok=True)
    with (config.store / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another process is using the store {config.store}") from error
        node = load_node(config, path)
        checks = start_serving(server, attach(server, node, keyring, path))
        logger.info("serving", extra={"fields": {"listen": config.socket, "versions": list(node.served)}})
        stop.wait()
        checks.enter_graceful_shutdown()
        server.stop(STOP_SECONDS).wait()
        logger.info("stopped")
