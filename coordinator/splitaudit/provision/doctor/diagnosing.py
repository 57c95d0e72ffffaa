"""Runs every check that the configuration allows."""

from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from splitaudit.provision.doctor.checks import Check, Diagnosis, failed, ok, warning
from splitaudit.provision.doctor.computing import check_onnx_runtime, check_torch
from splitaudit.provision.doctor.connecting import check_certificate, check_key, check_route
from splitaudit.provision.doctor.machine import check_clock, check_disk, check_folder, check_memory
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError
from splitaudit_common.identity.keyring import Keyring


def diagnose(path: Path | None, device: str | None = None, runtime: str | None = None) -> Diagnosis:
    if runtime not in (None, "onnx", "torch"):
        raise InputError(f"--runtime takes onnx or torch; got {runtime!r:.40}")
    moment, config, checks = datetime.now(timezone.utc), None, []
    if path:
        try:
            config = read_toml(NodeConfig, path)
            checks.append(ok("config", f"{config.name}, in the role {config.role}"))
        except InputError as error:
            checks.append(
                failed("config", str(error), "Correct the file or its path, and run as the node's user.")
            )
    # This runs before gRPC starts, after which a fork is not safe.
    is_onnx = (runtime or (config and config.runtime)) == "onnx"
    checks.append(
        check_onnx_runtime() if is_onnx else check_torch(device or (config.device if config else "cpu"))
    )
    checks += [
        check_memory(with_torch=not is_onnx),
        check_disk(config.store if config else Path.cwd()),
        check_clock(moment),
    ]
    if config:
        checks += node_checks(config, moment)
    return Diagnosis(checks=tuple(checks))


def node_checks(config: NodeConfig, moment: datetime) -> Iterator[Check]:
    yield check_folder(config)
    credentials = (check_key(config.tls), check_certificate(config, moment))
    yield from credentials
    if config.role != "edge":
        return
    assert config.server is not None
    if any(check.status == "failed" for check in credentials):
        yield warning(
            "route", "not tried, for want of a valid key and certificate", "Fix those, and run again."
        )
    else:
        yield check_route(config.server, Keyring.read(config.tls), proxy=config.proxy)
