"""Edges that dial out: an audit through the relay, a restart of the server, and many edges."""

import logging
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import splitaudit
from rig import Rig
from speed.cifar import FORGET
from speed.materials import seconds_of
from splitaudit.provision.inventory import free_addresses
from splitaudit.provision.launching import LocalNode
from splitaudit_common.models.half import Half
from splitaudit_common.node.node import Node
from splitaudit_common.node.process import read_config, start_serving
from splitaudit_common.rpc.serving import listen
from splitaudit_common.runtimes.torch_runtime import TorchRuntime
from splitaudit_edge.process import attach

FLEETS, EDGES_IN_A_PROCESS = (50, 500), 50


def _site(folder, edges, **setup):
    lines = [
        f'[server]\naddress = "{free_addresses(1)[0]}"',
        *(f'[[edges]]\nname = "e{n}"' for n in range(edges)),
    ]
    (hosts := folder.with_suffix(".toml")).write_text("\n".join(lines))
    return splitaudit.init(folder, splitaudit.Setup(**setup), hosts).site.parent


def _until_all_answer(site):
    while (found := site.attest()).away:
        time.sleep(0.1)
    assert found.coherent


def through_the_relay(materials):
    setup = {"checkpoint": materials.checkpoints.compact(), "data": materials.cifar()}
    with (
        Rig(_site(materials.scratch / "relayed", 1, **setup)) as relayed,
        Rig(materials.site("direct")) as direct,
    ):
        turns = [[rig.site.audit(forget=FORGET).seconds for rig in (relayed, direct)] for _ in range(5)]
    yield (
        "Audit of one class through the relay, beside direct",
        *map(statistics.median, zip(*turns, strict=True)),
        "s",
    )


def _host_edges(configs):
    """Each has its own certificate, store, gRPC server and connections. They share a model's code."""
    logging.disable()  # each would report the server's restart
    servers, half = [], None
    for path in configs:
        config, keyring = read_config(path, "edge")
        half = half or Half(config.model, "edge")
        servers.append(server := listen(config.socket, keyring))
        start_serving(server, attach(server, Node(config, TorchRuntime(half)), keyring, path))
        path.with_name("up").touch()
    multiprocessing.parent_process().join()


def _status(node, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1])


def _hold(folder, edges):
    configs = list(_site(folder, edges).glob("e*/node.toml"))
    groups = (configs[n : n + EDGES_IN_A_PROCESS] for n in range(0, edges, EDGES_IN_A_PROCESS))
    hosts = [
        multiprocessing.get_context("spawn").Process(target=_host_edges, args=(each,)) for each in groups
    ]
    server = LocalNode(folder / "server")
    try:
        with splitaudit.Site(folder) as site:
            server.wait_until_serving(site.fleet)
            alone = _status(server, "VmRSS")
            for host in hosts:
                host.start()
            while not all(path.with_name("up").exists() for path in configs):
                time.sleep(0.5)
        calls, commands = [], []
        command = [sys.executable, "-m", "splitaudit", "attest", "--site", str(folder)]
        for _ in range(3):  # each with new tunnels
            with splitaudit.Site(folder) as site:
                calls += seconds_of(lambda: _until_all_answer(site))
            commands += seconds_of(lambda: subprocess.run(command, check=True, capture_output=True))
        memory, threads = _status(server, "VmHWM"), _status(server, "Threads")
        server.process.kill()
        server.reap()
        server = LocalNode(folder / "server")
        with splitaudit.Site(folder) as site:
            server.wait_until_serving(site.fleet)
            [back] = seconds_of(lambda: _until_all_answer(site))
        print(f"{edges} edges: the server has {threads} threads", file=sys.stderr)
        return *map(statistics.median, (commands, calls)), memory / 1024, (memory - alone) / 1024, back
    finally:
        for process in (server.process, *hosts):
            process.kill()


def fleets(materials):
    few, many = (_hold(materials.scratch / f"site-{edges}", edges) for edges in FLEETS)
    figures = {
        f"`attest` on {FLEETS[1]} edges that dial out, beside {FLEETS[0]}": "s",
        "The same without the program's start and end": "s",
        "The server's peak memory": "MiB",
        "What the edges add to it": "MiB",
        "From a restart of the server until all are attested": "s",
    }
    yield from zip(figures, many, few, figures.values(), strict=True)
