"""Edges that dial out, and a relay that cannot be trusted."""

import os
import re
import socket
import socketserver
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import grpc
import pytest

from photos import FAST, Cameras, path_of
from splitaudit import NodeError, Records
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.relayed import Relayed
from splitaudit.provision.identity.authority import write_request
from splitaudit.provision.identity.membership import add_edge, revoke
from splitaudit_common.rpc.tunnels import MOST_CHUNK
from splitaudit_common.rpc.v1.node_pb2 import Empty
from splitaudit_common.rpc.v1.relay_pb2 import Chunk, EdgeName
from splitaudit_common.rpc.v1.relay_pb2_grpc import DialInStub, RelayStub
from splitaudit_server import relay
from support import as_edge, cli, slow

HELD = {"gate": range(30), "yard": range(100, 130), "shed": range(200, 230)}


def _dishonest(orders):
    """In the server's process. It does what the file `orders` says."""
    send, opening = relay.Relay.send, relay.Relay.open

    def order():
        return orders.read_text() if orders.exists() else ""

    def sending(self, request, context):
        if order() == "alter":
            request.data = request.data[:-1] + bytes([request.data[-1] ^ 1])
        if order() == "replay":
            send(self, request, context)
        return send(self, request, context)

    def misrouting(self, request, context, push):
        opening(self, EdgeName(name="yard") if order() == "misroute" else request, context, push)

    relay.Relay.send, relay.Relay.open = sending, misrouting


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Cameras(tmp_path_factory.mktemp("nat"), HELD, dialling=("gate", "yard")) as started:
        yield started


def listening_ports(pid):
    own = {path.readlink().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/{pid}/net/{kind}") for kind in ("tcp", "tcp6"))
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


@slow
def test_an_edge_that_opens_no_port_does_all_that_another_does(rig, tmp_path):
    assert [len(listening_ports(rig.nodes[edge].process.pid)) for edge in HELD] == [0, 0, 1]
    rig.site.train(tag="v1", **FAST)
    assert rig.site.rollout("v1").coherent and rig.classify("gate") == rig.classify("shed")
    assert {row.edge for row in rig.site.audit(forget=[1]).rows} == set(HELD)
    done = rig.site.erase("one", Records([f"gate:{path_of(3)}"]))
    assert set(rig.checked(done.receipts["one"]).erasure.confirmed) == {"server", *HELD}
    rig.run("identity", "renew")
    cli("health", "--ready", "--config", rig.folder / "gate" / "node.toml")

    rig.kill("gate")
    assert "gate has not dialled in" in rig.run("status", code=3).output
    rig.start("gate")
    rig.restart("server")  # and nobody touches the edges
    assert rig.site.attest().coherent


@slow
@pytest.mark.parametrize("order", ["alter", "replay", "misroute"])
def test_a_relay_that_meddles_gets_nothing_accepted(rig, order):
    if not (orders := rig.root / "orders").exists():
        rig.kill("server")
        rig.start("server", prepare=partial(_dishonest, orders))
    orders.write_text("")
    rig.reopen()
    logs = rig.site.log().logs
    try:
        if order == "misroute":
            rig.reopen()
        orders.write_text(order)  # the others strike a session that is open, and then each new one
        if order == "replay":
            # The genuine message comes first, and may be answered before its copy ends the session.
            assert not rig.site.attest().problems
        for _ in range(3):
            found = rig.site.attest()
            assert "gate" in found.away and not found.problems
        with pytest.raises(NodeError):
            rig.site.fleet.nodes["gate"].activate([], found.serving("shed"))
    finally:
        orders.write_text("")
    rig.wait_until_working()
    assert rig.site.log().logs == logs and rig.site.attest().coherent


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name


def test_the_relay_holds_callers_to_their_roles_their_tunnels_and_its_limits(rig):
    server = rig.site.fleet.server
    with closing(as_edge(rig, edge="shed")) as shed, closing(as_edge(rig, edge="yard")) as yard:
        assert (
            code_of(lambda: next(RelayStub(shed.channel).Open(EdgeName(name="gate")))) == "PERMISSION_DENIED"
        )
        assert code_of(lambda: next(DialInStub(server.channel).Wait(Empty()))) == "PERMISSION_DENIED"
        mine, other, coordinator = (
            DialInStub(shed.channel),
            DialInStub(yard.channel),
            RelayStub(server.channel),
        )
        next(waiting := mine.Wait(Empty()))
        opened = [coordinator.Open(EdgeName(name="shed")) for _ in range(relay.MOST_TUNNELS_TO_AN_EDGE)]
        tunnel, *_ = (next(waiting).tunnel for _ in opened)
        assert code_of(lambda: next(coordinator.Open(EdgeName(name="shed")))) == "FAILED_PRECONDITION"
        assert code_of(lambda: next(other.Accept(Chunk(tunnel=tunnel)))) == "ABORTED"
        accepted = mine.Accept(Chunk(tunnel=tunnel))
        assert code_of(lambda: other.Send(Chunk(tunnel=tunnel, data=b"x"))) == "ABORTED"
        assert (
            code_of(lambda: mine.Send(Chunk(tunnel=tunnel, data=bytes(MOST_CHUNK + 1)))) == "INVALID_ARGUMENT"
        )
        waiting.cancel()
        assert {code_of(lambda call=call: list(call)) for call in (accepted, *opened)} == {"CANCELLED"}


def test_idle_tunnels_take_no_thread_of_the_server(rig):
    def threads():
        return len(os.listdir(f"/proc/{rig.nodes['server'].process.pid}/task"))  # noqa: PTH208

    fleet, before = rig.site.fleet, threads()
    clients = [
        NodeClient(edge, Relayed(fleet._tunnels, edge), fleet.keyring) for edge in ("gate", "yard") * 12
    ]
    for client in clients:
        client.ping()
    assert threads() - before < len(clients) / 2
    for client in clients:
        client.close()


class _Proxy(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.asked.append(head)
        if re.match(r"CONNECT (\S+)", head)[1] != "server.invalid:443":
            return
        with socket.create_connection(self.server.target) as far:
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            threading.Thread(target=self.copy, args=(far, self.connection), daemon=True).start()
            self.copy(self.connection, far)

    def copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)


def test_an_edge_joins_through_a_proxy_and_is_shut_out_when_revoked(rig, monkeypatch):
    monkeypatch.setenv("no_proxy", "invalid")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Proxy) as proxy:
        host, _, port = rig.site.fleet.config.server.rpartition(":")
        proxy.asked, proxy.target, proxy.daemon_threads = [], (host, int(port)), True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        how = {
            "server": "server.invalid:443",
            "proxy": f"http://me%40shop:pw@127.0.0.1:{proxy.server_address[1]}",
        }
        request = write_request("shop", rig.folder / "shop").file
        add_edge(rig.folder, "shop", request, data=str(rig.root / "shed"), **how)
        rig.reopen()
        rig.start("shop")
        assert rig.site.rollout().coherent and rig.classify("shop") == rig.classify("gate")
        assert proxy.asked and all("Basic bWVAc2hvcDpwdw==" in head for head in proxy.asked)

        revoke(rig.folder, "shop")
        with pytest.raises(NodeError):
            rig.site.fleet.nodes["shop"].describe()  # on the tunnel that is open
        anew = NodeClient("shop", Relayed(rig.site.fleet._tunnels, "shop"), rig.site.fleet.keyring)
        with closing(anew), pytest.raises(NodeError, match="revoked"):
            anew.describe()
        rig.kill("shop")
        rig.reopen()
        proxy.shutdown()
